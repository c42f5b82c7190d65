"""The forward and backward kernels as one differentiable function that takes any shape."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.kernels.attention.gpu.backward import key_value_gradients, query_gradients
from transformer_jax.kernels.attention.gpu.forward import forward
from transformer_jax.kernels.attention.gpu.tiles import ALIGNMENT, SWIZZLE_FEATURES, TILE, Options, vary_like
from transformer_jax.kernels.attention.ranges import Ranges


def attend(q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array | None, options: Options) -> Array:
    """Pads the arrays and adjusts the options to what the kernels take, and runs them."""
    if not q.size or not k.size:
        return jnp.zeros_like(q)
    # The kernels mask with -inf and take the maximum before they scale, so they need a positive scale.
    scale = options.scoring.scale
    if scale < 0:
        q = -q
        scale = -scale
    elif scale == 0:
        q = q * 0
        scale = 1.0
    options = options._replace(scoring=options.scoring._replace(scale=scale))
    if min(q.shape[1], k.shape[1]) < options.variant.block:  # A block may overhang an array, but not be larger.
        options = options._replace(variant=options.variant._replace(block=TILE))
    inputs = _padded(q), _padded(k), _padded(v), ranges, seeds
    # Under `shard_map`, this gives an input that devices share the sum of their gradients.
    out = _attend(*vary_like(inputs, inputs), options)
    return out[:, : q.shape[1], :, : q.shape[3]]


def _padded(x: Array) -> Array:
    """`x` at a size that the copy engine takes. That is usually its own, as a tile may overhang the array."""
    _, length, _, dim = x.shape
    positions = max(-length % ALIGNMENT, TILE - length)
    features = -dim % SWIZZLE_FEATURES
    return jnp.pad(x, ((0, 0), (0, positions), (0, 0), (0, features))) if positions or features else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array | None, options: Options) -> Array:
    return forward(q, k, v, ranges.keys, seeds, options)[0]


def _attend_forward(
    q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array | None, options: Options
) -> tuple[Array, tuple]:
    out, logsumexp = forward(q, k, v, ranges.keys, seeds, options)
    return out, (q, k, v, ranges, seeds, out, logsumexp)


def _attend_backward(options: Options, residuals: tuple, d_out: Array) -> tuple[Array, Array, Array, None, None]:
    q, k, v, ranges, seeds, out, logsumexp = residuals
    dq, delta = query_gradients(q, k, v, out, d_out, logsumexp, ranges.keys, seeds, options)
    dk, dv = key_value_gradients(q, k, v, d_out, logsumexp, delta, ranges.queries, seeds, options)
    return dq, dk, dv, None, None


_attend.defvjp(_attend_forward, _attend_backward)
