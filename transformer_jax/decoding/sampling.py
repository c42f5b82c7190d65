"""Greedy and random decoding over any model. Settings are arrays, so changing one compiles nothing."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from transformer_jax.decoding.beam import Step
from transformer_jax.errors import InputError


class Sampling(NamedTuple):
    temperature: ArrayLike = 1.0  # 0 is greedy
    top_k: ArrayLike = 0  # 0 keeps all
    top_p: ArrayLike = 1.0

    def checked(self) -> "Sampling":
        limits = {"temperature": "from 0", "top_k": "from 0", "top_p": "above 0, up to 1"}
        for (name, allowed), value in zip(limits.items(), self, strict=True):
            if isinstance(value, int | float) and not (0 < value <= 1 if name == "top_p" else 0 <= value < math.inf):
                raise InputError(f"{name} must be a number {allowed}, not {value}")
        top_k = min(self.top_k, 2**30) if isinstance(self.top_k, int) else self.top_k
        return Sampling(jnp.float32(self.temperature), jnp.int32(top_k), jnp.float32(self.top_p))


class State(NamedTuple):
    """Rows are independent and each has its own clock, so a finished one can be replaced."""

    logits: Float[Array, "batch vocab"]  # for the next token
    tokens: Int[Array, "batch steps"]
    lengths: Int[Array, " batch"]  # without the end token
    limits: Int[Array, " batch"]
    done: Bool[Array, " batch"]
    cache: PyTree


def _largest(p: Array, weights: Array, needed: ArrayLike) -> Array:
    """Keeps the largest of `p` whose weights reach `needed`. Bisects the bits of a threshold, which beats sorting."""
    bits = lax.bitcast_convert_type(p, jnp.int32)

    def raise_threshold(i: Array, threshold: Array) -> Array:
        trial = threshold | (1 << (29 - i))  # 1.0 is below 2 ** 30
        return jnp.where(jnp.where(bits >= trial, weights, 0).sum(-1, keepdims=True) >= needed, trial, threshold)

    p = jnp.where(bits >= lax.fori_loop(0, 30, raise_threshold, jnp.zeros_like(bits[..., :1])), p, 0)
    return p / p.sum(-1, keepdims=True)


def probabilities(logits: Float[Array, "batch vocab"], sampling: Sampling) -> Float[Array, "batch vocab"]:
    """Temperature, then top-k, then top-p: the fewest tokens whose probabilities reach it."""
    temperature, top_k, top_p = map(jnp.asarray, sampling)
    p = jax.nn.softmax((logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-30))
    p = lax.cond(top_k > 0, lambda p: _largest(p, jnp.ones_like(p), top_k), lambda p: p, p)
    return lax.cond(top_p < 1, lambda p: _largest(p, p, top_p * (1 - 1e-6)), lambda p: p, p)


def start(logits: Float[Array, "batch vocab"], cache: PyTree, steps: int, end_id: int, limits: ArrayLike) -> State:
    limits = jnp.broadcast_to(limits, len(logits)).astype(jnp.int32)
    tokens = jnp.full((len(logits), steps), end_id, jnp.int32)
    return State(logits.astype(jnp.float32), tokens, jnp.zeros_like(limits), limits, limits < 1, cache)


def advance(
    step: Step,
    state: State,
    keys: PRNGKeyArray,
    sampling: Sampling,
    end_id: int,
    until_done: ArrayLike,
    draws: ArrayLike,
) -> State:
    """Draws at most `draws` tokens, until that many rows are done. Each row has its own key."""

    def draw(state: State) -> Array:
        uniform = jax.vmap(lambda key, n: jax.random.uniform(jax.random.fold_in(key, n)))(keys, state.lengths)
        p = probabilities(state.logits, sampling)
        cumulative = p.cumsum(-1)
        return jnp.argmax((cumulative >= uniform[:, None] * cumulative[:, -1:]) & (p > 0), axis=-1)

    def extend(carry: tuple[Array, State]) -> tuple[Array, State]:
        drawn, state = carry
        greedy = jnp.equal(sampling.temperature, 0) | jnp.equal(sampling.top_k, 1)
        token = jnp.where(state.done, end_id, lax.cond(greedy, lambda: state.logits.argmax(-1), lambda: draw(state)))
        tokens = jnp.where(jnp.arange(state.tokens.shape[1]) == state.lengths[:, None], token[:, None], state.tokens)
        lengths = state.lengths + (token != end_id)
        logits, cache = step(token[:, None], state.cache)
        done = (token == end_id) | (lengths >= state.limits) | jnp.isnan(logits[:, 0, 0])
        return drawn + 1, State(logits[:, 0].astype(jnp.float32), tokens, lengths, state.limits, done, cache)

    def goes_on(carry: tuple[Array, State]) -> Array:
        return (carry[0] < draws) & (carry[1].done.sum() < until_done)

    return lax.while_loop(goes_on, extend, (jnp.int32(0), state))[1]


def sample(
    step: Step,
    cache: PyTree,
    logits: Float[Array, "batch vocab"],
    key: PRNGKeyArray,
    *,
    end_id: int,
    max_length: int,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
) -> tuple[Int[Array, "batch max_length"], Int[Array, " batch"]]:
    """Continues from the next-token `logits [batch, vocab]`. Temperature 0 is greedy, and `top_k=0` keeps all.

    `step(tokens [batch, 1], cache)` returns logits `[batch, 1, vocab]` and the next cache. Returns the tokens
    `[batch, max_length]`, filled up with `end_id`, and how many come before it, `[batch]`. A row stops early if
    its logits are NaN, which is how our models report a full cache.
    """
    sampling, keys = Sampling(temperature, top_k, top_p).checked(), jax.random.split(key, len(logits))
    state = start(logits, cache, max_length, end_id, max_length)
    state = advance(step, state, keys, sampling, end_id, len(logits), max_length)
    return state.tokens, state.lengths
