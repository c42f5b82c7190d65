"""Whether a module's cache can be trusted.

A part that a user put into our model may be wrong under the cache, as a convolution over tokens is. It would give
fluent but wrong text, so the cached path is first compared with the plain call: at every step of a short text, and at
the end of one as long as those to be decoded, where a buffer of a fixed size or a forgotten window shows.
"""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from transformer_jax.engine.runners import KVCacheRunner, PytreeCacheRunner, Runner, UncachedRunner
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.parallel import sharding
from transformer_jax.weights.padding import unpadded

log = logging.getLogger(__name__)

SHORT_LENGTH = 8  # tokens
# Differences between log-probabilities, as a share of their range, that rounding can explain.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
# Below this, a token is impossible. A module may ban one with a logit of -1e9, which must not count towards the range.
LOWEST_LOG_PROB = -80


class _Trial(NamedTuple):
    """The size of some random texts on which two runners are compared."""

    input_length: int
    steps: int
    compared_steps: int  # the last ones. Without a cache, each costs a call on the whole text.


class _UnusableCacheError(Exception):
    """Its message says why a module's cache cannot be used."""


def checked_runner(
    uncached: UncachedRunner, variables: PyTree, vocab_size: int, dtype: Any, length: int, expects_cache: bool = True
) -> Runner:
    """The fastest runner that gives the logits of the module's plain call with these weights, on the mesh in force.

    `dtype` is that of the module's matmuls. `length` is the most tokens that its decoder will hold. Unless it
    `expects_cache`, a cached path that cannot run is no mistake, and gets no warning.
    """
    module = uncached.module
    if not (hasattr(module, "start" if uncached.reads_source else "prefill") and hasattr(module, "step")):
        return uncached
    trials = _trials(uncached, length)
    # An error in the plain call is for the user to see.
    expected = {trial: _run(uncached, trial, variables, vocab_size) for trial in trials}
    level = logging.WARNING
    try:
        runner = _runner_for_cache(uncached, variables)
        for trial in trials:
            _compare(_run(runner, trial, variables, vocab_size), expected[trial], TOLERANCE[jnp.dtype(dtype).name])
    except _UnusableCacheError as error:
        reason = str(error)
    except Exception as error:  # a user's code may raise anything
        first_line = str(error).strip().partition("\n")[0]
        reason = f"its cached path raises {type(error).__name__}: {first_line}"
        if not expects_cache:
            level = logging.INFO
            reason = "its attention takes none. A subclass of MultiHeadAttention would"
    else:
        return runner
    _log_once(level, f"{type(module).__name__} decodes without a cache, which is slower: {reason}")
    return uncached


@functools.cache
def _log_once(level: int, message: str) -> None:
    """Training checks again at each validation, since the weights have changed."""
    log.log(level, message)


def _runner_for_cache(uncached: UncachedRunner, variables: PyTree) -> Runner:
    """The runner for the type of cache that the module returns."""
    module = uncached.module

    def make_cache(variables: PyTree, tokens: Array) -> PyTree:
        if uncached.reads_source:
            return module.apply(unpadded(variables), tokens, tokens, 1, 1, method="start")
        return module.apply(unpadded(variables), tokens, tokens[:, 0], 1, method="prefill")[1]

    rows = 3 * sharding.row_shards()
    cache = jax.eval_shape(make_cache, variables, jax.ShapeDtypeStruct((rows, 1), jnp.int32))
    if isinstance(cache, KVCache):
        return KVCacheRunner(module, uncached.max_length, uncached.start_token)
    for array in jax.tree.leaves(cache):
        if array.shape[:1] != (rows,):
            raise _UnusableCacheError(f"for {rows} rows, its cache has an array of the shape {array.shape}")
    return PytreeCacheRunner(module, uncached.max_length, uncached.start_token)


def _trials(runner: Runner, length: int) -> list[_Trial]:
    short = max(1, min(SHORT_LENGTH, runner.max_length // 2))
    trials = [_Trial(input_length=short, steps=short, compared_steps=short)]
    if runner.reads_source:
        trials.append(_Trial(input_length=length, steps=length, compared_steps=1))
    elif length > 2 * short:  # a prompt fills the cache much faster than steps do
        trials.append(_Trial(input_length=length - short, steps=short, compared_steps=1))
    return trials


def _compare(found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    possible = expected[expected > LOWEST_LOG_PROB]
    value_range = np.ptp(possible) if possible.size else 0
    rounding = tolerance * value_range + 1e-5
    found = np.maximum(found, LOWEST_LOG_PROB)
    expected = np.maximum(expected, LOWEST_LOG_PROB)
    if not np.allclose(found, expected, rtol=0, atol=rounding, equal_nan=True):
        raise _UnusableCacheError("its logits under the cache differ from those of its plain call")


def _run(runner: Runner, trial: _Trial, variables: PyTree, vocab_size: int) -> np.ndarray:
    """The log-probabilities along some random texts, which are the same for every runner."""
    rng = np.random.default_rng(0)
    rows = 2 * sharding.row_shards()
    beams = 2 if runner.reads_source else 1
    length = trial.input_length
    tokens = rng.integers(vocab_size, size=(rows, length), dtype=np.int32)
    lengths = np.resize(np.array([(length + 1) // 2, length], np.int32), rows)  # every other row has padding
    new_tokens = rng.integers(vocab_size, size=(trial.steps, rows, beams), dtype=np.int32)
    with jax.default_matmul_precision("highest"):
        return np.asarray(_log_probs(runner, trial, vocab_size, variables, tokens, lengths, new_tokens))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _log_probs(
    runner: Runner, trial: _Trial, vocab_size: int, variables: PyTree, tokens: Array, lengths: Array, new_tokens: Array
) -> Float[Array, "texts vocab"]:
    """Does to a cache what the engine does: beams change places, and a row starts afresh while the others go on."""
    steps, rows, beams = new_tokens.shape
    started = runner.start(unpadded(variables), tokens, lengths, beams, steps)
    last_row = jax.tree.map(lambda x: x[-1:] if x.ndim else x, started.cache)
    swapped = jnp.broadcast_to(jnp.arange(beams)[::-1], (rows, beams))

    def step(cache: PyTree, index: Array) -> tuple[PyTree, Array]:
        refilled = runner.replace_rows(cache, jnp.array([0]), last_row)
        cache = jax.tree.map(functools.partial(jnp.where, index == steps // 2), refilled, cache)
        logits, cache = runner.step(unpadded(variables), new_tokens[index], cache)
        return runner.follow(cache, swapped), logits[..., :vocab_size]

    cache = started.cache
    if skipped_steps := steps - trial.compared_steps:
        cache = lax.fori_loop(0, skipped_steps, lambda index, cache: step(cache, index)[0], cache)
    _, logits = lax.scan(step, cache, jnp.arange(skipped_steps, steps))
    logits = logits.reshape(-1, vocab_size)
    if started.logits is not None:
        logits = jnp.concatenate([started.logits[:, :vocab_size], logits])
    return sharding.replicate(jax.nn.log_softmax(logits.astype(jnp.float32)))
