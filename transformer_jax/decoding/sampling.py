"""Greedy and random decoding over any model. Settings are arrays, so changing one compiles nothing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from transformer_jax.decoding.beam import Step
from transformer_jax.decoding.constraints import Constraints
from transformer_jax.errors import InputError

SMALLEST_TOP_P = 1e-30  # keeps only the likeliest token, as any smaller one would if float32 did not round it to 0
_ALLOWED = {
    "temperature": ("a number from 0", lambda x: 0 <= x < math.inf),
    "top_k": ("a number from 0, and a whole one", lambda x: 0 <= x < math.inf and x == int(x)),
    "top_p": ("a number above 0, up to 1", lambda x: 0 < x <= 1),
}


class Sampling(NamedTuple):
    """How to draw a token. None leaves a setting to the model, or else at the value that changes nothing."""

    temperature: Any = None  # 0 is greedy
    top_k: Any = None  # 0 keeps all
    top_p: Any = None

    def over(self, defaults: "Sampling") -> "Sampling":
        return Sampling(*(default if own is None else own for own, default in zip(self, defaults, strict=True)))

    def checked(self) -> "Sampling":
        """As arrays. A value that is traced under `jit` cannot be checked."""
        temperature, top_k, top_p = map(_checked, self._fields, self.over(Sampling(1.0, 0, 1.0)))
        return Sampling(jnp.float32(temperature), jnp.int32(top_k), jnp.maximum(jnp.float32(top_p), SMALLEST_TOP_P))


def _checked(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    allowed, test = _ALLOWED[name]
    number = value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) and value.size == 1 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not test(number):
        raise InputError(f"{name} must be {allowed}, not {number!r}")
    return min(number, 2**30)  # fits 32 bits, and acts as any larger one


class State(NamedTuple):
    """Rows are independent and each has its own clock, so a finished one can be replaced."""

    logits: Float[Array, "batch vocab"]  # for the next token
    tokens: Int[Array, "batch steps"]
    lengths: Int[Array, " batch"]  # without `end_id`
    limits: Int[Array, " batch"]
    done: Bool[Array, " batch"]
    failed: Bool[Array, " batch"]  # done because its logits were NaN or infinite
    cache: PyTree
    prompt: Int[Array, "batch width"] | None = None  # right-aligned; only `Constraints` need it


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
    failed = ~_usable(logits)
    return State(
        logits.astype(jnp.float32), tokens, jnp.zeros_like(limits), limits, failed | (limits < 1), failed, cache
    )


def _usable(logits: Float[Array, "batch vocab"]) -> Bool[Array, " batch"]:
    return (logits < jnp.inf).all(-1)


def advance(
    step: Step,
    state: State,
    keys: PRNGKeyArray,
    sampling: Sampling,
    end_id: int,
    until_done: ArrayLike,
    draws: ArrayLike,
    other_end_ids: Sequence[int] = (),
    constraints: Constraints | None = None,
) -> State:
    """Draws at most `draws` tokens, until that many rows are done. Each row has its own key.

    Any of `other_end_ids` ends a row too. It may be text, such as a full stop, so it counts in the row's length.
    """
    end_ids = np.array([end_id, *other_end_ids])

    def draw(state: State) -> Array:
        uniform = jax.vmap(lambda key, n: jax.random.uniform(jax.random.fold_in(key, n)))(keys, state.lengths)
        p = probabilities(state.logits, sampling)
        cumulative = p.cumsum(-1)
        return jnp.argmax((cumulative >= uniform[:, None] * cumulative[:, -1:]) & (p > 0), axis=-1)

    def extend(carry: tuple[Array, State]) -> tuple[Array, State]:
        drawn, state = carry
        if constraints:
            assert state.prompt is not None
            logits = constraints.apply(state.logits, state.prompt, state.tokens, state.lengths, end_ids.tolist())
            state = state._replace(logits=logits)
        greedy = jnp.equal(sampling.temperature, 0) | jnp.equal(sampling.top_k, 1)
        token = jnp.where(state.done, end_id, lax.cond(greedy, lambda: state.logits.argmax(-1), lambda: draw(state)))
        tokens = jnp.where(jnp.arange(state.tokens.shape[1]) == state.lengths[:, None], token[:, None], state.tokens)
        lengths = state.lengths + (token != end_id)
        logits, cache = step(token[:, None], state.cache)
        logits = logits[:, 0].astype(jnp.float32)
        ended = (token[:, None] == end_ids).any(-1) | (lengths >= state.limits)
        failed = state.failed | ~(ended | _usable(logits))
        return drawn + 1, State(logits, tokens, lengths, state.limits, ended | failed, failed, cache, state.prompt)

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
    top_k: ArrayLike | None = 0,
    top_p: ArrayLike = 1.0,
) -> tuple[Int[Array, "batch max_length"], Int[Array, " batch"]]:
    """Continues from the next-token `logits [batch, vocab]`. Temperature 0 is greedy, and `top_k` 0 or None keeps all.

    `step(tokens [batch, 1], cache)` returns logits `[batch, 1, vocab]` and the next cache. Returns the tokens
    `[batch, max_length]`, filled up with `end_id`, and how many come before it, `[batch]`. A row stops early if
    its logits are NaN, which is how our models report a full cache.
    """
    sampling, keys = Sampling(temperature, top_k, top_p).checked(), jax.random.split(key, len(logits))
    state = start(logits, cache, max_length, end_id, max_length)
    state = advance(step, state, keys, sampling, end_id, len(logits), max_length)
    return state.tokens, state.lengths
