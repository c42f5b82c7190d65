"""The golden folders with edited settings. make_variants.py stores what transformers makes of each in variants.json."""

import json
import shutil
from pathlib import Path

HERE = Path(__file__).parent
TEXTS = ["The cat sat on the mat.", "A dog runs in the park, and the cat sat on the mat, and the dog runs in the park!"]
WINDOW = 16

_BOS_TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<pad>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "</s>", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {name: {"id": name, "ids": [i], "tokens": [name]} for i, name in enumerate(["<pad>", "</s>"])},
}
_GREEDY = {"do_sample": False, "max_new_tokens": 12}

# name: (golden folder, {file without .json: the keys to change})
VARIANTS = {
    "greedy": ("gpt2", {"generation_config": _GREEDY}),
    "end tokens": ("llama-long", {"generation_config": _GREEDY | {"eos_token_id": [1, 3]}}),
    "older fields": ("gpt2", {"config": {"do_sample": False, "max_length": 14, "suppress_tokens": [*range(1, 30)]}}),
    "top-k of one": ("gpt2", {"generation_config": {"do_sample": True, "top_k": 1, "max_new_tokens": 5}}),
    "start": ("llama-long", {"config": {"max_position_embeddings": WINDOW}}),
    "cls and sep": ("llama-long", {"tokenizer_config": {"cls_token": "!", "sep_token": "?"}}),
    "prefix space": ("gpt2", {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}}),
    "cased": ("bert", {"tokenizer_config": {"do_lower_case": False}}),
    "unigram start": (
        "t5",
        {
            "tokenizer": {"post_processor": _BOS_TEMPLATE},
            "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<pad>"},
        },
    ),
}


def edited(folder, base, **changes):
    """A copy of a golden folder, in which each named JSON file has those keys changed."""
    shutil.copytree(HERE / base, folder)
    for name, keys in changes.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    return folder


def variant(name, parent):
    base, changes = VARIANTS[name]
    return edited(parent / name, base, **changes)


def expected(name):
    return json.loads((HERE / "variants.json").read_text())[name]
