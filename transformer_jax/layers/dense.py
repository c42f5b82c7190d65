"""The linear layer that every other layer builds on."""

from flax import linen as nn
from jax.typing import DTypeLike


def dense(features: int, use_bias: bool, dtype: DTypeLike, zero: bool = False) -> nn.Dense:
    """Float32 parameters and a product in `dtype`. `zero` starts a residual branch switched off."""
    init = nn.initializers.zeros if zero else nn.initializers.xavier_uniform()
    return nn.Dense(features, use_bias=use_bias, dtype=dtype, kernel_init=init)
