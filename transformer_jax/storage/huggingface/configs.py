"""Between a ModelConfig and config.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.layers.layer_config import TRAINING_FIELDS
from transformer_jax.models import ModelConfig
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface.families import BERT, FAMILIES, LLAMA, T5, Family

FILE = "config.json"

# Their name: ours. Exports use the first that fits.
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
_UNSUPPORTED: dict[str, Any] = {
    "quantization_config": None,
    "auto_map": None,  # code of the model's own, which may compute anything
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "per_layer_config": {},
    "num_kv_shared_layers": 0,
    "pruned_heads": {},
}
_WINDOWS = ("sliding_window", "attention_chunk_size")
_USUAL_CAUSALITY = (("decoder", True), ("encoder", False))
# These have no part in a ModelConfig, and export gives them back.
_KEPT = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "task_specific_params"),
    *("embd_pdrop", "activation_dropout", "encoder_layerdrop", "decoder_layerdrop", "classifier_dropout"),
)


def read(path: Path) -> tuple[Family, ModelConfig]:
    theirs = read_json(path)
    try:
        family = _family(theirs)
        return family, _ours(family, theirs)
    except (ValueError, TypeError, AttributeError) as error:  # the last two: a value of the wrong type
        raise InputError(f"{path}: {error}") from None


def kept(theirs: dict[str, Any]) -> dict[str, Any]:
    found = {key: theirs[key] for key in _KEPT if theirs.get(key) is not None}
    if found.get("embd_pdrop") == theirs.get("resid_pdrop"):  # then it goes on following `dropout`
        found.pop("embd_pdrop", None)
    return found


def choose(config: ModelConfig) -> Family:
    """The family that computes just what `config` does."""
    gaps = {family.name: _gaps(family, config) for family in FAMILIES if family.fixed["kind"] == config.kind}
    for family in FAMILIES:
        if gaps.get(family.name) == []:
            return family
    reasons = (f"{name} cannot have {', '.join(gaps[name])}" for name in sorted(gaps, key=lambda n: len(gaps[n])))
    raise InputError(f"no Hugging Face family can express this model: {'; '.join(reasons)}")


def write(family: Family, config: ModelConfig) -> dict[str, Any]:
    """As much of `config` as the family has keys for."""
    fields = _explicit(config)
    fields["activation"] = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
    theirs = {key: fields[field] for key, (field, _) in family.settings.items()}
    if family is T5:
        activation = "gelu" if config.gated and config.activation == "gelu_tanh" else fields["activation"]
        theirs["feed_forward_proj"] = "gated-" * config.gated + activation
    return {"model_type": family.model_type, "architectures": family.architectures[:1], **theirs}


def _family(theirs: dict[str, Any]) -> Family:
    family = next((family for family in FAMILIES if family.model_type == theirs.get("model_type")), None)
    if family is None:
        known = ", ".join(family.model_type for family in FAMILIES)
        raise ValueError(f"model_type {theirs.get('model_type')!r} is not supported, only {known}")
    for architecture in theirs.get("architectures") or ():
        if architecture not in family.architectures:
            raise ValueError(f"the architecture {architecture} is not supported, only {family.architectures[0]}")
    return family


def _ours(family: Family, theirs: dict[str, Any]) -> ModelConfig:
    theirs = {key: value for key, value in theirs.items() if value is not None}
    theirs |= {key: theirs[alias] for alias, key in family.aliases.items() if alias in theirs}
    fields = dict(family.fixed)
    if family is LLAMA:
        theirs |= _plain_rope(theirs)
    if family is T5:
        theirs = _t5_feed_forward(theirs.get("feed_forward_proj", "relu")) | theirs
        scaled = theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True))
        fields["head"] = "scaled" if scaled else "linear"

    for key, only in (_UNSUPPORTED | family.required).items():
        if theirs.get(key, only) != only:
            raise ValueError(f"{key}={json.dumps(theirs[key])} is not supported")

    first_key: dict[str, str] = {}
    for key, (field, default) in family.settings.items():
        value = theirs.get(key, default(fields) if callable(default) else default)
        first_key.setdefault(field, key)
        if fields.setdefault(field, value) != value and field not in TRAINING_FIELDS:
            raise ValueError(f"{key}={value} with {first_key[field]}={fields[field]} is not supported: they must agree")
    if fields["activation"] not in ACTIVATIONS:
        raise ValueError(f"the activation {fields['activation']!r} is not supported, only {', '.join(ACTIVATIONS)}")

    fields["activation"] = ACTIVATIONS[fields["activation"]]
    if family is T5:
        fields["attention_dropout"] = fields["dropout"]  # it has one rate for all
    config = ModelConfig(**fields)
    _check_attention(theirs, config)
    return config


def _check_attention(theirs: dict[str, Any], config: ModelConfig) -> None:
    """transformers' masks and caches read these keys in every family, but not all in the same way."""
    changed = {key: theirs.get(key, config.max_length) < config.max_length for key in _WINDOWS}
    changed["layer_types"] = bool(set(theirs.get("layer_types", ())) - {"full_attention"})
    changed["is_causal"] = "is_causal" in theirs and (config.kind, theirs["is_causal"]) not in _USUAL_CAUSALITY
    for key in filter(changed.get, changed):
        raise ValueError(f"{key}={json.dumps(theirs[key])} is not supported")


