"""Attention to keys and values that are kept in 8-bit integers, each vector with a scale of its own.

A CPU's decoding step waits for the KV cache to arrive from memory, and int8 is a quarter of float32.
The scales stay outside both matmuls: a key's multiplies its scores, and a value's its weights.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.kernels.attention import dense
from transformer_jax.kernels.int8 import rounded

# Rounding to one byte drops each weight below 1 / 254 of the largest. Among this many keys, those can add up to much.
MANY_KEYS = 512

Integers = Int[Array, "batch kv_heads keys dim"]
Scales = Float[Array, "batch kv_heads keys 1"]


def attend_to_int8(
    q: Float[Array, "batch queries heads dim"],
    keys: Integers,
    values: Integers,
    key_scales: Scales,
    value_scales: Scales,
    *,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None,
    scale: float | None,
    soft_cap: float | None,
) -> Float[Array, "batch queries heads dim"]:
    """`dense.attend` for a decoding step. The queries and the weights are rounded to integers too."""
    batch, queries, heads, dim = q.shape
    kv_heads = keys.shape[1]
    scale = dim**-0.5 if scale is None else scale

    products = _integer_einsum("bnqd,bnkd->bnqk", dense.grouped(dense.heads_first(q), kv_heads), keys)
    scores = (products * key_scales.mT * scale).reshape(batch, heads, queries, -1)
    weights = dense.softmax(dense.masked(dense.soft_capped(scores, soft_cap), None, mask, bias))
    out = _weighted_sum(dense.grouped(weights, kv_heads) * value_scales.mT, values)
    return out.reshape(batch, heads, queries, dim).astype(q.dtype).swapaxes(1, 2)


def _weighted_sum(
    weights: Float[Array, "batch kv_heads queries keys"], values: Integers
) -> Float[Array, "batch kv_heads queries dim"]:
    """weights values in float32. With many keys, what rounding takes from the weights gets a second byte."""
    if values.shape[2] < MANY_KEYS:
        return _integer_einsum("bnqk,bnkd->bnqd", weights, values)
    integers, scales = rounded(weights)
    coarse = integers * scales
    both = jnp.concatenate([coarse, weights - coarse], axis=2)  # as more queries, so that the values are read once
    of_coarse, of_rest = jnp.split(_integer_einsum("bnqk,bnkd->bnqd", both, values), 2, axis=2)
    return of_coarse + of_rest


def _integer_einsum(formula: str, x: Array, integers: Array) -> Array:
    """An einsum over x's last axis, in float32."""
    x_integers, x_scales = rounded(x)
    return jnp.einsum(formula, x_integers, integers, preferred_element_type=jnp.int32) * x_scales
