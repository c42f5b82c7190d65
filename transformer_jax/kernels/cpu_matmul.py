"""A matmul in the form that XLA runs fastest on a CPU."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.parallel.sharding import mesh_of


def cpu_matmul(x: Float[Array, "... n"], matrix: Float[Array, "n m"], dtype: DTypeLike) -> Float[Array, "... m"]:
    """x @ matrix, with the result in `dtype`."""
    if mesh_of(x, matrix).size > 1:  # a mesh may split several of the leading axes, so they cannot be merged
        return _matmul(x, matrix, dtype)
    # With one axis of tokens, the matrix's gradient needs no transposed copy.
    tokens = lax.collapse(x, 0, -1)
    return _matmul(tokens, matrix, dtype).reshape(*x.shape[:-1], matrix.shape[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _matmul(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    # XLA's fast bfloat16 matmul is the one with a float32 result.
    return jnp.matmul(x, matrix, preferred_element_type=jnp.promote_types(dtype, jnp.float32)).astype(dtype)


@_matmul.defjvp
def _matmul_jvp(dtype: DTypeLike, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, matrix = primals
    d_x, d_matrix = tangents
    times = functools.partial(jnp.matmul, preferred_element_type=dtype)
    # XLA would otherwise fuse the gradient's elementwise work into a transpose that runs a scalar at a time.
    return _matmul(x, matrix, dtype), lax.optimization_barrier(times(d_x, matrix) + times(x, d_matrix))
