"""Checks of attention's arguments, so that a mistake is named instead of broadcast."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.kernels.attention.ranges import Ranges


def check_arrays(q: Array, k: Array, v: Array) -> None:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.ndim != 4 or 0 in x.shape:
            raise ValueError(f"{name} must be [batch, length, heads, head_dim] with no empty axis, not {x.shape}")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"{name} must be floating point, not {x.dtype}")
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"k and v must have the same batch, length and heads, not shapes {k.shape} and {v.shape}")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"q and k must have the same batch and head size, not shapes {q.shape} and {k.shape}")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"the {q.shape[2]} query heads must be a multiple of the {k.shape[2]} key and value heads")


def check_ranges(ranges: Ranges, q: Array, k: Array) -> None:
    if not isinstance(ranges, Ranges):
        raise ValueError(f"ranges must come from key_ranges, not be a {type(ranges).__name__}")
    made = (*ranges.keys.lo.shape, ranges.queries.lo.shape[-1])
    needed = (*q.shape[:2], k.shape[1])
    if made != needed:
        raise ValueError(f"ranges were made for (batch, queries, keys) = {made}, not {needed}")


def check_dropout(rate: float, seeds: Array | None, batch: int) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and under 1, not {rate}")
    if seeds is not None and (seeds.shape != (batch,) or seeds.dtype != jnp.uint32):
        raise ValueError(f"dropout_seeds must be {batch} uint32 values, one a row, not {seeds.dtype}{seeds.shape}")


def checked_soft_cap(cap: Any) -> float | None:
    if cap is not None and not (isinstance(cap, numbers.Real) and 0 < float(cap) < math.inf):
        raise ValueError(f"soft_cap must be a Python number above 0, or None for no cap, not {cap!r}")
    return None if cap is None else float(cap)


def checked_mask_and_bias(mask: Any, bias: Any, q: Array, k: Array) -> tuple[Array | None, Array | None]:
    """The mask and the bias with four axes each, once they are known to broadcast to [batch, heads, queries, keys]."""
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])

    def checked(name: str, x: Any, dtype_class: Any, advice: str) -> Array | None:
        if x is None:
            return None
        x = jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, dtype_class):
            raise ValueError(f"{name} must be {advice}, not {x.dtype}")
        shape = (1,) * (4 - x.ndim) + x.shape
        if x.ndim > 4 or any(size not in (1, full_size) for size, full_size in zip(shape, full, strict=True)):
            raise ValueError(f"{name} of shape {x.shape} does not broadcast to (batch, heads, queries, keys) = {full}")
        return x.reshape(shape)

    return (
        checked("mask", mask, jnp.bool_, "boolean, with True for visible (pass an additive mask as bias)"),
        checked("bias", bias, jnp.floating, "floating point (pass a boolean one as mask)"),
    )
