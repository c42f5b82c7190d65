"""Building and calling a block's attention and feed-forward sublayers, which may be a user's own.

A sublayer says what it needs by the names of its fields and of its call's parameters.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flax import linen as nn
from jaxtyping import Array

from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.attention import MultiHeadAttention
from transformer_jax.layers.experts import MixtureOfExperts
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.layer_config import LayerConfig
from transformer_jax.layers.layer_inputs import LayerInputs

ModuleClass = Callable[..., nn.Module]  # or a `functools.partial` of one, or a function that makes a module

# The parts of `LayerInputs` that a sublayer gets if its call has a parameter of the same name.
ON_REQUEST = ("is_token", "positions", "key_positions", "layer")


def build_attention(attention: ModuleClass, config: LayerConfig, name: str) -> nn.Module:
    """An attention sublayer, with those of `MultiHeadAttention`'s fields that its class has."""
    return _build(
        attention,
        config,
        name,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        scale=config.attention_scale,
        dropout_rate=config.attention_dropout,
        implementation=config.attention,
        qkv_bias=config.qkv_bias,
        qk_norm=config.qk_norm,
        norm_epsilon=config.norm_epsilon,
        soft_cap=config.attention_soft_cap,
    )


def build_feed_forward(feed_forward: ModuleClass, config: LayerConfig, name: str) -> nn.Module:
    """A feed-forward sublayer, with those of `FeedForward`'s or `MixtureOfExperts`' fields that its class has."""
    fields = ["ff_width", "activation", "gated"]
    if config.experts:
        fields += ["experts", "experts_per_token", "normalize_gates", "balancing_loss"]
    return _build(feed_forward, config, name, **{field: getattr(config, field) for field in fields})


def _build(module_class: ModuleClass, config: LayerConfig, name: str, **fields: Any) -> nn.Module:
    if isinstance(module_class, nn.Module):
        raise TypeError(f"a block takes the class {type(module_class).__name__} as its {name}, not an instance of it")
    fields |= {"use_bias": config.use_bias, "zero_output": config.zero_outputs}
    fields |= _own_defaults(getattr(module_class, "func", module_class), fields)
    fields |= {"width": config.width, "dtype": config.compute_dtype}  # which the residual stream dictates

    parameters = inspect.signature(module_class).parameters
    if not _takes_any_keyword(parameters):
        fields = {key: value for key, value in fields.items() if key in parameters}
    if "config" in parameters:
        fields["config"] = config
    fields |= getattr(module_class, "keywords", {})  # of a `functools.partial`
    return module_class(**fields).copy(name=name)


def _own_defaults(module_class: ModuleClass, names: Iterable[str]) -> dict[str, Any]:
    """The values that a user's class gives these fields itself, and so keeps."""
    defaults: dict[str, Any] = {}
    for cls in reversed(getattr(module_class, "__mro__", ())):
        if cls not in (MultiHeadAttention, FeedForward, MixtureOfExperts):
            defaults |= {name: vars(cls)[name] for name in names if name in vars(cls)}
    return defaults


def with_layer_inputs(sublayer: nn.Module, inputs: LayerInputs, seeds: Seeds | None) -> Callable[..., Array]:
    """The sublayer's call, with those of `ON_REQUEST`, `dropout_seeds` and `deterministic` filled in that it takes."""
    parameters = inspect.signature(sublayer.__call__).parameters
    filled = {name: getattr(inputs, name) for name in ON_REQUEST if name in parameters}
    if "deterministic" in parameters:
        filled["deterministic"] = seeds is None
    if "dropout_seeds" in parameters or _takes_any_keyword(parameters):
        filled["dropout_seeds"] = seeds

    def call(x: Array, *arguments: Any, **keywords: Any) -> Array:
        # A sublayer need not know the keywords that its model never uses, such as `rotation`.
        in_use = {name: value for name, value in keywords.items() if value is not None}
        return checked_output(sublayer, x, sublayer(x, *arguments, **filled, **in_use))

    return call


def checked_output(part: nn.Module, x: Array, output: Any) -> Array:
    """The output of a block or a sublayer, which must have the shape of its input."""
    if getattr(output, "shape", None) != x.shape:
        found = f"the shape {output.shape}" if hasattr(output, "shape") else f"a {type(output).__name__}"
        raise TypeError(
            f"{type(part).__name__} must return one array of its input's shape, {x.shape}, not {found}. "
            'An auxiliary loss goes through self.sow("losses", name, value)'
        )
    return output


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