def _plain_rope(theirs: dict[str, Any]) -> dict[str, Any]:
    """Version 5 of transformers keeps the base in rope_parameters, where version 4 had rope_theta and rope_scaling."""
    for key in ("rope_parameters", "rope_scaling"):
        rope = theirs.get(key, {})
        kind = rope.get("rope_type", rope.get("type"))
        if kind not in (None, "default"):
            raise ValueError(f"RoPE scaling ({key} of type {kind!r}) is not supported")
        if kind is None and rope.keys() - {"rope_theta", "partial_rotary_factor"}:
            raise ValueError(f"RoPE scaling ({key}={json.dumps(rope)}, which names no type) is not supported")
    return theirs.get("rope_scaling") or theirs.get("rope_parameters", {})


def _t5_feed_forward(name: str) -> dict[str, Any]:
    activation = "gelu_new" if name == "gated-gelu" else name.removeprefix("gated-")
    return {"dense_act_fn": activation, "is_gated_act": name.startswith("gated-")}


def _gaps(family: Family, config: ModelConfig) -> list[str]:
    """The settings that would not survive export and import."""
    # First, three that config.json can hold but transformers cannot run.
    if config.kind == "encoder-decoder" and config.start_token < 0:
        return [f"start_token={config.start_token}", *_gaps(family, dataclasses.replace(config, start_token=0))]
    if family is BERT and not config.token_types:
        return ["token_types=0", *_gaps(family, dataclasses.replace(config, token_types=1))]
    if family is not T5 and config.width % config.heads:
        return [f"{config.heads} heads with width={config.width}"]
    ours, returned = _explicit(config), _explicit(_ours(family, write(family, config)))
    ignored = {*TRAINING_FIELDS, "zero_outputs", "window_pattern"}
    if config.kind != "encoder-decoder":
        ignored |= {"start_token", "encoder_layers" if config.kind == "decoder" else "decoder_layers"}
    if config.positions != "rope":
        ignored.add("rope_base")
    if config.positions != "relative":
        ignored |= {"relative_buckets", "relative_max_distance"}
    if config.attention_scale is None and returned["attention_scale"] == returned["head_dim"] ** -0.5:
        ignored.add("attention_scale")  # it only follows head_dim
    return [f"{name}={getattr(config, name)}" for name in ours if name not in ignored and ours[name] != returned[name]]


def _explicit(config: ModelConfig) -> dict[str, Any]:
    """The fields, with a value in place of each None that stands for one."""
    return dataclasses.asdict(config) | {
        "kv_heads": config.kv_heads or config.heads,
        "head_dim": config.head_size,
        "attention_scale": config.attention_scale or config.head_size**-0.5,
    }
