"""The forward and backward kernels as one differentiable function that takes any shape."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.kernels.attention.gpu.backward import key_value_gradients, query_gradients
from transformer_jax.kernels.attention.gpu.forward import forward
from transformer_jax.kernels.attention.gpu.tiles import ALIGNMENT, SWIZZLE_WIDTH, TILE, Options, vary_like
from transformer_jax.kernels.attention.ranges import Ranges


def attend(q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array | None, options: Options) -> Array:
    if not q.size or not k.size:
        return jnp.zeros_like(q)
    if (scale := options.scoring.scale) <= 0:  # The kernels mask with -inf and take the maximum before they scale.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
        options = options._replace(scoring=options.scoring._replace(scale=scale))
    if min(q.shape[1], k.shape[1]) < options.variant.columns:  # A block may overhang an array, but not be larger.
        options = options._replace(variant=options.variant._replace(columns=TILE))
    inputs = _padded(q), _padded(k), _padded(v), ranges, seeds
    # Marked alike, an input that devices share gets the sum of their gradients.
    out = _attend(*vary_like(inputs, inputs), options)
    return out[:, : q.shape[1], :, : q.shape[3]]


def _padded(x: Array) -> Array:
    """Usually `x` itself: a tile may overhang the array, as the copy engine reads zeros there and writes nothing."""
    _, length, _, dim = x.shape
    positions, features = max(-length % ALIGNMENT, TILE - length), -dim % SWIZZLE_WIDTH
    return jnp.pad(x, ((0, 0), (0, positions), (0, 0), (0, features))) if positions or features else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array | None, options: Options) -> Array:
    return forward(q, k, v, ranges.keys, seeds, options)[0]


def _attend_and_save(
    q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array | None, options: Options
) -> tuple[Array, tuple]:
    out, log_total = forward(q, k, v, ranges.keys, seeds, options)
    return out, (q, k, v, ranges, seeds, out, log_total)


def _gradients(options: Options, saved: tuple, d_out: Array) -> tuple[Array, Array, Array, None, None]:
    q, k, v, ranges, seeds, out, log_total = saved
    dq, delta = query_gradients(q, k, v, out, d_out, log_total, ranges.keys, seeds, options)
    dk, dv = key_value_gradients(q, k, v, d_out, log_total, delta, ranges.queries, seeds, options)
    return dq, dk, dv, None, None


_attend.defvjp(_attend_and_save, _gradients)
