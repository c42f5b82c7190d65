"""Remakes variants.json. Run it with a Python that has torch and transformers 5, after make.py."""

import json
import math
import tempfile
from pathlib import Path

import torch
import transformers as tf
from variants import DECODING, HERE, PROMPTS, TEXTS, VARIANTS, variant, with_decoding


def continuation(model, tokenizer, prompt=TEXTS[0]):
    """With the folder's own settings. Our tiny models have more rows than their tokenizers have pieces."""
    inputs = tokenizer(prompt, return_tensors="pt")
    spare = [*(model.generation_config.suppress_tokens or ()), *range(len(tokenizer), model.config.vocab_size)]
    output = model.generate(**inputs, suppress_tokens=spare)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(output, skip_special_tokens=True)


def document_losses(model, tokenizer):
    """Each text and its end token, in windows that open with the tokenizer's start token or overlap by one."""
    start, size = tokenizer("").input_ids, model.config.max_position_embeddings
    for text in TEXTS:
        ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
        for first in range(0, len(ids) - 1, size):
            window = torch.tensor([(start or [ids[first]]) + ids[first + 1 : first + size + 1]])
            yield from torch.nn.functional.cross_entropy(
                model(window[:, :-1]).logits[0], window[0, 1:], reduction="none"
            )


def pair_losses(model, tokenizer):
    for source, target in zip(TEXTS, TEXTS[::-1], strict=True):
        inputs = tokenizer(source, text_target=target, return_tensors="pt")
        yield from [model(**inputs).loss] * inputs.labels.shape[1]


@torch.no_grad()
def answer(folder):
    tokenizer, family = tf.AutoTokenizer.from_pretrained(folder), tf.AutoConfig.from_pretrained(folder).model_type
    found = {"ids": tokenizer(TEXTS).input_ids}
    if family == "bert":
        return found
    if family == "t5":
        losses = list(pair_losses(tf.AutoModelForSeq2SeqLM.from_pretrained(folder), tokenizer))
    else:
        model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        losses = list(document_losses(model, tokenizer))
        found["continuation"] = continuation(model, tokenizer)
    return found | {"perplexity": math.exp(sum(losses) / len(losses))}


@torch.no_grad()
def outputs(folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    if not tf.AutoConfig.from_pretrained(folder).is_encoder_decoder:
        model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return [continuation(model, tokenizer, prompt) for prompt in PROMPTS]
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    special = {*tokenizer.all_special_ids} - {tokenizer.eos_token_id, model.generation_config.forced_bos_token_id}
    never = [*special, *range(len(tokenizer), model.config.vocab_size)]
    found = (model.generate(**tokenizer(text, return_tensors="pt"), suppress_tokens=never)[0] for text in PROMPTS[1:])
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in found]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent:
        answers = [f"{json.dumps(name)}: {json.dumps(answer(variant(name, Path(parent))))}" for name in VARIANTS]
        answers += [
            f"{json.dumps(name)}: {json.dumps(outputs(with_decoding(name, Path(parent))))}" for name in DECODING
        ]
    (HERE / "variants.json").write_text("{\n" + ",\n".join(answers) + "\n}\n")
