"""The two linear maps that the other layers build on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.sharding import compiler_sharded


def dense(features: int, use_bias: bool, dtype: DTypeLike, zero: bool = False) -> nn.Dense:
    """Float32 parameters and a product in `dtype`. `zero` starts a residual branch switched off."""
    init = nn.initializers.zeros if zero else nn.initializers.xavier_uniform()
    return nn.Dense(features, use_bias=use_bias, dtype=dtype, kernel_init=init, dot_general=_product)


def _product(*arguments: Any, **options: Any) -> Array:
    product = lax.dot_general(*arguments, **options)
    # On a CPU, XLA would otherwise fuse the gradient's elementwise work into a transpose that runs a scalar at a time.
    return lax.optimization_barrier(product) if jax.default_backend() == "cpu" else product


@jax.jit
def lookup(table: Float[Array, "rows width"], index: Int[Array, "..."]) -> Float[Array, "... width"]:
    """Rows of a table, in float32. An index past its end gives NaN, where plain indexing gives the last row."""
    rows = compiler_sharded(
        functools.partial(jnp.take, axis=0, mode="fill"), jax.typeof(index).sharding.spec, table, index
    )
    return rows.astype(jnp.float32)
