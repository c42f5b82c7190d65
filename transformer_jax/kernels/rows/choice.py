"""Asks the tuner whether a row kernel beats its plain twin. Without a tuner, the kernel is the best guess.

A problem takes the public function that holds both, which this module cannot import, and sets its `row_kernels`.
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
EXACT_COLUMNS = 16


def norm_is_faster(
    add_norm: Callable[..., Any], x: Array, branch: Array | None, bias: Array | None, epsilon: float, rate: float
) -> bool:
    shape = _shard_shape(*x.shape)
    return _wins(norm_problem(add_norm, shape, branch is not None, bias is not None, epsilon, rate))


def loss_is_faster(cross_entropy: Callable[..., Any], features: Array, vocab: int, smoothing: float) -> bool:
    batch, _, length, width = features.shape
    return _wins(loss_problem(cross_entropy, _shard_shape(batch, length, width), vocab, smoothing))


def norm_problem(
    add_norm: Callable[..., Any], shape: Shape, adds: bool, centred: bool, epsilon: float, rate: float
) -> Problem:
    """The norm of x, or if it `adds`, of x + dropout(branch)."""

    def inputs() -> tuple:
        rng = np.random.default_rng(0)
        x, branch, *cotangents = (normal(rng, shape, DTYPE, mean=0.5) for _ in range(4))
        scale, bias = rng.normal(1, 0.5, (2, shape[2])).astype(np.float32)
        seeds = rng.integers(2**32, size=shape[0], dtype=np.uint32)
        return (x, branch if adds else None, scale, bias if centred else None), seeds, tuple(cotangents)

    def run(row_kernels: bool, arrays: tuple, seeds: Array, cotangents: tuple) -> tuple:
        both = functools.partial(add_norm, seeds=seeds, epsilon=epsilon, rate=rate, row_kernels=row_kernels)
        # Pre-LN uses both results and Post-LN only the norm, and each has its own backward kernel.
        results, pre = jax.vjp(both, *arrays)
        _, post = jax.vjp(lambda *arrays: both(*arrays)[1], *arrays)
        return results, pre(cotangents), post(cotangents[1])

    parts = ["LayerNorm" if centred else "RMSNorm", *["residual"] * adds, *["dropout"] * (adds and rate > 0)]
    return _problem("norm", shape, ", ".join(parts), run, inputs)


def loss_problem(cross_entropy: Callable[..., Any], shape: Shape, vocab: int, smoothing: float) -> Problem:
    """The output projection and its cross-entropy."""

    def inputs() -> tuple:
        rng, (batch, length, width) = np.random.default_rng(0), shape
        # Small whole numbers make the logits exact, so that where a compiler chooses to round them does not show.
        features = normal(rng, (batch, 1, length, width), DTYPE)
        features[..., :EXACT_COLUMNS] = features[..., :EXACT_COLUMNS].astype(np.float32).round()
        features[..., EXACT_COLUMNS:] = 0
        table = normal(rng, (vocab, width), np.float32).round()
        return features, table, rng.integers(vocab, size=shape[:2], dtype=np.int32), rng.random(shape[:2], np.float32)

    def run(row_kernels: bool, features: Array, table: Array, labels: Array, weights: Array) -> tuple:
        def loss(features: Array, table: Array) -> tuple[Array, Array]:
            return cross_entropy(features, table, None, labels, weights, smoothing, row_kernels=row_kernels)[:2]

        return jax.value_and_grad(loss, (0, 1), has_aux=True)(features, table)

    return _problem("loss", shape, f"vocabulary {vocab}", run, inputs)


def _problem(
    operation: str, shape: Shape, details: str, run: Callable[..., Any], inputs: Callable[[], tuple]
) -> Problem:
    candidates = {"pallas": functools.partial(run, True), XLA: functools.partial(run, False)}
    return Problem(operation, "{}, {} rows of {}, width {}, {}".format(DTYPE, *shape, details), candidates, inputs)


def _wins(problem: Problem) -> bool:
    tuner = active_tuner()
    return tuner is None or (tuner.gradients and tuner.choose(problem) != XLA)


def _shard_shape(batch: int, length: int, width: int) -> Shape:
    down, across = sharding.token_shards(batch, length)
    return batch // down, length // across, width
