"""A translator's `decode` settings, from and to their names in generation_config.json.

transformers' `min_length` and `max_length` count the decoder's start token, and ours count only new tokens.
"""

import dataclasses
from typing import Any

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.storage.huggingface.families.family import Json

# The settings that have one name and meaning in both, with the value at which they do nothing.
_SHARED: Json = {"no_repeat_ngram_size": 0, "repetition_penalty": 1.0, "early_stopping": False}
_NEUTRAL: Json = _SHARED | {"length_penalty": None, "min_length": 0, "min_new_tokens": 0}


def is_tuned_for_transformers(generation: Json) -> bool:
    """Whether the settings shape the search beyond its beams and its limit. They then hold for transformers' search."""
    return any(generation.get(key, neutral) != neutral for key, neutral in _NEUTRAL.items())


def imported(generation: Json, decode: DecodeConfig, positions: int, is_our_export: bool) -> DecodeConfig:
    """`decode`, changed as the settings say. An export of ours names a `length_penalty` only if it searches by it."""
    settings: dict[str, Any] = {key: generation[key] for key in _SHARED if key in generation}
    settings["beams"] = generation.get("num_beams", decode.beams)
    if fewest := generation.get("min_new_tokens", generation.get("min_length", 1) - 1):
        settings["min_tokens"] = max(fewest, 1)
    most = generation.get("max_new_tokens", generation.get("max_length", 1) - 1)
    if 0 < most < positions - 1:  # a model's positions limit it anyway
        settings["max_tokens"] = most

    if "length_penalty" in generation:
        settings["length_penalty"] = generation["length_penalty"]
    if is_tuned_for_transformers(generation) and not is_our_export:
        settings.setdefault("length_penalty", 1.0)
        if most:  # there, the source's length limits nothing
            settings["max_tokens"] = most
            settings["extra_length"] = positions
    return dataclasses.replace(decode, **settings)


def exported(generation: Json, decode: DecodeConfig, positions: int) -> Json:
    """The settings that a model came with, changed to say what `decode` says."""
    kept = {key: value for key, value in generation.items() if key not in {*_NEUTRAL, "max_length", "max_new_tokens"}}
    settings = {key: getattr(decode, key) for key, neutral in _SHARED.items() if getattr(decode, key) != neutral}
    settings["num_beams"] = decode.beams
    if decode.length_penalty is not None:
        settings["length_penalty"] = decode.length_penalty
    if decode.min_tokens > 1:
        settings["min_length"] = decode.min_tokens + 1
    if decode.max_tokens and "max_new_tokens" in generation:
        settings["max_new_tokens"] = decode.max_tokens
    else:
        settings["max_length"] = decode.max_tokens + 1 if decode.max_tokens else positions
    return kept | settings
