"""Conversion between config.json's `sliding_window` and `layer_types`, and our `window` and `window_pattern`."""

import json

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.family import Json

KEYS = ("sliding_window", "layer_types")

_LETTERS = {"sliding_attention": "w", "full_attention": "f"}


def read(config_json: Json, window: int | None, default_pattern: str, depth: int) -> Json:
    """The two fields. `default_pattern` repeats over the layers of a model that has no `layer_types`."""
    if "layer_types" in config_json:
        letters = _read_layer_types(config_json["layer_types"], depth)
    else:
        letters = (default_pattern * depth)[:depth]
    if "w" not in letters:
        return {}
    if window is None:
        raise ValueError("some layers have sliding_attention, but sliding_window is null or switched off")
    return {"window": window, "window_pattern": _shortest_pattern(letters)}


def write(config: ModelConfig) -> Json:
    """The two keys. transformers needs a number for the window even if no layer has one."""
    specs = config.layer_specs(config.decoder_layers)
    return {
        "sliding_window": config.window or config.max_length,
        "layer_types": ["sliding_attention" if spec.window else "full_attention" for spec in specs],
    }


def _read_layer_types(types: list[str], depth: int) -> str:
    if unknown := [name for name in types if name not in _LETTERS]:
        raise ValueError(f"{json.dumps(unknown[0])} in layer_types is not supported, only {' and '.join(_LETTERS)}")
    if len(types) != depth:
        raise ValueError(f"layer_types names {len(types)} layers, but num_hidden_layers is {depth}")
    return "".join(_LETTERS[name] for name in types)


def _shortest_pattern(letters: str) -> str:
    """The shortest start of `letters` that gives all of them when it is repeated: "wwf" for "wwfww"."""
    starts = (letters[:length] for length in range(1, len(letters) + 1))
    return next(start for start in starts if (start * len(letters)).startswith(letters))
