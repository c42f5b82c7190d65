"""Dropout (section 5.4) from a counter hash.

Each row of a batch carries one 32-bit seed, and an element's fate is a hash of that seed and its own coordinates.
A mask is therefore the same on any mesh, with any accumulation and inside any kernel, and it is never stored.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, UInt32

Seeds = UInt32[Array, " batch"]

# Large odd numbers, so that neighbouring elements give the hash unrelated inputs.
ROW_STRIDE = 0x9E3779B1
COLUMN_STRIDE = 0x85EBCA77


def _mix(z: Array) -> Array:
    """An integer hash: two rounds of xorshift and multiply."""
    z = (z ^ (z >> 16)) * jnp.uint32(0x7FEB352D)
    return (z ^ (z >> 15)) * jnp.uint32(0x846CA68B)


def dropout_seeds(key: PRNGKeyArray, batch: int) -> Seeds:
    """One seed for each of `batch` rows, from a JAX random key: `[batch]` uint32."""
    return jax.random.bits(key, (batch,), jnp.uint32)


def fold(seeds: UInt32[Array, "..."], value: ArrayLike) -> UInt32[Array, "..."]:
    """Unrelated seeds for each `value`: a step, a layer, a site or a head."""
    z = _mix(_mix(seeds) + (jnp.asarray(value).astype(jnp.uint32) + 1) * jnp.uint32(ROW_STRIDE))
    return z ^ (z >> 16)


def fold_optional(seeds: Seeds | None, value: ArrayLike) -> Seeds | None:
    """`fold` for code where no seeds means no dropout."""
    return None if seeds is None else fold(seeds, value)


def skip_rows(seeds: UInt32[Array, "..."], rows: ArrayLike) -> UInt32[Array, "..."]:
    """The seeds under which row 0 gets the mask of row `rows`, for a shard that starts there."""
    return seeds + jnp.asarray(rows).astype(jnp.uint32) * jnp.uint32(ROW_STRIDE)


def kept(seed: Array, row: Array, column: Array, rate: float) -> Bool[Array, "..."]:
    """Whether the element at (row, column) survives. The three arrays broadcast; kernels call this too."""
    z = seed + row.astype(jnp.uint32) * jnp.uint32(ROW_STRIDE) + column.astype(jnp.uint32) * jnp.uint32(COLUMN_STRIDE)
    return _mix(z) >= jnp.uint32(int(rate * 2**32))


def dropout(
    x: Float[Array, "*batch rows columns"], seeds: UInt32[Array, " *batch"] | None, rate: float
) -> Float[Array, "*batch rows columns"]:
    """Zeroes a share `rate` of `x` and scales up the rest. Without seeds it returns `x`."""
    if seeds is None or not rate:
        return x
    rows, columns = x.shape[-2:]
    keep = kept(seeds[..., None, None], jnp.arange(rows)[:, None], jnp.arange(columns), rate)
    return jnp.where(keep, x.astype(jnp.float32) * (1 / (1 - rate)), 0).astype(x.dtype)
