"""Attention with all its scores in one block: equation 1 of the paper, for short rows and for decoding."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from transformer_jax.kernels.attention.ranges import Span
from transformer_jax.kernels.dropout import dropout

LOWEST = float(jnp.finfo(jnp.float32).min)  # the maximum of no scores: finite, so that subtracting it gives no NaN


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    seen: Span | None,
    seeds: UInt32[Array, "batch heads"] | None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None = None,
) -> Float[Array, "batch queries heads value_dim"]:
    """softmax(q k^T * scale + bias) v, where `seen` holds the keys that each query sees."""
    # With the heads first, XLA's CPU back end multiplies without further copies.
    weights = softmax(masked(scores(q.swapaxes(1, 2), k.swapaxes(1, 2), scale, soft_cap), seen, mask, bias))
    return weighted_sum(dropout(weights, seeds, dropout_rate), v.swapaxes(1, 2)).astype(v.dtype).swapaxes(1, 2)


def scores(
    q: Float[Array, "batch heads queries dim"],
    k: Float[Array, "batch kv_heads keys dim"],
    scale: float,
    soft_cap: float | None,
) -> Float[Array, "batch heads queries keys"]:
    """q k^T * scale in float32, kept within plus and minus `soft_cap` if there is one."""
    result = dot_products((q.astype(jnp.float32) * scale).astype(q.dtype), k)
    return result if soft_cap is None else soft_cap * jnp.tanh(result / soft_cap)


def masked(
    scores: Float[Array, "batch heads queries keys"], seen: Span | None, mask: Array | None, bias: Array | None
) -> Float[Array, "batch heads queries keys"]:
    """scores + bias, and minus infinity where a key is hidden."""
    if bias is not None:
        scores += bias.astype(jnp.float32)
    if seen is not None:
        # Added rather than selected: XLA's CPU back end then fuses the product and the softmax into one pass.
        scores += jnp.where(seen.covers(jnp.arange(scores.shape[3])), 0, -jnp.inf).astype(jnp.float32)[:, None]
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


@jax.custom_jvp
def softmax(scores: Float[Array, "*rows keys"]) -> Float[Array, "*rows keys"]:
    """A softmax that gives zeros for a row that is all minus infinity."""
    weights = jnp.exp(scores - jnp.maximum(scores.max(-1, keepdims=True), LOWEST))
    return weights * reciprocal(weights.sum(-1, keepdims=True))


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, (change,) = softmax(*primals), tangents
    return weights, weights * (change - (weights * change).sum(-1, keepdims=True))


def reciprocal(total: Array) -> Array:
    """1 / a row's sum of exp(score - max). That sum is at least 1, or else 0 in a row whose weights are all 0."""
    return 1 / jnp.maximum(total, 1)


def dot_products(
    x: Float[Array, "batch heads queries dim"], k: Float[Array, "batch kv_heads keys dim"]
) -> Float[Array, "batch heads queries keys"]:
    """x k^T in float32."""
    result = float32_einsum("bnqd,bnkd->bnqk", grouped(x, k.shape[1]), k)
    return result.reshape(*x.shape[:3], -1)


def weighted_sum(
    weights: Float[Array, "batch heads queries keys"], v: Float[Array, "batch kv_heads keys dim"]
) -> Float[Array, "batch heads queries dim"]:
    """weights v in float32."""
    stacked = grouped(weights.astype(v.dtype), v.shape[1])
    return float32_einsum("bnqk,bnkd->bnqd", stacked, v).reshape(*weights.shape[:3], -1)


def float32_einsum(formula: str, *operands: Array) -> Array:
    """Of two `[batch, heads, rows, columns]` arrays."""
    if jax.default_backend() == "cpu" and operands[0].dtype == jnp.bfloat16:
        # XLA would first widen both sides, a whole cache included, if one comes from a transpose and not a reshape.
        operands = tuple(lax.optimization_barrier(x.reshape(*x.shape[:2], -1)).reshape(x.shape) for x in operands)
    return jnp.einsum(formula, *operands, preferred_element_type=jnp.float32)


def grouped(x: Float[Array, "batch heads queries n"], kv_heads: int) -> Float[Array, "batch kv_heads stacked n"]:
    """Stacks the queries of the heads that share their keys, so that keys need no copy."""
    return x.reshape(len(x), kv_heads, -1, x.shape[3])
