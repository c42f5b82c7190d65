"""Compares the row kernels with their twins on this machine, at a model's own width and vocabulary."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from transformer_jax.kernels import rows, trial
from transformer_jax.kernels.loss import cross_entropy
from transformer_jax.kernels.norm import add_norm

TRIAL_TOKENS = 4, 256  # enough for programs to share a multiprocessor


def verified_row_kernels(
    *, dtype: DTypeLike, width: int, centred: bool, epsilon: float, dropout: float, vocab: int, smoothing: float
) -> tuple[bool, str]:
    """Whether to train with the row kernels, and a phrase for the log that says why. Call it outside `jit`."""
    if why := rows.obstacle(dtype):
        return False, why
    cases = {}
    if rows.takes_width(width):
        cases["norm"] = _norm_case(dtype, width, centred, epsilon, dropout)
    if rows.takes_vocabulary(vocab):
        cases["loss"] = _loss_case(dtype, vocab, smoothing)
    if not cases:
        return False, f"they take neither a width of {width} nor a vocabulary of {vocab:,}"
    for name, run in cases.items():
        if fault := trial.fault(f"the {name} kernel", functools.partial(run, True), functools.partial(run, False)):
            return False, fault
    return True, f"the {' and the '.join(cases)} matched the XLA path on a small case"


def _norm_case(dtype: DTypeLike, width: int, centred: bool, epsilon: float, rate: float) -> Callable[[bool], Any]:
    rng = np.random.default_rng(0)
    x, branch, *cotangents = rng.normal(0.5, 1, (4, *TRIAL_TOKENS, width)).astype(dtype)
    scale, bias = rng.normal(1, 0.5, (2, width)).astype(np.float32)
    seeds = rng.integers(2**32, size=len(x), dtype=np.uint32)

    @functools.partial(jax.jit, static_argnums=0)
    def run(row_kernels: bool, arrays: tuple, seeds: Array, cotangents: tuple) -> list[Array]:
        both = functools.partial(add_norm, seeds=seeds, epsilon=epsilon, rate=rate, row_kernels=row_kernels)
        # Pre-LN uses both results and Post-LN only the norm, and each has its own backward kernel.
        results, pre = jax.vjp(both, *arrays)
        _, post = jax.vjp(lambda *arrays: both(*arrays)[1], *arrays)
        # The first norm of a Pre-LN block has no branch.
        first_results, first = jax.vjp(both, arrays[0], None, *arrays[2:])
        return jax.tree.leaves((results, pre(cotangents), post(cotangents[1]), first_results, first(cotangents)))

    return lambda row_kernels: run(row_kernels, (x, branch, scale, bias if centred else None), seeds, (*cotangents,))


def _loss_case(dtype: DTypeLike, vocab: int, smoothing: float) -> Callable[[bool], Any]:
    rng, (batch, length), width = np.random.default_rng(0), TRIAL_TOKENS, 16
    # Whole numbers make the logits exact, so that where a compiler chooses to round them does not show.
    features = rng.standard_normal((batch, 1, length, width)).round().astype(dtype)
    table = rng.standard_normal((vocab, width), np.float32).round()
    labels, weights = rng.integers(vocab, size=TRIAL_TOKENS), rng.random(TRIAL_TOKENS, np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def run(row_kernels: bool, features: Array, table: Array, labels: Array, weights: Array) -> list[Array]:
        def loss(features: Array, table: Array) -> tuple[Array, Array]:
            return cross_entropy(features, table, None, labels, weights, smoothing, row_kernels=row_kernels)

        return jax.tree.leaves(jax.value_and_grad(loss, (0, 1), has_aux=True)(features, table))

    return lambda row_kernels: run(row_kernels, features, table, labels, weights)
