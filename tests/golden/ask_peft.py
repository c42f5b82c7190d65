"""What PEFT makes of adapters. The slow tests run it in the peers' Python.

Usage: ask_peft.py JOBS.json. Each job has a `base`, the name of its `model_class`, an `adapter` and a folder `merged`
for the two together. With `lora`, the arguments of a LoraConfig, it first makes that adapter, with random weights.
`options` go to the base's `from_pretrained`. With `chats`, it writes the greedy reply to each into the file `replies`,
and merges nothing.
"""

import json
import sys
import warnings
from pathlib import Path

import peft
import torch
import transformers


def load_base(job):
    model_class = getattr(transformers, job["model_class"])
    return model_class.from_pretrained(job["base"], dtype=torch.float32, **job.get("options", {}))


@torch.no_grad()
def make_adapter(job):
    model = peft.get_peft_model(load_base(job), peft.LoraConfig(**job["lora"]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=0.2)
    model.save_pretrained(job["adapter"])


def load_adapted(job):
    base = load_base(job)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # that is how PEFT tells of missing tensors and unknown settings
        return peft.PeftModel.from_pretrained(base, job["adapter"])


def reply(job):
    model = load_adapted(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["base"])
    replies = []
    for messages in job["chats"]:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=job["max_tokens"])[0]
        replies.append(tokenizer.decode(output[inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    Path(job["replies"]).write_text(json.dumps(replies))


if __name__ == "__main__":
    torch.manual_seed(0)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        if "lora" in job:
            make_adapter(job)
        if "chats" in job:
            reply(job)
        else:
            load_adapted(job).merge_and_unload().save_pretrained(job["merged"])
