"""Asks the autotuner whether a row kernel beats its plain JAX reference. Without a tuner, the kernel is used.

`add_norm` and `cross_entropy` each hold a kernel and its reference, and switch between them by `row_kernels`. They
import this module, so they are passed in as arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from transformer_jax.kernels.tuning import XLA, Problem, active_tuner
from transformer_jax.kernels.tuning.inputs import normal
from transformer_jax.parallel import sharding

Shape = tuple[int, int, int]  # one device's rows, their length and the model's width

DTYPE = "bfloat16"  # the only one that the kernels take
EXACT_COLUMNS = 16  # the features that are not zero in a trial of the loss


def norm_is_faster(
    add_norm: Callable[..., Any], x: Array, branch: Array | None, bias: Array | None, epsilon: float, rate: float
) -> bool:
    """Whether to use the norm kernel for these arguments."""
    shape = _shard_shape(*x.shape)
    return _kernel_wins(norm_problem(add_norm, shape, branch is not None, bias is not None, epsilon, rate))


def loss_is_faster(cross_entropy: Callable[..., Any], features: Array, vocab: int, smoothing: float) -> bool:
    """Whether to use the loss kernel for these arguments."""
    batch, _, length, width = features.shape
    return _kernel_wins(loss_problem(cross_entropy, _shard_shape(batch, length, width), vocab, smoothing))


def norm_problem(
    add_norm: Callable[..., Any], shape: Shape, adds: bool, centred: bool, epsilon: float, rate: float
) -> Problem:
    """The tuning problem for the norm of x or, if it `adds`, of x + dropout(branch)."""

    def inputs() -> tuple:
        rng = np.random.default_rng(0)
        x, branch, *cotangents = (normal(rng, shape, DTYPE, mean=0.5) for _ in range(4))
        scale, bias = rng.normal(1, 0.5, (2, shape[2])).astype(np.float32)
        seeds = rng.integers(2**32, size=shape[0], dtype=np.uint32)
        return (x, branch if adds else None, scale, bias if centred else None), seeds, tuple(cotangents)

    def run(row_kernels: bool, arrays: tuple, seeds: Array, cotangents: tuple) -> tuple:
        sum_and_norm = functools.partial(add_norm, seeds=seeds, epsilon=epsilon, rate=rate, row_kernels=row_kernels)
        # Pre-LN uses both results and Post-LN only the norm, and each has its own backward kernel.
        results, pre_ln_vjp = jax.vjp(sum_and_norm, *arrays)
        _, post_ln_vjp = jax.vjp(lambda *arrays: sum_and_norm(*arrays)[1], *arrays)
        return results, pre_ln_vjp(cotangents), post_ln_vjp(cotangents[1])

    parts = ["LayerNorm" if centred else "RMSNorm"]
    if adds:
        parts.append("residual")
    if adds and rate > 0:
        parts.append("dropout")
    return _problem("norm", shape, ", ".join(parts), run, inputs)


def loss_problem(cross_entropy: Callable[..., Any], shape: Shape, vocab: int, smoothing: float) -> Problem:
    """The tuning problem for the output projection and its cross-entropy."""

    def inputs() -> tuple:
        rng = np.random.default_rng(0)
        batch, length, width = shape
        # Small whole numbers make the logits exact, so that where a compiler chooses to round them does not show.
        features = normal(rng, (batch, 1, length, width), DTYPE)
        features[..., :EXACT_COLUMNS] = features[..., :EXACT_COLUMNS].astype(np.float32).round()
        features[..., EXACT_COLUMNS:] = 0
        table = normal(rng, (vocab, width), np.float32).round()
        labels = rng.integers(vocab, size=(batch, length), dtype=np.int32)
        weights = rng.random((batch, length), np.float32)
        return features, table, labels, weights

    def run(row_kernels: bool, features: Array, table: Array, labels: Array, weights: Array) -> tuple:
        def loss(features: Array, table: Array) -> tuple[Array, Array]:
            return cross_entropy(features, table, None, labels, weights, smoothing, row_kernels=row_kernels)[:2]

        return jax.value_and_grad(loss, (0, 1), has_aux=True)(features, table)

    return _problem("loss", shape, f"vocabulary {vocab}", run, inputs)


def _problem(
    operation: str, shape: Shape, details: str, run: Callable[..., Any], inputs: Callable[[], tuple]
) -> Problem:
    candidates = {"pallas": functools.partial(run, True), XLA: functools.partial(run, False)}
    batch, length, width = shape
    return Problem(operation, f"{DTYPE}, {batch} rows of {length}, width {width}, {details}", candidates, inputs)


def _kernel_wins(problem: Problem) -> bool:
    tuner = active_tuner()
    return tuner is None or (tuner.gradients and tuner.choose(problem) != XLA)


def _shard_shape(batch: int, length: int, width: int) -> Shape:
    batch_shards, length_shards = sharding.token_shards(batch, length)
    return batch // batch_shards, length // length_shards, width
