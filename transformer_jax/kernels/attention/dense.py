"""Scaled dot-product attention, equation 1 of the paper:

    Attention(Q, K, V) = softmax(Q K^T / sqrt(d_k)) V

`attend` computes it as written, with the whole matrix of scores in memory, which suits short rows and decoding.
Every other implementation in this package computes the same function without storing that matrix.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from transformer_jax.kernels.attention.ranges import Span
from transformer_jax.kernels.cpu_matmul import cpu_einsum
from transformer_jax.kernels.dropout import dropout

LOWEST = float(jnp.finfo(jnp.float32).min)  # the maximum of no scores: finite, so that subtracting it gives no NaN


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    visible_keys: Span | None,
    seeds: UInt32[Array, "batch heads"] | None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None = None,
) -> Float[Array, "batch queries heads value_dim"]:
    """Equation 1, over the keys that are visible to each query. In the paper, `scale` is 1 / sqrt(d_k)."""
    scores = scaled_scores(heads_first(q), heads_first(k), scale, soft_cap)  # Q K^T / sqrt(d_k)
    scores = masked(scores, visible_keys, mask, bias)  # section 3.2.3
    weights = softmax(scores)
    weights = dropout(weights, seeds, dropout_rate)
    out = weighted_sum(weights, heads_first(v))  # softmax(...) V
    return out.astype(v.dtype).swapaxes(1, 2)


def heads_first(x: Float[Array, "batch length heads dim"]) -> Float[Array, "batch heads length dim"]:
    """The layout in which XLA's CPU back end multiplies without further copies."""
    return x.swapaxes(1, 2)


def scaled_scores(
    q: Float[Array, "batch heads queries dim"],
    k: Float[Array, "batch kv_heads keys dim"],
    scale: float,
    soft_cap: float | None,
) -> Float[Array, "batch heads queries keys"]:
    """q k^T * scale in float32, kept within plus and minus `soft_cap` if there is one."""
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    return soft_capped(dot_products(q, k), soft_cap)


def soft_capped(scores: Float[Array, "..."], soft_cap: float | None) -> Float[Array, "..."]:
    return scores if soft_cap is None else soft_cap * jnp.tanh(scores / soft_cap)


def masked(
    scores: Float[Array, "batch heads queries keys"], visible_keys: Span | None, mask: Array | None, bias: Array | None
) -> Float[Array, "batch heads queries keys"]:
    """scores + bias, and minus infinity where a key is hidden."""
    if bias is not None:
        scores += bias.astype(jnp.float32)
    if visible_keys is not None:
        is_visible = visible_keys.covers(jnp.arange(scores.shape[3]))
        # Added rather than selected: XLA's CPU back end then fuses the matmul and the softmax into one pass.
        scores += jnp.where(is_visible, 0, -jnp.inf).astype(jnp.float32)[:, None]
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


@jax.custom_jvp
def softmax(scores: Float[Array, "*rows keys"]) -> Float[Array, "*rows keys"]:
    """A softmax that gives zeros for a row that is all minus infinity."""
    row_max = jnp.maximum(scores.max(-1, keepdims=True), LOWEST)
    exponentials = jnp.exp(scores - row_max)
    return exponentials * reciprocal(exponentials.sum(-1, keepdims=True))


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights = softmax(*primals)
    (d_scores,) = tangents
    return weights, weights * (d_scores - (weights * d_scores).sum(-1, keepdims=True))


def reciprocal(row_sum: Array) -> Array:
    """1 / a row's sum of exp(score - max). That sum is at least 1, or else 0 in a row whose weights are all 0."""
    return 1 / jnp.maximum(row_sum, 1)


def dot_products(
    x: Float[Array, "batch heads queries dim"], k: Float[Array, "batch kv_heads keys dim"]
) -> Float[Array, "batch heads queries keys"]:
    """x k^T in float32."""
    products = float32_einsum("bnqd,bnkd->bnqk", grouped(x, k.shape[1]), k)
    return products.reshape(*x.shape[:3], -1)


def weighted_sum(
    weights: Float[Array, "batch heads queries keys"], v: Float[Array, "batch kv_heads keys dim"]
) -> Float[Array, "batch heads queries dim"]:
    """weights v in float32."""
    stacked = grouped(weights.astype(v.dtype), v.shape[1])
    return float32_einsum("bnqk,bnkd->bnqd", stacked, v).reshape(*weights.shape[:3], -1)


def float32_einsum(formula: str, x: Array, y: Array) -> Array:
    """An einsum of two `[batch, heads, rows, columns]` arrays that accumulates in float32."""
    if jax.default_backend() == "cpu" and x.dtype == jnp.bfloat16:
        return cpu_einsum(formula, x, y)
    return jnp.einsum(formula, x, y, preferred_element_type=jnp.float32)


def grouped(x: Float[Array, "batch heads queries n"], kv_heads: int) -> Float[Array, "batch kv_heads stacked n"]:
    """Stacks the queries of the heads that share their keys (grouped-query attention), so that keys need no copy."""
    return x.reshape(len(x), kv_heads, -1, x.shape[3])
