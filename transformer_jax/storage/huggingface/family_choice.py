"""The choice of a family for an export: the one whose config.json gives the same model back."""

import dataclasses

from transformer_jax.errors import InputError
from transformer_jax.layers.layer_config import TRAINING_FIELDS
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.config_json import explicit_fields, from_model_config, to_model_config
from transformer_jax.storage.huggingface.families import families_of_kind
from transformer_jax.storage.huggingface.families.family import Family


def choose_family(config: ModelConfig) -> Family:
    """The first family that computes just what `config` does. The error for none names the nearest family first."""
    obstacles = {}
    for family in families_of_kind(config.kind):
        obstacles[family.name] = _obstacles(family, family.exported_config(config))
        if not obstacles[family.name]:
            return family
    nearest_first = sorted(obstacles, key=lambda name: len(obstacles[name]))
    reasons = [f"{name} cannot have {', '.join(obstacles[name])}" for name in nearest_first]
    raise InputError(f"no Hugging Face family can express this model: {'; '.join(reasons)}")


def _obstacles(family: Family, config: ModelConfig) -> list[str]:
    """The settings that keep a model out of the family, worded for a message."""
    changes = family.required_changes(config)
    obstacles = [f"{field}={getattr(config, field)}" for field in changes]
    config = dataclasses.replace(config, **changes)
    if family.heads_must_divide_width and config.width % config.heads:
        return [*obstacles, f"{config.heads} heads with width={config.width}"]
    return obstacles + [f"{field}={getattr(config, field)}" for field in _lost_fields(family, config)]


def _lost_fields(family: Family, config: ModelConfig) -> list[str]:
    """The fields that affect the logits and that would not survive an export and an import."""
    before = explicit_fields(config)
    after = explicit_fields(to_model_config(family, from_model_config(family, config)))

    ignored = {*TRAINING_FIELDS, *family.unused_fields, "zero_outputs"}
    if after["window"] is None:
        ignored.add("window_pattern")
    if config.positions != "rope":
        ignored.add("rope_base")
    if config.positions != "relative":
        ignored |= {"relative_buckets", "relative_max_distance"}
    if config.attention_scale is None and after["attention_scale"] == after["head_dim"] ** -0.5:
        ignored.add("attention_scale")  # it only follows head_dim
    return [field for field in before if field not in ignored and before[field] != after[field]]
