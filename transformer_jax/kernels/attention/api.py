"""The public attention function: checks its arguments and hands them to an implementation."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer_jax.kernels.attention import xla
from transformer_jax.kernels.attention.ranges import Ranges, key_ranges
from transformer_jax.kernels.attention.xla import attention_weights as attention_weights
from transformer_jax.kernels.dropout import Seeds, fold


def dot_product_attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: Int[ArrayLike, "batch queries"] | None = None,
    kv_segment_ids: Int[ArrayLike, "batch keys"] | None = None,
    prefix_lengths: Int[ArrayLike, "..."] | None = None,
    ranges: Ranges | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_seeds: Seeds | None = None,
    implementation: str = "auto",
) -> Float[Array, "batch queries heads dim"]:
    """softmax(q k^T * scale + bias) v, over the keys that each query sees. A query that sees none gives zeros."""
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    if ranges is None:
        ranges = key_ranges(
            batch,
            queries,
            keys,
            causal=causal,
            window=window,
            segment_ids=segment_ids,
            kv_segment_ids=kv_segment_ids,
            prefix_lengths=prefix_lengths,
        )
    seeds = None if dropout_seeds is None or not dropout_rate else fold(dropout_seeds[:, None], jnp.arange(heads))
    scale = dim**-0.5 if scale is None else scale
    return xla.attend(q, k, v, ranges, seeds, scale=scale, dropout_rate=dropout_rate, mask=mask, bias=bias)
