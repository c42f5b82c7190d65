"""Matmuls in the forms that XLA runs fastest on a CPU."""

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


def cpu_einsum(formula: str, x: Float[Array, "batch heads _ _"], y: Float[Array, "batch heads _ _"]) -> Array:
    """An einsum of a bfloat16 matrix by another for each head, with the result in float32."""
    return _einsum(formula, _stored(x), _stored(y))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _einsum(formula: str, x: Array, y: Array) -> Array:
    return jnp.einsum(formula, x, y, preferred_element_type=jnp.float32)


@_einsum.defjvp
def _einsum_jvp(formula: str, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, y = primals
    d_x, d_y = tangents
    # The result's gradient is rounded to bfloat16, as in the fused kernels. In float32 it would widen x and y too.
    d_result = _stored(jnp.einsum(formula, d_x, y) + jnp.einsum(formula, x, d_y))
    return _einsum(formula, x, y), d_result.astype(jnp.float32)


def _stored(x: Array) -> Array:
    """The same array, from a reshape. If it came from a transpose, XLA would widen both sides of its matmul."""
    return lax.optimization_barrier(x.reshape(*x.shape[:2], -1)).reshape(x.shape)
