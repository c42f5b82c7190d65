"""Ways to tell attention where a token stands. The paper's positional encoding, of section 3.5, is

PE(pos, 2i) = sin(pos / 10000 ** (2i / width))
PE(pos, 2i + 1) = cos(pos / 10000 ** (2i / width))

T5's relative positions (Raffel et al., 2020) add a learned bias to the attention scores instead. Rotary positions are
in rotary.py.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int


def sinusoidal_positions(
    positions: Int[ArrayLike, "..."], width: int, base: float = 10_000.0
) -> Float[Array, "... width"]:
    """The paper's positional encoding, to add to embeddings: `[...]` -> `[..., width]`, float32."""
    turned = angles(positions, frequencies(width, base))
    interleaved = jnp.stack([jnp.sin(turned), jnp.cos(turned)], axis=-1).reshape(*turned.shape[:-1], -1)
    return interleaved[..., :width]


def frequencies(width: int, base: float) -> Float[np.ndarray, " half"]:
    """1 / base ** (2i / width), for each pair i of columns."""
    return base ** (-np.arange(0, width, 2) / width)


def angles(positions: Int[ArrayLike, "..."], frequencies: Float[np.ndarray, " half"]) -> Float[Array, "... half"]:
    """Each position times each frequency. A matmul would round to TF32 or bfloat16, and merge positions."""
    return jnp.asarray(positions, jnp.float32)[..., None] * frequencies.astype(np.float32)


def segment_positions(segment_ids: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's position within its own segment of a packed row, `[batch, length]`. Padding is at 0."""
    index = jnp.arange(segment_ids.shape[1])
    starts_segment = segment_ids != jnp.pad(segment_ids[:, :-1], ((0, 0), (1, 0)))
    segment_start = lax.cummax(jnp.where(starts_segment, index, 0), axis=1)
    return jnp.where(segment_ids == 0, 0, index - segment_start)


def relative_bias(
    table: Float[Array, "buckets heads"],
    query_positions: Int[Array, "#batch queries"],
    key_positions: Int[Array, "#batch keys"],
    max_distance: int,
    causal: bool,
) -> Float[Array, "batch heads queries keys"]:
    """T5's bias on the attention scores: the table's row for the bucket of each distance from a query to a key."""

    def by_index(table: Array, buckets: Array) -> Array:
        return jnp.moveaxis(table[buckets], -1, 1)

    @jax.checkpoint  # the one-hot array is cheaper to make again than to keep
    def by_matmul(table: Array, buckets: Array) -> Array:
        one_hot = jax.nn.one_hot(buckets, len(table), dtype=table.dtype, axis=1)
        return jnp.einsum("nh,bnqk->bhqk", table, one_hot, precision=lax.Precision.HIGHEST)

    offsets = key_positions[:, None, :] - query_positions[:, :, None]
    buckets = relative_buckets(offsets, len(table), max_distance, causal)
    # A TPU is slow to gather single elements, and slower to scatter their gradients.
    return lax.platform_dependent(table, buckets, tpu=by_matmul, default=by_index)


def relative_buckets(offsets: Int[Array, "..."], buckets: int, max_distance: int, causal: bool) -> Int[Array, "..."]:
    """T5's buckets for key position minus query position: one for each near distance, and logarithmic when far."""
    if causal:
        first_bucket = jnp.zeros_like(offsets)
        distance = jnp.maximum(-offsets, 0)
    else:  # half of the buckets are for the keys after the query
        buckets //= 2
        first_bucket = (offsets > 0) * buckets
        distance = jnp.abs(offsets)
    edges = _bucket_edges(buckets, max_distance)
    return first_bucket + jnp.searchsorted(edges, distance, side="right", method="compare_all")


def _bucket_edges(buckets: int, max_distance: int) -> Int[np.ndarray, " buckets-1"]:
    """The least distance in each bucket but the first. It is worked out on the host, so that no device moves one."""
    near = buckets // 2
    far_buckets = [
        near + int(math.log(distance / near) / math.log(max_distance / near) * (buckets - near) + 1e-9)
        for distance in range(near, max_distance + 1)
    ]
    return np.searchsorted([*range(near), *far_buckets], range(1, buckets))
