"""Between generation_config.json, or the same settings in an older config.json, and how we decode."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.errors import InputError
from transformer_jax.field_types import Count, Natural, NonNegative, Positive, Share, accepts, describe
from transformer_jax.models import ModelConfig
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface import configs
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

FILE = "generation_config.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
LIBRARY_MAX_LENGTH = 20  # transformers' default, which old versions wrote into every config.json

# The settings that we read, with their types. A list is one of that type.
_TYPES: dict[str, Any] = {
    "do_sample": bool,
    "temperature": NonNegative,
    "top_k": Natural,
    "top_p": Share,
    "max_length": Count,
    "max_new_tokens": Count,
    "num_beams": Count,
    "length_penalty": float,
    "repetition_penalty": Positive,
    "no_repeat_ngram_size": Natural,
    "min_length": Natural,
    "min_new_tokens": Natural,
    "decoder_start_token_id": int,
    "forced_bos_token_id": Natural,
    "eos_token_id": [int],
    "suppress_tokens": [Natural],
    "begin_suppress_tokens": [Natural],
    "bad_words_ids": [[Natural]],
}
# These dictate part of the output, which would be wrong without them.
_REFUSED = ("force_words_ids", "forced_decoder_ids")
# The settings that change transformers' output and not ours, with the value at which they do nothing.
_UNUSED: dict[str, Any] = {
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "exponential_decay_length_penalty": None,
}
_UNUSED_BY_KIND: dict[str, dict[str, Any]] = {
    "decoder": {"num_beams": 1},
    "encoder-decoder": {
        "do_sample": False,
        "max_new_tokens": None,
        "repetition_penalty": 1,
        "no_repeat_ngram_size": 0,
        "min_length": 0,
        "min_new_tokens": 0,
        "begin_suppress_tokens": [],
    },
}
_OLDER_KEYS = {
    *_TYPES,
    *_UNUSED,
    *_REFUSED,
    *TOKEN_IDS,
    "early_stopping",
    "forced_eos_token_id",
    "num_return_sequences",
}


def read(folder: Path, theirs: dict[str, Any], kind: str) -> dict[str, Any]:
    """The model's settings. As in transformers, those in its config.json, `theirs`, count only if it has no others."""
    if kind == "encoder":
        return {}
    path = folder / FILE
    if path.exists():
        settings = {key: theirs.get(key) for key in TOKEN_IDS} | _given(read_json(path))
    else:
        path = folder / configs.FILE
        settings = {key: value for key, value in theirs.items() if key in _OLDER_KEYS}
        if settings.get("max_length") == LIBRARY_MAX_LENGTH:
            del settings["max_length"]
    settings = _given(settings)
    for key, value in settings.items():
        if key in _TYPES:
            _check(_as_list(value) if key == "eos_token_id" else value, _TYPES[key], f"{path}: {key}")
        if key in _REFUSED and value:
            raise InputError(f"{path}: {key} is not supported")
    idle = _UNUSED | _UNUSED_BY_KIND[kind]
    if kind == "encoder-decoder":
        idle["bad_words_ids"] = [word for word in settings.get("bad_words_ids", ()) if len(word) == 1]
    if unused := [f"{key}={json.dumps(value)}" for key, value in settings.items() if idle.get(key, value) != value]:
        log.warning(f"{path}: kept for export, but not applied in decoding here: {', '.join(unused)}")
    return settings


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that say how the file was made."""
    return {
        key: value
        for key, value in settings.items()
        if value is not None and not key.startswith("_") and key != "transformers_version"
    }


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check(value: Any, kind: Any, name: str) -> None:
    if not isinstance(kind, list):
        if not accepts(kind, value):
            raise InputError(f"{name} must be {describe(kind)}, not {json.dumps(value)}")
    elif not isinstance(value, list):
        raise InputError(f"{name} must be a list, not {json.dumps(value)}")
    else:
        for item in value:
            _check(item, kind[0], name)


def check_forced_token(folder: Path, tokenizer: Tokenizer, kind: str) -> None:
    forced = tokenizer.generation.get("forced_bos_token_id")
    if forced is not None and forced >= tokenizer.vocab_size:
        raise InputError(f"{folder}: forced_bos_token_id={forced} is not among the {tokenizer.vocab_size} tokens")
    if kind == "encoder-decoder" and forced in tokenizer.end_ids:
        raise InputError(f"{folder}: forced_bos_token_id={forced} is an end token, so every translation would be empty")


def beam_search(settings: dict[str, Any], decode: DecodeConfig) -> DecodeConfig:
    """`decode`, with the beams and the exponent of the length penalty that a translator's settings name."""
    alpha = max(settings.get("length_penalty", decode.alpha), 0)
    return dataclasses.replace(decode, beams=settings.get("num_beams", decode.beams), alpha=alpha)


def token_ids(config: ModelConfig, tokenizer: Tokenizer, kept: dict[str, Any]) -> dict[str, Any]:
    """The special ids for an export: those that the model came with, and the end token that training teaches."""
    ids = {key: kept[key] for key in TOKEN_IDS if key in kept}
    ends = _as_list(ids.setdefault("eos_token_id", tokenizer.end_id))
    if tokenizer.end_id not in ends:
        ids["eos_token_id"] = [*ends, tokenizer.end_id]
    if config.kind == "encoder-decoder":
        return {"pad_token_id": config.start_token} | ids | {"decoder_start_token_id": config.start_token}
    return {"bos_token_id": tokenizer.start_id} | ids


def write(config: ModelConfig, tokenizer: Tokenizer, decode: DecodeConfig) -> dict[str, Any]:
    """The settings that the model came with, and what makes `generate` in transformers translate as we do."""
    kept = tokenizer.generation
    settings = kept | token_ids(config, tokenizer, kept)
    if config.kind != "encoder-decoder":
        return settings
    settings["num_beams"] = decode.beams
    if "length_penalty" in kept and beam_search(kept, decode).alpha != decode.alpha:
        settings["length_penalty"] = decode.alpha
    if "max_new_tokens" not in kept:
        settings.setdefault("max_length", config.max_length)
    # T5's sentinels stay possible, as it fills in blanks with them.
    banned = tokenizer.banned_ids - {kept.get("forced_bos_token_id")}
    never = [i for i in banned if not tokenizer.pieces([i])[0].startswith("<extra_id_")]
    settings.setdefault("suppress_tokens", sorted({*never, *range(tokenizer.vocab_size, config.vocab_size)}))
    return settings
