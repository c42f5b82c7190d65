"""Reading and writing a model's generation settings: generation_config.json, or the same keys in config.json."""

import json
import logging
from typing import Any

from etils import epath

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.errors import InputError
from transformer_jax.field_types import Count, Natural, NonNegative, Positive, Share, accepts, describe
from transformer_jax.models import ModelConfig
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface.families.family import Family, Json
from transformer_jax.storage.huggingface.folder_layout import CONFIG, GENERATION_CONFIG
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_LIBRARY_MAX_LENGTH = 20  # transformers' default, which old versions wrote into every config.json

# The settings that we read, with their types. `[int]` is a list of ints.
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
_UNAPPLIED: Json = {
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
# The keys of an older config.json that are generation settings.
_ALL_KEYS = {
    *_TYPES,
    *_UNAPPLIED,
    *_REFUSED,
    *_TOKEN_ID_KEYS,
    "early_stopping",
    "forced_eos_token_id",
    "num_return_sequences",
}


def read(family: Family, folder: epath.Path, config_json: Json) -> Json:
    """The model's checked settings. As in transformers, those in config.json count only if there are no others."""
    if not family.generates:
        return {}
    if (folder / GENERATION_CONFIG).exists():
        path = folder / GENERATION_CONFIG
        token_ids = {key: config_json.get(key) for key in _TOKEN_ID_KEYS}
        generation = _only_settings(token_ids | _only_settings(read_json(path)))
    else:
        path = folder / CONFIG
        generation = _only_settings({key: value for key, value in config_json.items() if key in _ALL_KEYS})
        if generation.get("max_length") == _LIBRARY_MAX_LENGTH:
            del generation["max_length"]
    _check(generation, path)
    _warn_of_unapplied(family, generation, path)
    return generation


def for_export(family: Family, config: ModelConfig, tokenizer: Tokenizer, decode: DecodeConfig) -> Json:
    """The content of an export's generation_config.json."""
    generation = tokenizer.generation | special_token_ids(family, config, tokenizer, tokenizer.generation)
    return family.exported_generation(generation, config, tokenizer, decode)


def special_token_ids(family: Family, config: ModelConfig, tokenizer: Tokenizer, kept: Json) -> Json:
    """The special ids for an export: those that were `kept` from an import, and the end token that training teaches."""
    token_ids = {key: kept[key] for key in _TOKEN_ID_KEYS if key in kept}
    token_ids.setdefault("eos_token_id", tokenizer.end_id)
    end_ids = _as_list(token_ids["eos_token_id"])
    if tokenizer.end_id not in end_ids:
        token_ids["eos_token_id"] = [*end_ids, tokenizer.end_id]
    return family.special_token_ids(token_ids, config, tokenizer)


def _only_settings(content: Json) -> Json:
    """Drops the keys that are null, and those that say how the file was made."""
    return {
        key: value
        for key, value in content.items()
        if value is not None and not key.startswith("_") and key != "transformers_version"
    }


def _check(generation: Json, path: epath.Path) -> None:
    for key, value in generation.items():
        if key in _REFUSED and value:
            raise InputError(f"{path}: {key} is not supported")
        if key == "eos_token_id":
            value = _as_list(value)
        if key in _TYPES:
            _check_type(value, _TYPES[key], f"{path}: {key}")


def _check_type(value: Any, expected: Any, name: str) -> None:
    if isinstance(expected, list):
        if not isinstance(value, list):
            raise InputError(f"{name} must be a list, not {json.dumps(value)}")
        for item in value:
            _check_type(item, expected[0], name)
    elif not accepts(expected, value):
        raise InputError(f"{name} must be {describe(expected)}, not {json.dumps(value)}")


def _warn_of_unapplied(family: Family, generation: Json, path: epath.Path) -> None:
    neutral = _UNAPPLIED | family.unapplied_generation(generation)
    unapplied = [key for key in generation if key in neutral and generation[key] != neutral[key]]
    if unapplied:
        listed = ", ".join(f"{key}={json.dumps(generation[key])}" for key in unapplied)
        log.warning(f"{path}: kept for export, but not applied in decoding here: {listed}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
