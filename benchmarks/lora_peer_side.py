"""The side of lora_peers.py that runs in the peers' Python. It prints the real tokens that it trains on in a second."""

import json
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

BATCH = 8
NOT_SCORED = -100


def padded_batch(conversations):
    shape = len(conversations), max(len(conversation["tokens"]) for conversation in conversations)
    ids = torch.zeros(shape, dtype=torch.long)
    mask = torch.zeros_like(ids)
    labels = torch.full_like(ids, NOT_SCORED)
    for row, conversation in enumerate(conversations):
        length = len(conversation["tokens"])
        ids[row, :length] = torch.tensor(conversation["tokens"])
        mask[row, :length] = 1
        for start, end in conversation["replies"]:
            labels[row, start:end] = ids[row, start:end]
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def main(name, tokens_file, rank, dtype, steps):
    conversations = json.loads(Path(tokens_file).read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    config = peft.LoraConfig(r=int(rank), lora_alpha=2 * int(rank), target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 5e-4, fused=True)

    batches = [padded_batch(conversations[BATCH * step : BATCH * (step + 1)]) for step in range(int(steps))]
    finished = []
    for batch in batches:
        model(**batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        finished.append(time.perf_counter())

    masks = torch.cat([batch["attention_mask"].flatten() for batch in batches[1:]])
    print(f"The peer's batches are {masks.float().mean():.0%} full.", file=sys.stderr)
    print(masks.sum().item() / (finished[-1] - finished[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
