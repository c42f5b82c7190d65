"""x + dropout(branch) and its norm in one pass, and their gradients in another.

Arrays are one device's `[batch, length, width]`. `seeds` has one for each token, and is None without dropout.
Without a branch the sum is x, and is not written again.
"""

import functools
from typing import Any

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
    in_flight = _tokens_in_flight(len(scale))

    def add_norm_forward(program: Array, inputs: tuple[Ref, ...], outputs: tuple[Ref, ...]) -> None:
        x_ref, branch_ref, seeds_ref, scale_ref, bias_ref = inputs
        total_ref, normed_ref = outputs
        gamma = read(scale_ref)
        beta = None if bias is None else read(bias_ref)
        tokens = [program * in_flight + i for i in range(in_flight)]
        for token, (total, token_branch), seed in _load(tokens, [x_ref, branch_ref], seeds_ref):
            if token_branch is not None:
                total = (total + _dropout(token_branch, seed, rate)).astype(x.dtype)
                total_ref[token] = total
            x_hat, _ = _standardize(total.astype(jnp.float32), bias is not None, epsilon)
            normed = x_hat * gamma
            if beta is not None:
                normed += beta
            normed_ref[token] = normed.astype(x.dtype)

    flat_x, flat_branch, flat_seeds = _flatten_tokens(x, branch, seeds)
    inputs = flat_x, flat_branch, flat_seeds, scale, bias
    total, normed = launch(add_norm_forward, len(flat_x) // in_flight, inputs, outputs=(flat_branch, flat_x))
    total = x if total is None else total.reshape(x.shape)
    return total, normed.reshape(x.shape)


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
    width = len(scale)
    in_flight = _tokens_in_flight(width)

    def add_norm_backward(program: Array, inputs: tuple[Ref, ...], outputs: tuple[Ref, ...]) -> None:
        *vector_refs, seeds_ref, scale_ref = inputs
        d_x_ref, d_branch_ref, d_scale_ref, d_bias_ref = outputs
        gamma = read(scale_ref)

        def step(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            d_scale, d_bias = sums
            tokens = [program * TOKEN_MULTIPLE + index * in_flight + i for i in range(in_flight)]
            for token, (x, d_out, d_residual), seed in _load(tokens, vector_refs, seeds_ref):
                x_hat, inverse_std = _standardize(x, centred, epsilon)
                d_x_hat = d_out * gamma
                d_x = d_x_hat - x_hat * _mean(d_x_hat * x_hat)
                if centred:
                    d_x -= _mean(d_x_hat)
                d_x *= inverse_std
                if d_residual is not None:
                    d_x += d_residual
                d_x_ref[token] = d_x.astype(total.dtype)
                if seed is not None:
                    d_branch_ref[token] = _dropout(d_x, seed, rate).astype(total.dtype)
                d_scale += d_out * x_hat
                d_bias += d_out
            return d_scale, d_bias

        zeros = filled((width,), 0), filled((width,), 0)
        d_scale, d_bias = lax.fori_loop(0, TOKEN_MULTIPLE // in_flight, step, zeros)
        d_scale_ref[program] = d_scale
        if centred:
            d_bias_ref[program] = d_bias

    flat_total, *other_inputs = _flatten_tokens(total, d_normed, d_total, seeds)
    programs = len(flat_total) // TOKEN_MULTIPLE
    # Each program writes its own partial sums. With no atomic additions, results repeat exactly.
    partial_sums = jax.ShapeDtypeStruct((programs, width), jnp.float32)
    outputs = flat_total, None if seeds is None else flat_total, partial_sums, partial_sums if centred else None
    d_x, d_branch, d_scale, d_bias = launch(add_norm_backward, programs, (flat_total, *other_inputs, scale), outputs)
    d_x, d_branch = jax.tree.map(lambda d: d.reshape(total.shape), (d_x, d_branch))
    d_scale, d_bias = jax.tree.map(lambda d: d.sum(0)[None, None], (d_scale, d_bias))
    return d_x, d_branch, d_scale, d_bias


def _tokens_in_flight(width: int) -> int:
    """How many tokens are loaded before the first is used: as many as fit in registers, to hide the latency."""
    return 4 if width <= 1024 else 1


def _flatten_tokens(*arrays: Array | None) -> tuple[Array, ...]:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays)


def _load(tokens: list[Array], vector_refs: list[Ref], seeds_ref: Ref) -> list[tuple[Array, list[Any], Array | None]]:
    """Each token with its vectors and its seed. An absent array gives None."""
    loaded = []
    for token in tokens:
        vectors = [None if ref is None else read(ref.at[token]) for ref in vector_refs]
        seed = None if seeds_ref is None else seeds_ref[token]
        loaded.append((token, vectors, seed))
    return loaded


def _dropout(x: Array, seed: Array | None, rate: float) -> Array:
    if seed is None:
        return x
    keep = kept(seed, jnp.uint32(0), indices(x.shape, 0, jnp.uint32), rate)
    return jnp.where(keep, x * (1 / (1 - rate)), 0.0)


def _mean(x: Array) -> Array:
    return x.sum() / x.size


def _standardize(x: Array, centred: bool, epsilon: float) -> tuple[Array, Array]:
    """The norm of x before its scale and bias, and the factor that gave it unit variance."""
    x = x - _mean(x) if centred else x
    inverse_std = lax.rsqrt(_mean(jnp.square(x)) + epsilon)
    return x * inverse_std, inverse_std
