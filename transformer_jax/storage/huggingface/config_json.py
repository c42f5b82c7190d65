"""Conversion between config.json and a ModelConfig, by a family's tables."""

import dataclasses
import json
from typing import Any, NoReturn

from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.layers.experts import normalizes_gates
from transformer_jax.layers.layer_config import TRAINING_FIELDS
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families import find_family
from transformer_jax.storage.huggingface.families.family import Family, Json

# Their name: ours. An export uses the first that fits.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}

# What any family's config.json may ask for and we do not compute, with the value that asks for nothing.
_UNSUPPORTED: Json = {
    "quantization_config": None,
    "auto_map": None,  # code of the model's own, which may compute anything
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "per_layer_config": {},
    "num_kv_shared_layers": 0,
    "pruned_heads": {},
}
_KEPT_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "tokenizer_class", "task_specific_params")


def parse(config_json: Json, path: epath.Path) -> tuple[Family, ModelConfig]:
    """The family and the model that the config.json at `path` describes. What we lack is refused by name."""
    try:
        family = find_family(config_json.get("model_type"), config_json.get("architectures") or ())
        return family, to_model_config(family, config_json)
    except (ValueError, TypeError, AttributeError) as error:  # the last two: a value of the wrong type
        raise InputError(f"{path}: {error}") from None


def to_model_config(family: Family, config_json: Json) -> ModelConfig:
    config_json = family.without_idle_nulls(config_json)
    config_json |= {key: config_json[alias] for alias, key in family.key_aliases.items() if alias in config_json}
    config_json = family.normalize_config(config_json)

    # A key that the family reads into a field is implemented, so only the others can be refused.
    read_keys = {*family.config_keys, *family.derived_from}
    unread = {key: value for key, value in config_json.items() if key not in read_keys}
    for key, only_value in {**_UNSUPPORTED, **family.required_values}.items():
        if unread.get(key, only_value) != only_value:
            _refuse(key, unread[key])

    fields = _read_fields(family, config_json)
    fields["activation"] = _our_activation(fields["activation"])
    fields |= family.derived_fields(config_json, fields)
    config = ModelConfig(**fields)
    _check_attention_masks(family, unread, config)
    return config


def from_model_config(family: Family, config: ModelConfig) -> Json:
    """The config.json with as much of `config` as the family has keys for."""
    fields = explicit_fields(config)
    fields["activation"] = next(name for name, ours in ACTIVATIONS.items() if ours == config.activation)
    config_json: Json = {"model_type": family.model_type, "architectures": [family.architectures[0]]}
    config_json |= {name: fields[key.field] for name, key in family.config_keys.items()}
    return config_json | family.derived_keys(config, config_json)


def kept_for_export(family: Family, config_json: Json) -> Json:
    """The keys that have no part in a ModelConfig and that an export gives back, and the family that it prefers."""
    kept = {key: config_json[key] for key in _KEPT_KEYS if config_json.get(key) is not None}
    return kept | family.kept_config(config_json) | {"model_type": family.model_type}


def explicit_fields(config: ModelConfig) -> Json:
    """The fields, with a value in place of each None that stands for one."""
    return dataclasses.asdict(config) | {
        "kv_heads": config.kv_heads or config.heads,
        "head_dim": config.head_size,
        "attention_scale": config.attention_scale or config.head_size**-0.5,
        "normalize_gates": normalizes_gates(config.normalize_gates, config.experts_per_token),
    }


def _read_fields(family: Family, config_json: Json) -> Json:
    """The first key for a field sets it. A later one must agree, unless the field matters only in training."""
    fields: Json = {"kind": family.kind, **family.fixed_fields}
    first_keys: dict[str, str] = {}
    for key, (field, default) in family.config_keys.items():
        value = config_json.get(key, default(fields) if callable(default) else default)
        first_key = first_keys.setdefault(field, key)
        first_value = fields.setdefault(field, value)
        if value != first_value and field not in TRAINING_FIELDS:
            raise ValueError(f"{key}={value} with {first_key}={first_value} is not supported: they must agree")
    return fields


def _our_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _check_attention_masks(family: Family, unread: Json, config: ModelConfig) -> None:
    """Refuses the keys that change transformers' masks and caches in every family, unless they change nothing."""
    for key in ("sliding_window", "attention_chunk_size"):
        if unread.get(key, config.max_length) < config.max_length:
            _refuse(key, unread[key])
    if set(unread.get("layer_types", ())) - {"full_attention"}:
        _refuse("layer_types", unread["layer_types"])
    if unread.get("is_causal", family.is_causal) != family.is_causal:
        _refuse("is_causal", unread["is_causal"])


def _refuse(key: str, value: Any) -> NoReturn:
    raise ValueError(f"{key}={json.dumps(value)} is not supported")
