"""Attention in plain JAX: equation 1 of the paper, and the reference for the kernels."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from transformer_jax.kernels.attention.ranges import Ranges
from transformer_jax.kernels.dropout import dropout


def attention_weights(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges | None,
    *,
    scale: float,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
) -> Float[Array, "batch heads queries keys"]:
    """softmax(q k^T * scale + bias) over the visible keys, in float32. A query that sees none gets zeros."""
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    grouped = q.reshape(batch, queries, kv_heads, heads // kv_heads, dim)
    scores = jnp.einsum("bqngd,bknd->bngqk", grouped, k, preferred_element_type=jnp.float32)
    scores = scores.reshape(batch, heads, queries, keys) * scale
    if bias is not None:
        scores += bias
    if ranges is not None:
        scores = jnp.where(ranges.keys.covers(jnp.arange(keys))[:, None], scores, -jnp.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1)


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges | None,
    seeds: UInt32[Array, "batch heads"] | None,
    *,
    scale: float,
    dropout_rate: float,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
) -> Float[Array, "batch queries heads dim"]:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    weights = dropout(attention_weights(q, k, ranges, scale=scale, mask=mask, bias=bias), seeds, dropout_rate)
    weights = weights.astype(v.dtype).reshape(batch, kv_heads, heads // kv_heads, queries, keys)
    return jnp.einsum("bngqk,bknd->bqngd", weights, v).reshape(batch, queries, heads, -1)
