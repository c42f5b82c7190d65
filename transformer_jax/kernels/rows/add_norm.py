"""x + dropout(branch) and its norm in one pass, and their gradients in another.

Arrays are one device's `[batch, length, width]`. `seeds` has one for each token, and is None without dropout.
Without a branch the sum is x, and is not written again.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from transformer_jax.kernels.dropout import kept
from transformer_jax.kernels.rows import TOKEN_MULTIPLE
from transformer_jax.kernels.rows.vectors import Ref, filled, indices, launch, read


@functools.partial(jax.jit, static_argnames=("epsilon", "rate"))
def forward(
    x: Array,
    branch: Array | None,
    seeds: Array | None,
    scale: Array,
    bias: Array | None,
    *,
    epsilon: float,
    rate: float,
) -> tuple[Array, Array]:
    """The sum and its norm: LayerNorm, or without a bias RMSNorm."""
    together = _tokens_in_flight(len(scale))

    def add_norm_forward(program: Array, inputs: tuple[Ref, ...], outputs: tuple[Ref, ...]) -> None:
        (*vector_refs, seeds_ref, scale_ref, bias_ref), (total_ref, normed_ref) = inputs, outputs
        gain, shift = read(scale_ref), None if bias is None else read(bias_ref)
        tokens = [program * together + i for i in range(together)]
        for token, (total, *update), seed in _load(tokens, vector_refs, seeds_ref):
            if update:
                total = (total + _dropout(update[0], seed, rate)).astype(x.dtype)
                total_ref[token] = total
            normed = _standardize(total.astype(jnp.float32), bias is not None, epsilon)[0] * gain
            normed_ref[token] = (normed if shift is None else normed + shift).astype(x.dtype)

    flat = _by_token(x, branch, seeds)
    total, normed = launch(add_norm_forward, len(flat[0]) // together, (*flat, scale, bias), (flat[1], flat[0]))
    return x if total is None else total.reshape(x.shape), normed.reshape(x.shape)


@functools.partial(jax.jit, static_argnames=("centred", "epsilon", "rate"))
def backward(
    total: Array,
    d_normed: Array,
    d_total: Array | None,
    seeds: Array | None,
    scale: Array,
    *,
    centred: bool,
    epsilon: float,
    rate: float,
) -> tuple[Array, Array | None, Array, Array | None]:
    """The gradients of x, the branch (None if it is that of x), the scale and the bias (both `[1, 1, width]`)."""
    width, together = len(scale), _tokens_in_flight(len(scale))

    def add_norm_backward(program: Array, inputs: tuple[Ref, ...], outputs: tuple[Ref, ...]) -> None:
        *vector_refs, seeds_ref, scale_ref = inputs
        d_x_ref, d_branch_ref, d_scale_ref, d_bias_ref = outputs
        gain = read(scale_ref)

        def step(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            d_scale, d_bias = sums
            tokens = [program * TOKEN_MULTIPLE + index * together + i for i in range(together)]
            for token, (x, d_out, *d_stream), seed in _load(tokens, vector_refs, seeds_ref):
                unit, inverse_deviation = _standardize(x, centred, epsilon)
                d_unit = d_out * gain
                d_x = d_unit - unit * _mean(d_unit * unit)
                d_x = sum(d_stream, (d_x - _mean(d_unit) if centred else d_x) * inverse_deviation)
                d_x_ref[token] = d_x.astype(total.dtype)
                if seed is not None:
                    d_branch_ref[token] = _dropout(d_x, seed, rate).astype(total.dtype)
                d_scale, d_bias = d_scale + d_out * unit, d_bias + d_out
            return d_scale, d_bias

        zeros = filled((width,), 0), filled((width,), 0)
        d_scale, d_bias = lax.fori_loop(0, TOKEN_MULTIPLE // together, step, zeros)
        d_scale_ref[program] = d_scale
        if centred:
            d_bias_ref[program] = d_bias

    flat = _by_token(total, d_normed, d_total, seeds)
    programs = len(flat[0]) // TOKEN_MULTIPLE
    partial = jax.ShapeDtypeStruct((programs, width), jnp.float32)  # no atomic additions, so results repeat exactly
    outputs = flat[0], None if seeds is None else flat[0], partial, partial if centred else None
    results = launch(add_norm_backward, programs, (*flat, scale), outputs)
    by_token = jax.tree.map(lambda d: d.reshape(total.shape), results[:2])
    return by_token + jax.tree.map(lambda d: d.sum(0)[None, None], results[2:])


def _tokens_in_flight(width: int) -> int:
    """How many tokens are loaded before the first is used: as many as fit in registers, to hide the latency."""
    return 4 if width <= 1024 else 1


def _by_token(*arrays: Array | None) -> tuple[Array, ...]:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays)


def _load(tokens: list[Array], vector_refs: list[Ref], seeds_ref: Ref) -> list[tuple[Array, list[Array], Array | None]]:
    """Each token with its vectors, of the arrays that are there, and its seed."""
    present = [ref for ref in vector_refs if ref is not None]
    return [(t, [read(ref.at[t]) for ref in present], None if seeds_ref is None else seeds_ref[t]) for t in tokens]


def _dropout(x: Array, seed: Array | None, rate: float) -> Array:
    if seed is None:
        return x
    return jnp.where(kept(seed, jnp.uint32(0), indices(x.shape, 0, jnp.uint32), rate), x * (1 / (1 - rate)), 0.0)


def _mean(x: Array) -> Array:
    return x.sum() / x.size


def _standardize(x: Array, centred: bool, epsilon: float) -> tuple[Array, Array]:
    x = x - _mean(x) if centred else x
    inverse_deviation = lax.rsqrt(_mean(jnp.square(x)) + epsilon)
    return x * inverse_deviation, inverse_deviation
