"""Conversion between the keys of config.json for rotary positions and our `rope_*` fields.

Version 4 of transformers has `rope_theta` and, for a scaling, `rope_scaling`. Version 5 joins them in
`rope_parameters`, and reads both spellings. So we read both, and write version 4's.
"""

import json
import math

from transformer_jax.field_types import Positive, accepts, describe
from transformer_jax.layers.rotary import USUAL_TURNS
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.family import Json

_SCALINGS = {"default": "none", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}  # their name: ours
_TURN_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}  # slow, fast
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_REQUIRED_VALUES = {"partial_rotary_factor": 1.0, "truncate": True}
_PLAIN_KEYS = {"rope_type", "type", "rope_theta", *_REQUIRED_VALUES}
_SCALING_KEYS = {
    "factor",
    _ORIGINAL_LENGTH,
    *_TURN_KEYS["llama3"],
    *_TURN_KEYS["yarn"],
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "finetuned",  # from YaRN's own code, where it matters only to the dynamic form
}


def read(config_json: Json, default_base: float, max_length: int) -> Json:
    """The fields of a model that has the same rotary positions in every layer."""
    key = "rope_scaling" if config_json.get("rope_scaling") else "rope_parameters"
    parameters = {"rope_theta": config_json.get("rope_theta", default_base)} | config_json.get(key, {})
    if _ORIGINAL_LENGTH in config_json and _their_type(parameters) in _TURN_KEYS:
        parameters[_ORIGINAL_LENGTH] = config_json[_ORIGINAL_LENGTH]  # the outer key overrules the inner one
    return read_parameters(key, parameters, max_length)


def read_parameters(key: str, parameters: Json, max_length: int) -> Json:
    """The fields for one set of `parameters`, which holds `rope_theta`. `key` names the set in messages."""
    parameters = {name: value for name, value in parameters.items() if value is not None}
    _refuse_unsupported(key, parameters)
    scaling = _SCALINGS[_their_type(parameters) or "default"]
    fields = {"rope_base": parameters.get("rope_theta"), "rope_scaling": scaling}
    if scaling == "none":
        return fields

    original_length = parameters.get(_ORIGINAL_LENGTH, max_length)
    if scaling == "yarn":
        parameters.setdefault("factor", max_length / original_length)
        fields["rope_gain"] = _yarn_gain(parameters)
    needed = ("factor", *_TURN_KEYS["llama3"]) if scaling == "llama3" else ("factor",)
    if missing := [name for name in needed if name not in parameters]:
        raise ValueError(f"{key} of type {scaling!r} needs {missing[0]}")
    fields["rope_factor"] = parameters["factor"]
    if scaling in _TURN_KEYS:
        slow_key, fast_key = _TURN_KEYS[scaling]
        usual_slow, usual_fast = USUAL_TURNS[scaling]
        fields["rope_original_length"] = original_length
        fields["rope_slow_turns"] = parameters.get(slow_key, usual_slow)
        fields["rope_fast_turns"] = parameters.get(fast_key, usual_fast)
    return fields


def write(config: ModelConfig) -> Json:
    """The keys for `rope_base` and its scaling. transformers checks their types, so 8 is written as 8.0."""
    keys: Json = {"rope_theta": float(config.rope_base)}
    if config.rope_scaling == "none":
        return keys

    scaling: Json = {"rope_type": config.rope_scaling, "factor": float(config.rope_factor)}
    if config.rope_scaling in _TURN_KEYS:
        slow_key, fast_key = _TURN_KEYS[config.rope_scaling]
        usual_slow, usual_fast = USUAL_TURNS[config.rope_scaling]
        scaling[_ORIGINAL_LENGTH] = config.rope_original_length or config.max_length
        scaling[slow_key] = float(config.rope_slow_turns or usual_slow)
        scaling[fast_key] = float(config.rope_fast_turns or usual_fast)
    if config.rope_scaling == "yarn" and config.rope_gain:
        scaling["attention_factor"] = float(config.rope_gain)
    return keys | {"rope_scaling": scaling}


def _their_type(parameters: Json) -> str | None:
    return parameters.get("rope_type", parameters.get("type"))


def _refuse_unsupported(key: str, parameters: Json) -> None:
    their_type = _their_type(parameters)
    if their_type is not None and their_type not in _SCALINGS:
        raise ValueError(f"RoPE scaling ({key} of type {their_type!r}) is not supported, only linear, llama3 and yarn")
    for name, value in parameters.items():
        if their_type is None and name in _SCALING_KEYS:
            raise ValueError(f"RoPE scaling ({key}, which has {name} but names no type) is not supported")
        if name not in _PLAIN_KEYS | _SCALING_KEYS or value != _REQUIRED_VALUES.get(name, value):
            raise ValueError(f"{name}={json.dumps(value)} in {key} is not supported")
        if name in ("factor", _ORIGINAL_LENGTH) and not accepts(Positive, value):
            raise ValueError(f"{name} in {key} must be {describe(Positive)}, not {json.dumps(value)}")


def _yarn_gain(parameters: Json) -> float | None:
    """What multiplies the queries and keys, or None for the value in YaRN's paper."""
    if "attention_factor" in parameters:
        return parameters["attention_factor"]
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(parameters["factor"], 1))
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return None
