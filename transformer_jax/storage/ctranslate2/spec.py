"""Our encoder-decoder as CTranslate2's `TransformerSpec`. Each weight is read only as the spec is saved."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from ctranslate2.specs import attention_spec, common_spec, model_spec, transformer_spec
from jaxtyping import PyTree

from transformer_jax.layers.positions import frequencies
from transformer_jax.layers.rotary import USUAL_TURNS
from transformer_jax.models import ModelConfig
from transformer_jax.models.model_config import ZERO_VECTOR
from transformer_jax.weights import lazy

Spec = Any  # one of CTranslate2's `LayerSpec`s, whose attributes depend on how it was built

ACTIVATIONS = {
    "relu": common_spec.Activation.RELU,
    "gelu": common_spec.Activation.GELU,
    "gelu_tanh": common_spec.Activation.GELUTanh,
    "silu": common_spec.Activation.SWISH,
}
ROPE_SCALINGS = {
    "none": None,
    "linear": attention_spec.RotaryScalingType.Linear,
    "llama3": attention_spec.RotaryScalingType.Llama3,
}
BANNED_LOGIT = -1e4  # keeps a token out of every output, and fits in float16


class LazyVariable(model_spec.Variable):
    """A float32 variable of a spec that keeps none of its values."""

    def __init__(self, shape: Sequence[int], read: Callable[[], lazy.HostArray]) -> None:
        self._shape = list(shape)
        self._read = read

    @property
    def shape(self) -> list[int]:
        return self._shape

    @property
    def dtype(self) -> str:
        return "float32"

    def numpy(self) -> np.ndarray:
        return np.asarray(lazy.values(self._read()), np.float32)

    def num_bytes(self) -> int:
        return math.prod(self._shape) * np.dtype(self.dtype).itemsize

    def to_bytes(self) -> bytes:
        return self.numpy().tobytes()

    def _to(self, dtype: str) -> model_spec.Variable:
        return model_spec.NumpyVariable(self.numpy()).to(dtype)

    def _equal(self, other: object) -> bool:
        """A variable that is in several places of a spec is stored once."""
        return self is other


def transformer(config: ModelConfig, params: PyTree, banned_ids: Collection[int], positions: int) -> Spec:
    """The spec of a model, still without its vocabulary.

    Args:
        config: Settings that pass `check_supported`.
        params: The weights, in memory or lazy.
        banned_ids: The tokens that no output may hold.
        positions: The length of the longest sequence that it must take, if it has a table of positions.
    """
    shared = {
        "num_heads": config.heads,
        "head_dim": config.head_size,
        "pre_norm": config.pre_norm,
        "activation": ACTIVATIONS[config.activation],
        "ffn_glu": config.gated,
        "rms_norm": config.norm == "rms",
        "pre_post_layer_norm": config.output_norm,
        "layernorm_embedding": config.embedding_norm,
        "relative_attention_bias": config.positions == "relative",
    }
    if config.positions == "rope":
        shared["rotary_dim"] = 0  # all of each head
        shared["rotary_interleave"] = False
        shared["rotary_base"] = config.rope_base
        shared["rotary_scaling_type"] = ROPE_SCALINGS[config.rope_scaling]
        shared["rotary_scaling_factor"] = config.rope_factor
    encoder = transformer_spec.TransformerEncoderSpec(config.encoder_layers, **shared)
    decoder = transformer_spec.TransformerDecoderSpec(
        config.decoder_layers, external_pre_post_encoder_layers=config.output_norm, **shared
    )

    tokens = _variable(params["embedding"]["tokens"])
    encoder.embeddings[0].weight = tokens
    decoder.embeddings.weight = tokens
    decoder.start_from_zero_embedding = config.start_token == ZERO_VECTOR
    _set_embedding(encoder, config, params["embedding"], positions)
    _set_embedding(decoder, config, params.get("target_embedding", params["embedding"]), positions)
    _set_stack(encoder, config, params["encoder"])
    _set_stack(decoder, config, params["decoder"])
    _set_head(decoder, config, params.get("head", {}), tokens, banned_ids)

    spec = transformer_spec.TransformerSpec(encoder, decoder)
    spec.config.layer_norm_epsilon = config.norm_epsilon
    return spec


def _set_embedding(stack: Spec, config: ModelConfig, params: PyTree, positions: int) -> None:
    stack.scale_embeddings = config.scale_embeddings
    rows = config.first_position + np.arange(positions)
    if config.positions == "sinusoidal":  # its own table has all the sines first
        angles = np.outer(rows, frequencies(config.width, config.sinusoid_base))
        table = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(positions, -1)[:, : config.width]
        stack.position_encodings.encodings = table.astype(np.float32)
    elif config.positions == "learned":  # the last row is repeated, as a sequence past the end would raise an error
        stack.position_encodings.encodings = np.asarray(params["positions"], np.float32).take(rows, 0, mode="clip")
    if config.embedding_norm:
        _set_norm(stack.layernorm_embedding, params["norm"])


def _set_stack(stack: Spec, config: ModelConfig, params: PyTree) -> None:
    if config.pre_norm:
        _set_norm(stack.layer_norm, params["final_norm"])
    for number, layer in enumerate(stack.layer):
        own = _layer(params["layers"], number)
        _set_attention(layer.self_attention, config, own["attention"], [("query", "key", "value")])
        _set_positions(layer.self_attention, config, params)
        if "cross_attention" in own:
            _set_attention(layer.attention, config, own["cross_attention"], [("query",), ("key", "value")])
        _set_feed_forward(layer.ffn, own["feed_forward"])
        for name, norm in _norms(layer, config).items():
            _set_norm(norm, own[name])


def _layer(stacked: PyTree, number: int) -> PyTree:
    if isinstance(stacked, dict):
        return {name: _layer(part, number) for name, part in stacked.items()}
    return stacked[number]


def _norms(layer: Spec, config: ModelConfig) -> dict[str, Spec]:
    """A layer's norms, by our names."""
    has_cross_attention = hasattr(layer, "attention")
    if not config.output_norm:
        norms = {"attention_norm": layer.self_attention.layer_norm, "feed_forward_norm": layer.ffn.layer_norm}
        if has_cross_attention:
            norms["cross_attention_norm"] = layer.attention.layer_norm
        return norms
    norms = {
        "attention_norm": layer.input_layer_norm,
        "attention_output_norm": layer.post_attention_layer_norm,
        "feed_forward_norm": layer.pre_feedforward_layer_norm,
        "feed_forward_output_norm": layer.post_feedforward_layer_norm,
    }
    if has_cross_attention:
        norms["cross_attention_norm"] = layer.external_pre_encoder_attention_layer_norm
        norms["cross_attention_output_norm"] = layer.external_post_encoder_attention_layer_norm
    return norms


