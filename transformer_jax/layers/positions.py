"""Ways to tell attention where a token stands."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int


def segment_positions(segment_ids: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's index within its segment. Padding is at 0."""
    index = jnp.arange(segment_ids.shape[1])
    starts = segment_ids != jnp.pad(segment_ids[:, :-1], ((0, 0), (1, 0)))
    return jnp.where(segment_ids == 0, 0, index - lax.cummax(jnp.where(starts, index, 0), axis=1))


def _angles(positions: Int[ArrayLike, "..."], width: int, base: float) -> Float[Array, "... half"]:
    # An elementwise float32 product: a matrix product would round to TF32 or bfloat16 and merge positions.
    frequencies = (base ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    return jnp.asarray(positions, jnp.float32)[..., None] * frequencies


def sinusoidal_positions(positions: Int[ArrayLike, "..."], width: int) -> Float[Array, "... width"]:
    """Section 3.5: sines on the even columns and cosines on the odd ones. `[...]` -> `[..., width]`, float32."""
    angles = _angles(positions, width, 10_000.0)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*angles.shape[:-1], -1)[..., :width]


class Rotation(NamedTuple):
    """Rotary positions (RoPE). Column i turns with column i + head_dim / 2."""

    cos: Float[Array, "batch length 1 half"]
    sin: Float[Array, "batch length 1 half"]

    @classmethod
    def at(cls, positions: Int[Array, "batch length"], head_dim: int, base: float) -> "Rotation":
        angles = _angles(positions, head_dim, base)[..., None, :]
        # XLA would otherwise compute these again for every head of every layer.
        return cls(*lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles))))

    def __call__(self, x: Float[Array, "batch length heads dim"]) -> Float[Array, "batch length heads dim"]:
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=-1).astype(x.dtype)


def relative_bias(
    table: Float[Array, "buckets heads"], offsets: Int[Array, "batch queries keys"], max_distance: int, causal: bool
) -> Float[Array, "batch heads queries keys"]:
    """T5's bias on the scores: the table's row for the bucket of each key position minus query position."""

    def by_index(table: Array, buckets: Array) -> Array:
        return jnp.moveaxis(table[buckets], -1, 1)

    @jax.checkpoint  # the one-hot array is cheaper to make again than to keep
    def by_product(table: Array, buckets: Array) -> Array:
        one_hot = jax.nn.one_hot(buckets, len(table), dtype=table.dtype, axis=1)
        return jnp.einsum("nh,bnqk->bhqk", table, one_hot, precision=lax.Precision.HIGHEST)

    buckets = relative_buckets(offsets, len(table), max_distance, causal)
    # A TPU is slow to gather single elements, and slower to scatter their gradients.
    return lax.platform_dependent(table, buckets, tpu=by_product, default=by_index)


def relative_buckets(offsets: Int[Array, "..."], buckets: int, max_distance: int, causal: bool) -> Int[Array, "..."]:
    """T5's buckets for key position minus query position: exact when near, logarithmic when far."""
    if causal:
        first, distance = jnp.zeros_like(offsets), jnp.maximum(-offsets, 0)
    else:
        buckets //= 2
        first, distance = (offsets > 0) * buckets, jnp.abs(offsets)
    exact = buckets // 2
    # Worked out on the host, so that no device's logarithm moves a bucket's edge.
    far = [
        exact + int(math.log(d / exact) / math.log(max_distance / exact) * (buckets - exact) + 1e-9)
        for d in range(exact, max_distance + 1)
    ]
    edges = np.searchsorted([*range(exact), *far], range(1, buckets))  # the least distance in each bucket but the first
    return first + jnp.searchsorted(edges, distance, side="right", method="compare_all")
