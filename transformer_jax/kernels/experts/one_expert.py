"""Multiplying by one expert's matrix, of a stack of them, where the expert is known only on the device."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from transformer_jax.kernels.devices import target
from transformer_jax.kernels.int8 import Int8, int8_matmul

FEW_ROWS = 4
FEW_INT8_ROWS = 32
CACHED_ELEMENTS = 2**16  # a strip of a matrix of about this size stays in a core's cache
FEWEST_STRIP_ROWS = 16


def matmul(a: Array, b: Array) -> Array:
    """a @ b, in float32."""
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def multiplier(
    kernels: Float[Array, "experts n m"] | Int8, expert: Int[Array, ""], rows: int
) -> Callable[[Array], Array]:
    """The function `x @ kernels[expert]`, in float32, for an `x` of that many rows.

    XLA copies the matrix out of the stack. In decoding on a CPU, that would take longer than the matmul, so there it is
    copied a strip at a time, which never leaves the cache.
    """
    if isinstance(kernels, Int8):
        return _int8_multiplier(kernels, expert, rows)
    _, n, m = kernels.shape
    strip = math.gcd(n, max(FEWEST_STRIP_ROWS, CACHED_ELEMENTS >> (m - 1).bit_length()))
    if rows > FEW_ROWS or target().device_kind != "cpu" or not FEWEST_STRIP_ROWS <= strip < n:
        kernel = lax.dynamic_index_in_dim(kernels, expert, keepdims=False)
        return lambda x: matmul(x, kernel)

    def by_strips(x: Array) -> Array:
        def add_strip(index: Array, y: Array) -> Array:
            kernel = lax.dynamic_slice(kernels, (expert, index * strip, 0), (1, strip, m))[0]
            return y + matmul(lax.dynamic_slice_in_dim(x, index * strip, strip, axis=1), kernel)

        return lax.fori_loop(0, n // strip, add_strip, jnp.zeros_like(x, jnp.float32, shape=(rows, m)))

    return by_strips


def _int8_multiplier(kernels: Int8, expert: Int[Array, ""], rows: int) -> Callable[[Array], Array]:
    """`multiplier` for integers, whose strips are of outputs. Four of them take the room of one float."""
    _, n, m = kernels.shape
    strip = math.gcd(m, max(FEWEST_STRIP_ROWS, 4 * CACHED_ELEMENTS >> (n - 1).bit_length()))
    if rows > FEW_INT8_ROWS or target().device_kind != "cpu" or not FEWEST_STRIP_ROWS <= strip < m:
        kernel = kernels.part((expert,))
        return lambda x: int8_matmul(x, kernel, jnp.float32)

    def by_strips(x: Array) -> Array:
        def multiply_strip(first_output: Array) -> Array:
            return int8_matmul(x, kernels.part((expert,), first_output, strip), jnp.float32)

        return lax.map(multiply_strip, jnp.arange(0, m, strip)).swapaxes(0, 1).reshape(rows, m)

    return by_strips