def _set_attention(attention: Spec, config: ModelConfig, params: PyTree, fused: Sequence[Sequence[str]]) -> None:
    """`fused` names the projections that each of its matrices holds, before the output's."""
    if config.kv_heads and config.kv_heads < config.heads:
        params = params | {name: _for_every_head(params[name], config) for name in ("key", "value")}
    for linear, names in zip(attention.linear, [*fused, ["out"]], strict=True):
        _set_linear(linear, *(params[name] for name in names))
    attention.queries_scale = float(config.attention_scale or config.head_size**-0.5)
    if config.attention_soft_cap:
        attention.attn_logit_softcapping = float(config.attention_soft_cap)


def _for_every_head(dense: PyTree, config: ModelConfig) -> PyTree:
    """A projection of grouped keys or values, with a copy of each head for every query head that reads it."""
    assert config.kv_heads
    heads = np.arange(config.kv_heads * config.head_size).reshape(config.kv_heads, -1)
    columns = heads.repeat(config.heads // config.kv_heads, axis=0).ravel()

    def repeated(weight: lazy.HostArray) -> lazy.LazyArray:
        shape = (*weight.shape[:-1], len(columns))
        return lazy.LazyArray(shape, weight.dtype, lambda _: lazy.values(weight)[..., columns])

    return {name: repeated(weight) for name, weight in dense.items()}


def _set_positions(attention: Spec, config: ModelConfig, stack_params: PyTree) -> None:
    """Sets the positions that self-attention applies."""
    if config.positions == "relative":
        attention.relative_attention_bias = np.asarray(stack_params["relative_bias"], np.float32)
        attention.relative_attention_max_distance = np.int32(config.relative_max_distance)
    elif config.positions == "rope" and config.rope_scaling == "llama3":
        usual_slow, usual_fast = USUAL_TURNS["llama3"]
        attention.rotary_low_freq_factor = float(config.rope_slow_turns or usual_slow)
        attention.rotary_high_freq_factor = float(config.rope_fast_turns or usual_fast)
        # The encoder's spec has no argument for this, and takes no new attribute in the usual way.
        attention.__dict__["original_max_position_embeddings"] = np.int32(config.rope_original_length or 0)


def _set_feed_forward(feed_forward: Spec, params: PyTree) -> None:
    if "gate" in params:
        _set_linear(feed_forward.linear_0, params["gate"])
        _set_linear(feed_forward.linear_0_noact, params["up"])
    else:
        _set_linear(feed_forward.linear_0, params["up"])
    _set_linear(feed_forward.linear_1, params["down"])


def _set_head(
    decoder: Spec, config: ModelConfig, params: PyTree, tokens: LazyVariable, banned_ids: Collection[int]
) -> None:
    decoder.projection.weight = tokens if config.tie_embeddings else _variable(params["unembedding"])
    bias = np.array(params["bias"] if config.output_bias else np.zeros(config.vocab_size), np.float32)
    bias[sorted(banned_ids)] = BANNED_LOGIT
    decoder.projection.bias = bias
    if config.head == "scaled":
        decoder.scale_outputs = config.width**-0.5
    if config.logit_soft_cap:
        decoder.final_logit_softcapping = float(config.logit_soft_cap)


def _set_linear(linear: Spec, *denses: PyTree) -> None:
    """Makes one matrix of our dense layers that read the same input. Theirs is `[outputs, inputs]`."""
    kernels = [dense["kernel"] for dense in denses]
    shape = sum(kernel.shape[1] for kernel in kernels), kernels[0].shape[0]
    linear.weight = LazyVariable(shape, functools.partial(_stacked_transposes, kernels))
    if "bias" in denses[0]:
        linear.bias = _variable(np.concatenate([lazy.values(dense["bias"]) for dense in denses]))


def _stacked_transposes(kernels: Sequence[lazy.HostArray]) -> np.ndarray:
    return np.concatenate([lazy.values(kernel).T for kernel in kernels])


def _set_norm(norm: Spec, params: PyTree) -> None:
    norm.gamma = _variable(params["scale"])
    if "bias" in params:
        norm.beta = _variable(params["bias"])


def _variable(weight: lazy.HostArray) -> LazyVariable:
    return LazyVariable(weight.shape, lambda: weight)
