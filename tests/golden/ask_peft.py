"""What PEFT makes of adapters. The slow tests run it in the peers' Python.

Usage: ask_peft.py JOBS.json. Each job has a `base`, the name of its `model_class`, an `adapter` and a folder `merged`
for the two together. With `lora`, the arguments of a LoraConfig, it first makes that adapter, with random weights.
`options` go to the base's `from_pretrained`.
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


def merge(job):
    base = load_base(job)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # that is how PEFT tells of missing tensors and unknown settings
        model = peft.PeftModel.from_pretrained(base, job["adapter"])
    model.merge_and_unload().save_pretrained(job["merged"])


if __name__ == "__main__":
    torch.manual_seed(0)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        if "lora" in job:
            make_adapter(job)
        merge(job)
