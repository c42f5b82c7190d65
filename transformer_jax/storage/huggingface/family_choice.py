"""The choice of a family for an export: the one whose config.json gives the same model back."""

import dataclasses

from transformer_jax.errors import InputError
from transformer_jax.layers.layer_config import TRAINING_FIELDS
from transformer_jax.layers.rotary import USUAL_TURNS
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.config_json import explicit_fields, from_model_config, to_model_config
from transformer_jax.storage.huggingface.families import families_of_kind
from transformer_jax.storage.huggingface.families.family import Family, Json
from transformer_jax.tokenizers.base import Tokenizer

_FAMILIES_NAMED = 3  # in an error


def choose_family(config: ModelConfig, tokenizer: Tokenizer | None = None) -> Family:
    """The family that the model was imported as, or else the first that computes just what `config` does.

    The error for none names the nearest families.
    """
    imported_as = tokenizer.conventions.config.get("model_type") if tokenizer and tokenizer.conventions else None
    obstacles = {}
    for family in sorted(families_of_kind(config.kind), key=lambda family: family.model_type != imported_as):
        obstacles[family.name] = _obstacles(family, family.exported_config(config))
        if tokenizer and family.model_type != imported_as and not family.takes_tokenizer(tokenizer):
            obstacles[family.name].append("a tokenizer other than its own")
        if not obstacles[family.name]:
            return family

    def distance(name: str) -> tuple[bool, int]:
        """Whether there are experts is the largest difference of all."""
        return f"experts={config.experts}" in obstacles[name], len(obstacles[name])

    nearest = sorted(obstacles, key=distance)[:_FAMILIES_NAMED]
    reasons = [f"{name} cannot have {', '.join(obstacles[name])}" for name in nearest]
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
    before = _fields_in_effect(config)
    after = _fields_in_effect(to_model_config(family, from_model_config(family, config)))

    ignored = {*TRAINING_FIELDS, *family.unused_fields, "zero_outputs"}
    if config.attention_scale is None and after["attention_scale"] == after["head_dim"] ** -0.5:
        ignored.add("attention_scale")  # it only follows head_dim
    # A field that is in effect on one side only depends on another, which differs too and is the one to name.
    return [field for field in before if field not in ignored and before[field] != after.get(field, before[field])]


def _fields_in_effect(config: ModelConfig) -> Json:
    """The fields without those that others leave unused, and with one spelling for settings that mean the same."""
    fields = explicit_fields(config)
    unused = set()

    windows = [spec.window for spec in config.layer_specs(max(config.stacks.values()))]
    fields["window_pattern"] = [window is not None for window in windows]
    if not any(windows):
        fields["window"] = None
        unused |= {"window_pattern", "window_rope_base"}

    if config.rope_scaling in USUAL_TURNS:
        usual_slow, usual_fast = USUAL_TURNS[config.rope_scaling]
        fields["rope_slow_turns"] = config.rope_slow_turns or usual_slow
        fields["rope_fast_turns"] = config.rope_fast_turns or usual_fast
    else:
        unused |= {"rope_original_length", "rope_slow_turns", "rope_fast_turns"}
    if config.rope_scaling != "yarn":
        unused.add("rope_gain")
    if config.rope_scaling == "none":
        unused.add("rope_factor")
        if config.window_rope_base == config.rope_base:
            fields["window_rope_base"] = None

    if config.positions != "rope":
        unused |= {field for field in fields if "rope_" in field}
    if config.positions != "relative":
        unused |= {"relative_buckets", "relative_max_distance"}
    if not config.experts:
        unused |= {"experts_per_token", "normalize_gates"}
    if config.use_bias:
        unused.add("qkv_bias")
    return {field: value for field, value in fields.items() if field not in unused}
