"""The arithmetic of Add & Norm, plain and through a fused GPU kernel. The formulas are in layers/add_and_norm.py."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from transformer_jax.kernels import rows
from transformer_jax.kernels.dropout import Seeds, dropout, skip_rows
from transformer_jax.kernels.rows import choice
from transformer_jax.parallel import sharding

Hidden = Float[Array, "batch length width"]
Vector = Float[Array, " width"]

TOKENS = sharding.layout("batch", "length")


def normalize(x: Float[Array, "... width"], scale: Vector, bias: Vector | None, epsilon: float) -> Array:
    """LayerNorm over the last axis, in float32. Without a bias it is RMSNorm, which leaves the mean in."""
    y = x.astype(jnp.float32)
    if bias is not None:
        y -= y.mean(-1, keepdims=True)
    y = y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon) * scale
    return (y if bias is None else y + bias).astype(x.dtype)


def add(x: Hidden, branch: Hidden, seeds: Seeds | None, rate: float) -> Hidden:
    """The residual connection: x + dropout(branch)."""
    return sharding.constrain(x + dropout(branch, seeds, rate), sharding.RESIDUAL)


def add_norm(
    x: Hidden,
    branch: Hidden | None,
    scale: Vector,
    bias: Vector | None,
    seeds: Seeds | None,
    *,
    epsilon: float,
    rate: float,
    row_kernels: bool,
) -> tuple[Hidden, Hidden]:
    """The results of `add`, and of `normalize` on that. With `row_kernels`, a kernel may do both under a gradient.

    Without a branch the sum is x itself. Use it in place of x, and the kernel adds up the gradients of both results.
    """
    placement = _kernel_placement(x, branch) if row_kernels else None
    rate_in_use = 0.0 if seeds is None else rate
    if placement is None or not choice.norm_is_faster(add_norm, x, branch, bias, epsilon, rate_in_use):
        return _plain(x, branch, scale, bias, seeds, epsilon, rate)
    scale, bias = jax.tree.map(lambda p: jnp.asarray(p, jnp.float32), (scale, bias))
    options = _Options(placement, epsilon, rate, adds=branch is not None)
    return _fused(options, x, branch, scale, bias, seeds if rate and options.adds else None)


def _kernel_placement(x: Hidden, branch: Hidden | None) -> rows.Placement | None:
    """Where the fused kernel would run, or None if it cannot take these arrays."""
    batch, length, width = x.shape
    tokens_per_device = batch * length // math.prod(sharding.token_shards(batch, length))
    if not rows.takes_width(width) or tokens_per_device % rows.TOKEN_MULTIPLE:
        return None
    if branch is not None and branch.dtype != x.dtype:
        return None
    return rows.place(x, batch, length)


def _plain(
    x: Array, branch: Array | None, scale: Array, bias: Array | None, seeds: Seeds | None, epsilon: float, rate: float
) -> tuple[Array, Array]:
    total = x if branch is None else add(x, branch, seeds, rate)
    return total, normalize(total, scale, bias, epsilon)


class _Options(NamedTuple):
    placement: rows.Placement
    epsilon: float
    rate: float
    adds: bool  # whether there is a branch


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(
    options: _Options, x: Array, branch: Array | None, scale: Array, bias: Array | None, seeds: Seeds | None
) -> tuple[Array, Array]:
    """Without a gradient, XLA fuses this well enough. Under one, `_forward` and `_backward` run the kernels."""
    return _plain(x, branch, scale, bias, seeds, options.epsilon, options.rate)


def _forward(options: _Options, *primals: Any) -> tuple[tuple[Array, Array], tuple]:
    from transformer_jax.kernels.rows.add_norm import forward

    x, branch, scale, bias, seeds = custom_vjp_primal_tree_values(primals)
    # With a seed for each token, a device need not know where its tokens lie in the batch.
    seeds = None if seeds is None else skip_rows(seeds[:, None], jnp.arange(x.shape[1]))
    kernel = functools.partial(forward, epsilon=options.epsilon, rate=options.rate)
    total, normed = options.placement.run(kernel, TOKENS, (x, branch, seeds), (scale, bias))
    return (total, normed), (total, scale, bias, seeds)


def _backward(options: _Options, saved: tuple, cotangents: tuple[Any, Any]) -> tuple:
    from transformer_jax.kernels.rows.add_norm import backward

    total, scale, bias, seeds = saved
    # Post-LN uses only the norm, which spares the kernel an array of zeros.
    d_total, d_normed = (None if isinstance(d, SymbolicZero) else d for d in cotangents)
    if d_normed is None:
        d_normed = jnp.zeros_like(total)
    by_token = (total, d_normed, d_total, seeds)
    kernel = functools.partial(backward, centred=bias is not None, epsilon=options.epsilon, rate=options.rate)
    d_x, d_branch, *by_device = options.placement.run(kernel, TOKENS, by_token, (scale,))
    if options.adds and d_branch is None:  # without dropout, both terms of the sum have the same gradient
        d_branch = d_x
    d_scale, d_bias = jax.tree.map(lambda d: d.sum((0, 1)), by_device)
    return d_x, d_branch, d_scale, d_bias, None


_fused.defvjp(_forward, _backward, symbolic_zeros=True)
