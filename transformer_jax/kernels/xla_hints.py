"""Functions that change no value, but steer XLA to a faster program."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

Tree = TypeVar("Tree")


def computed_once(arrays: Tree) -> Tree:
    """The same arrays. XLA may otherwise compute them again for each of their readers."""
    return lax.optimization_barrier(arrays)


def with_own_gradient(x: Array) -> Array:
    """The same array, whose readers' gradients are summed before they join those of `x`'s other readers.

    The copy is free. With the sum regrouped, XLA can make the additions inside the matmuls.
    """
    return jnp.copy(x)


def kv_cache_dtype(compute_dtype: DTypeLike) -> DTypeLike:
    """The type to keep a KV cache in. On a CPU, older XLA would convert all of a narrower cache at every step."""
    converts = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2)
    return jnp.float32 if converts else compute_dtype
