"""Fused attention for Hopper GPUs, in Pallas's Mosaic GPU dialect.

`tiles` holds what the kernels share, `forward` and `backward` the kernels, and `fused` joins them into one
differentiable function. They load on first use, as Mosaic GPU is slow to import and differs in older JAX.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.ranges import Ranges
from transformer_jax.kernels.mosaic import interpreted, unbuildable, uninterpretable

__all__ = ["attend", "interpreted", "uninterpretable", "unsupported"]

MAX_HEAD_DIM = 128


def variants(call: "Call") -> list[None]:
    """The settings worth timing, with the best guess first."""
    return [None]


def unsupported(call: "Call") -> str | None:
    """Why the kernel cannot take such inputs, or None if it can."""
    dtype, head_dim = call.dtype, call.head_dim
    if call.soft_cap:
        return "the kernel has no soft cap"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the GPU kernel takes bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if head_dim > MAX_HEAD_DIM:
        return f"the GPU kernel takes head sizes up to {MAX_HEAD_DIM}, not {head_dim}"
    return unbuildable()


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges,
    seeds: UInt32[Array, "batch heads"] | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None = None,
    variant: None = None,
) -> Float[Array, "batch queries heads dim"]:
    """Differentiable attention over one device's arrays. A query that sees no key gives zeros."""
    if reason := unsupported(Call(q.dtype.name, *q.shape[:2], k.shape[1], q.shape[2], *k.shape[2:], v.shape[3])):
        raise ValueError(reason)
    from transformer_jax.kernels.attention.gpu import fused

    if seeds is None or not dropout_rate:
        seeds, dropout_rate = None, 0.0
    return fused.attend(q, k, v, ranges, seeds, float(scale), float(dropout_rate))
