"""Whether a module's cache can be trusted.

A part that a user put into our model may be wrong under the cache, as a convolution over tokens is. It would give
fluent but wrong text, so the cached path is first compared with the plain call, on a few tokens.
"""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from transformer_jax.engine.runners import KVCacheRunner, PytreeCacheRunner, Runner, UncachedRunner
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.parallel import sharding

log = logging.getLogger(__name__)

INPUT_LENGTH = 8
STEPS = 8
# Differences between log-probabilities, as a share of their range, that rounding can explain.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}


class _UnusableCacheError(Exception):
    """Its message says why a module's cache cannot be used."""


def checked_runner(uncached: UncachedRunner, variables: PyTree, vocab_size: int, dtype: Any) -> Runner:
    """The fastest runner that gives the logits of the module's plain call with these weights, on the mesh in force.

    `dtype` is that of the module's matmuls.
    """
    module = uncached.module
    if not (hasattr(module, "start" if uncached.reads_source else "prefill") and hasattr(module, "step")):
        return uncached
    expected = _trial(uncached, variables, vocab_size)  # an error in the plain call is for the user to see
    try:
        runner = _runner_for_cache(uncached, variables)
        _compare(_trial(runner, variables, vocab_size), expected, TOLERANCE[jnp.dtype(dtype).name])
    except _UnusableCacheError as error:
        reason = str(error)
    except Exception as error:  # a user's code may raise anything
        first_line = str(error).strip().partition("\n")[0]
        reason = f"its cached path raises {type(error).__name__}: {first_line}"
    else:
        return runner
    _warn_once(f"{type(module).__name__} decodes without a cache, which is slower: {reason}")
    return uncached


@functools.cache
def _warn_once(message: str) -> None:
    """Training checks again at each validation, since the weights have changed."""
    log.warning(message)


def _runner_for_cache(uncached: UncachedRunner, variables: PyTree) -> Runner:
    """The runner for the type of cache that the module returns."""
    module = uncached.module

    def make_cache(variables: PyTree, tokens: Array) -> PyTree:
        if uncached.reads_source:
            return module.apply(variables, tokens, tokens, 1, 1, method="start")
        return module.apply(variables, tokens, tokens[:, 0], 1, method="prefill")[1]

    rows = 3 * sharding.row_shards()
    cache = jax.eval_shape(make_cache, variables, jax.ShapeDtypeStruct((rows, 1), jnp.int32))
    if isinstance(cache, KVCache):
        return KVCacheRunner(module, uncached.max_length, uncached.start_token)
    for array in jax.tree.leaves(cache):
        if array.shape[:1] != (rows,):
            raise _UnusableCacheError(f"for {rows} rows, its cache has an array of the shape {array.shape}")
    return PytreeCacheRunner(module, uncached.max_length, uncached.start_token)


def _compare(found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    value_range = np.ptp(expected[np.isfinite(expected)]) if np.isfinite(expected).any() else 0
    rounding = tolerance * value_range + 1e-5
    if not np.allclose(found, expected, rtol=0, atol=rounding, equal_nan=True):
        raise _UnusableCacheError("its logits under the cache differ from those of its plain call")


def _trial(runner: Runner, variables: PyTree, vocab_size: int) -> np.ndarray:
    """The log-probabilities along some random texts, which are the same for every runner."""
    rng = np.random.default_rng(0)
    rows = 2 * sharding.row_shards()
    beams = 2 if runner.reads_source else 1
    length = max(1, min(INPUT_LENGTH, runner.max_length // 2))
    steps = max(1, min(STEPS, runner.max_length // 2))
    tokens = rng.integers(vocab_size, size=(rows, length), dtype=np.int32)
    lengths = np.resize(np.array([length, (length + 1) // 2], np.int32), rows)
    new_tokens = rng.integers(vocab_size, size=(steps, rows, beams), dtype=np.int32)
    with jax.default_matmul_precision("highest"):
        return np.asarray(_log_probs(runner, vocab_size, variables, tokens, lengths, new_tokens))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_probs(
    runner: Runner, vocab_size: int, variables: PyTree, tokens: Array, lengths: Array, new_tokens: Array
) -> Float[Array, "texts vocab"]:
    """Does to a cache what the engine does: beams change places, and a row starts afresh while the others go on."""
    steps, rows, beams = new_tokens.shape
    started = runner.start(variables, tokens, lengths, beams, steps)
    last_row = jax.tree.map(lambda x: x[-1:] if x.ndim else x, started.cache)
    swapped = jnp.broadcast_to(jnp.arange(beams)[::-1], (rows, beams))

    def step(cache: PyTree, index: Array) -> tuple[PyTree, Array]:
        refilled = runner.replace_rows(cache, jnp.array([0]), last_row)
        cache = jax.tree.map(functools.partial(jnp.where, index == steps // 2), refilled, cache)
        logits, cache = runner.step(variables, new_tokens[index], cache)
        return runner.follow(cache, swapped), logits[..., :vocab_size]

    _, logits = lax.scan(step, started.cache, jnp.arange(steps))
    logits = logits.reshape(-1, vocab_size)
    if started.logits is not None:
        logits = jnp.concatenate([started.logits[:, :vocab_size], logits])
    return sharding.replicate(jax.nn.log_softmax(logits.astype(jnp.float32)))
