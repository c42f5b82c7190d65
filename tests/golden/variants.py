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

# Decoding settings, each tried on every prompt. name: (golden folder, its generation_config.json)
PROMPTS = ["", "The cat", "A dog runs", "the the the", "in the park!"]
_MANY_ENDS = {"eos_token_id": [1, *range(30, 60)]}
_TRANSLATOR = {"num_beams": 1, "max_length": 12, "decoder_start_token_id": 0, "eos_token_id": 1}
DECODING = {
    "plain": ("llama-long", _GREEDY),
    "repetition penalty": ("llama-long", _GREEDY | {"repetition_penalty": 1.5}),
    "no repeated token": ("llama-long", _GREEDY | {"no_repeat_ngram_size": 1}),
    "no repeated pair": ("llama-long", _GREEDY | {"no_repeat_ngram_size": 2}),
    "many ends": ("llama-long", _GREEDY | _MANY_ENDS),
    "min length": ("llama-long", _GREEDY | _MANY_ENDS | {"min_length": 9}),
    "min new tokens": ("llama-long", _GREEDY | _MANY_ENDS | {"min_length": 30, "min_new_tokens": 4}),
    "suppressed ends": ("llama-long", _GREEDY | _MANY_ENDS | {"suppress_tokens": [*range(30, 55)]}),
    "bad words": ("llama-long", _GREEDY | {"bad_words_ids": [[37, i] for i in range(2, 50)] + [[0, 49, 45]]}),
    "first token": ("llama-long", _GREEDY | {"forced_bos_token_id": 49, "begin_suppress_tokens": [*range(2, 50)]}),
    "all at once": (
        "llama-long",
        _GREEDY | _MANY_ENDS | {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 6},
    ),
    "forced token": ("t5", _TRANSLATOR | {"forced_bos_token_id": 30}),
    "forced special token": ("t5", _TRANSLATOR | {"forced_bos_token_id": 2}),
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


def with_decoding(name, parent):
    base, settings = DECODING[name]
    return edited(parent / name, base, generation_config=settings)


def expected(name):
    return json.loads((HERE / "variants.json").read_text())[name]
