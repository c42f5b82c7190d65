"""The linear maps that the other layers build on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.parallel.sharding import compiler_sharded, mesh_of


def dense(features: int, use_bias: bool, dtype: DTypeLike, zero: bool = False) -> nn.Dense:
    """Float32 parameters and a product in `dtype`. `zero` starts a residual branch switched off."""
    init = nn.initializers.zeros if zero else nn.initializers.xavier_uniform()
    return nn.Dense(features, use_bias=use_bias, dtype=dtype, kernel_init=init, dot_general=_dot_general)


def _dot_general(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    return product(x, kernel, x.dtype)


def product(x: Float[Array, "... n"], matrix: Float[Array, "n m"], dtype: DTypeLike) -> Float[Array, "... m"]:
    """x @ matrix, with the result in `dtype`."""
    if jax.default_backend() != "cpu":
        return jnp.matmul(x, matrix, preferred_element_type=dtype)
    # With one axis of tokens, the matrix's gradient needs no transposed copy. A mesh may split several of them.
    mesh = mesh_of(x, matrix)
    tokens = x if mesh.size > 1 or mesh.explicit_axes else lax.collapse(x, 0, -1)
    return _cpu_product(tokens, matrix, dtype).reshape(*x.shape[:-1], matrix.shape[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _cpu_product(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """XLA's fast bfloat16 product is the one with a float32 result."""
    return jnp.matmul(x, matrix, preferred_element_type=jnp.promote_types(dtype, jnp.float32)).astype(dtype)


@_cpu_product.defjvp
def _cpu_product_jvp(dtype: DTypeLike, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x, matrix), (dx, d_matrix) = primals, tangents
    times = functools.partial(jnp.matmul, preferred_element_type=dtype)
    # XLA would otherwise fuse the gradient's elementwise work into a transpose that runs a scalar at a time.
    return _cpu_product(x, matrix, dtype), lax.optimization_barrier(times(dx, matrix) + times(x, d_matrix))


@jax.jit
def lookup(table: Float[Array, "rows width"], index: Int[Array, "..."]) -> Float[Array, "... width"]:
    """Rows of a table, in float32. An index past its end gives NaN, where plain indexing gives the last row."""
    rows = compiler_sharded(
        functools.partial(jnp.take, axis=0, mode="fill"), jax.typeof(index).sharding.spec, table, index
    )
    return rows.astype(jnp.float32)
