"""Building and calling a block's attention and feed-forward sublayers, which may be a user's own.

A sublayer says what it needs by the names of its fields and of its call's parameters.
"""

import inspect
from collections.abc import Callable
from typing import Any

from flax import linen as nn
from jaxtyping import Array

from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.layer_config import LayerConfig

ModuleClass = Callable[..., nn.Module]  # or a `functools.partial` of one, or a function that makes a module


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
    """A feed-forward sublayer, with those of `FeedForward`'s fields that its class has."""
    return _build(
        feed_forward, config, name, ff_width=config.ff_width, activation=config.activation, gated=config.gated
    )


def _build(module_class: ModuleClass, config: LayerConfig, name: str, **fields: Any) -> nn.Module:
    if isinstance(module_class, nn.Module):
        raise TypeError(f"a block takes the class {type(module_class).__name__} as its {name}, not an instance of it")
    fields |= {
        "config": config,
        "width": config.width,
        "use_bias": config.use_bias,
        "zero_output": config.zero_outputs,
        "dtype": config.compute_dtype,
    }
    wanted = inspect.signature(module_class).parameters
    already_set = getattr(module_class, "keywords", {})  # by a `functools.partial`
    module = module_class(**{key: value for key, value in fields.items() if key in wanted and key not in already_set})
    return module.copy(name=name)


def with_training_inputs(sublayer: nn.Module, is_token: Array, seeds: Seeds | None) -> Callable[..., Array]:
    """The sublayer's call, with `is_token`, `dropout_seeds` and `deterministic` filled in where it takes them."""
    parameters = inspect.signature(sublayer.__call__).parameters
    filled: dict[str, Any] = {}
    if "is_token" in parameters:
        filled["is_token"] = is_token
    if "deterministic" in parameters:
        filled["deterministic"] = seeds is None
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "dropout_seeds" in parameters or takes_any_keyword:
        filled["dropout_seeds"] = seeds

    def call(*arguments: Any, **keywords: Any) -> Array:
        # A sublayer need not know the keywords that its model never uses, such as `rotation`.
        in_use = {name: value for name, value in keywords.items() if value is not None}
        return sublayer(*arguments, **filled, **in_use)

    return call
