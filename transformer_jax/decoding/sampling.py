"""Greedy and random decoding over any model. Each row's settings are arrays, so changing one compiles nothing."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from transformer_jax.decoding import explicit_mesh
from transformer_jax.decoding.candidates import likeliest_token
from transformer_jax.decoding.constraints import NO_TOKEN, Constraints, forced_token
from transformer_jax.decoding.loop import Step, advance
from transformer_jax.errors import InputError

SMALLEST_TOP_P = 1e-30  # keeps only the likeliest token, as any smaller one would if float32 did not round it to 0
SMALLEST_TEMPERATURE = 1e-30
LARGEST_SETTING = 2**30  # fits 32 bits, and acts as any larger one
_ALLOWED = {
    "temperature": ("a number from 0", lambda x: 0 <= x < math.inf),
    "top_k": ("a number from 0, and a whole one", lambda x: 0 <= x < math.inf and x == int(x)),
    "top_p": ("a number above 0, up to 1", lambda x: 0 < x <= 1),
}


class Sampling(NamedTuple):
    """The settings by which a token is drawn: numbers, or arrays with one for each row."""

    temperature: Any = 1.0  # 0 is greedy
    top_k: Any = 0  # 0 keeps all
    top_p: Any = 1.0

    def checked(self) -> "Sampling":
        """The settings as plain numbers, with the default for None. One that `jit` traces cannot be checked."""
        return Sampling(*map(_checked, self._fields, self))


def _checked(name: str, value: Any) -> Any:
    if value is None:
        return Sampling._field_defaults[name]
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.size == 1:
        value = value.item()
    description, is_allowed = _ALLOWED[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not is_allowed(value):
        raise InputError(f"{name} must be {description}, not {value!r}")
    return min(value, LARGEST_SETTING)


def probabilities(logits: Float[Array, "batch vocab"], settings: Sampling) -> Float[Array, "batch vocab"]:
    """Applies each row's temperature, then top-k, then top-p: the fewest tokens whose probabilities reach it."""
    temperature = jnp.maximum(settings.temperature, SMALLEST_TEMPERATURE)[:, None]
    top_k = settings.top_k[:, None]
    top_p = jnp.maximum(settings.top_p, SMALLEST_TOP_P)[:, None]

    def apply_top_k(p: Array) -> Array:
        return jnp.where(top_k > 0, _keep_largest(p, jnp.ones_like(p), top_k), p)

    def apply_top_p(p: Array) -> Array:
        return jnp.where(top_p < 1, _keep_largest(p, p, top_p * (1 - 1e-6)), p)  # less what rounding may lose

    p = jax.nn.softmax((logits - logits.max(-1, keepdims=True)) / temperature)
    p = lax.cond((top_k > 0).any(), apply_top_k, lambda p: p, p)
    return lax.cond((top_p < 1).any(), apply_top_p, lambda p: p, p)


def _keep_largest(p: Array, weights: Array, needed: Array) -> Array:
    """Keeps the largest of `p` whose weights reach `needed`. Bisects the bits of a threshold, which beats sorting."""
    bits = lax.bitcast_convert_type(p, jnp.int32)  # in the same order as the numbers, and below 2 ** 30 up to 1.0

    def raise_threshold(i: Array, threshold: Array) -> Array:
        trial = threshold | (1 << (29 - i))
        kept_weight = jnp.where(bits >= trial, weights, 0).sum(-1, keepdims=True)
        return jnp.where(kept_weight >= needed, trial, threshold)

    threshold = lax.fori_loop(0, 30, raise_threshold, jnp.zeros_like(bits[..., :1]))
    p = jnp.where(bits >= threshold, p, 0)
    return p / p.sum(-1, keepdims=True)


class SamplerState(NamedTuple):
    """A text in each row. Each row counts its own steps, so a finished one can be replaced while the others go on."""

    logits: Float[Array, "batch vocab"]  # for the next token
    log_totals: Float[Array, " batch"]  # their logsumexp
    tokens: Int[Array, "batch steps"]
    log_probs: Float[Array, "batch steps"]  # of each token under the model, whatever the settings
    lengths: Int[Array, " batch"]  # with the end token; -1 until the model has read `start_tokens`
    limits: Int[Array, " batch"]
    settings: Sampling
    key_data: UInt32[Array, "batch words"]
    done: Bool[Array, " batch"]
    failed: Bool[Array, " batch"]  # done because its logits were NaN or infinite
    cache: PyTree
    start_tokens: Int[Array, " batch"] | None = None  # for rows that start without logits, as a translator's do
    prompt: Int[Array, "batch length"] | None = None  # right-aligned; only `Constraints` need it
    forced: Int[Array, "batch steps"] | None = None  # the tokens that each text starts with, and then `NO_TOKEN`


@dataclasses.dataclass(frozen=True)
class Sampler:
    """What all rows of a batch have in common, and the two parts of sampling: `start`, and `extend` for each token."""

    end_id: int
    other_end_ids: frozenset[int] = frozenset()  # each ends a text as `end_id` does
    banned_ids: frozenset[int] = frozenset()
    vocab_size: int | None = None  # logits past it belong to no token
    constraints: Constraints | None = None
    key_impl: Any = "threefry2x32"

    @property
    def end_ids(self) -> list[int]:
        return sorted({self.end_id, *self.other_end_ids})

    def start(
        self,
        logits: Float[Array, "batch vocab"],
        cache: PyTree,
        steps: int,
        limits: ArrayLike,
        settings: Sampling,
        key_data: UInt32[Array, "batch words"],
    ) -> SamplerState:
        """Rows that may grow to `limits` tokens, or to `steps` if that is less. The first is drawn from `logits`."""
        batch = len(logits)

        def for_each_row(value: ArrayLike, dtype: Any) -> Array:
            return jnp.broadcast_to(jnp.asarray(value, dtype), batch)

        logits = self._restrict(logits)
        log_totals = jax.nn.logsumexp(logits, axis=-1)
        failed = ~(log_totals < jnp.inf)
        limits = for_each_row(limits, jnp.int32)
        return SamplerState(
            logits=logits,
            log_totals=log_totals,
            tokens=jnp.full((batch, steps), self.end_id, jnp.int32),
            log_probs=jnp.zeros((batch, steps), jnp.float32),
            lengths=jnp.zeros(batch, jnp.int32),
            limits=limits,
            settings=Sampling(
                temperature=for_each_row(settings.temperature, jnp.float32),
                top_k=for_each_row(settings.top_k, jnp.int32),
                top_p=for_each_row(settings.top_p, jnp.float32),
            ),
            key_data=key_data,
            done=failed | (limits < 1),
            failed=failed,
            cache=cache,
        )

    def extend(self, step: Step, state: SamplerState) -> SamplerState:
        """Draws a token in each row, and gives it to the model."""
        token = self._choose(state)
        if state.forced is not None:
            forced = forced_token(state.forced, state.lengths)
            token = jnp.where(forced == NO_TOKEN, token, forced)
        token = jnp.where(state.done, self.end_id, token)
        log_prob = jnp.take_along_axis(state.logits, token[:, None], axis=1) - state.log_totals[:, None]
        is_end = (token[:, None] == np.array(self.end_ids)).any(-1)
        if state.start_tokens is not None:
            token = jnp.where(state.lengths < 0, state.start_tokens, token)
            is_end &= state.lengths >= 0

        steps = state.tokens.shape[1]
        is_new_position = jnp.arange(steps) == state.lengths[:, None]
        lengths = state.lengths + ~state.done
        ended = state.done | is_end | (lengths >= jnp.minimum(state.limits, steps))

        logits, cache = step(token[:, None], state.cache)
        logits = self._restrict(logits[:, 0])
        log_totals = jax.nn.logsumexp(logits, axis=-1)
        failed = state.failed | ~(ended | (log_totals < jnp.inf))
        return state._replace(
            logits=logits,
            log_totals=log_totals,
            tokens=jnp.where(is_new_position, token[:, None], state.tokens),
            log_probs=jnp.where(is_new_position, log_prob, state.log_probs),
            lengths=lengths,
            done=ended | failed,
            failed=failed,
            cache=cache,
        )

    def _restrict(self, logits: Array) -> Array:
        logits = logits[:, : self.vocab_size].astype(jnp.float32)
        return logits.at[:, sorted(self.banned_ids)].add(-np.inf) if self.banned_ids else logits

    def _choose(self, state: SamplerState) -> Int[Array, " batch"]:
        logits = state.logits
        if self.constraints:
            assert state.prompt is not None
            logits = self.constraints.apply(logits, state.prompt, state.tokens, state.lengths, self.end_ids)

        # The batch skips the work that none of its rows asks for.
        settings = state.settings
        is_random = (settings.temperature != 0) & (settings.top_k != 1) & ~state.done
        is_greedy = ~is_random & ~state.done
        settings = settings._replace(
            top_k=jnp.where(is_random, settings.top_k, 0), top_p=jnp.where(is_random, settings.top_p, 1)
        )

        def likeliest() -> Array:
            return likeliest_token(logits)

        def draw() -> Array:
            keys = jax.random.wrap_key_data(state.key_data, impl=self.key_impl)
            uniform = jax.vmap(lambda key, n: jax.random.uniform(jax.random.fold_in(key, n)))(keys, state.lengths)
            p = probabilities(logits, settings)
            cumulative = p.cumsum(-1)
            is_reached = cumulative >= uniform[:, None] * cumulative[:, -1:]
            return jnp.argmax(is_reached & (p > 0), axis=-1).astype(jnp.int32)

        def skip() -> Array:
            return jnp.zeros(len(logits), jnp.int32)

        return jnp.where(is_random, lax.cond(is_random.any(), draw, skip), lax.cond(is_greedy.any(), likeliest, skip))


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
    settings = Sampling(temperature, top_k, top_p).checked()
    step = explicit_mesh.with_whole_logits(step)
    logits = explicit_mesh.whole(logits)
    keys = jax.random.split(key, len(logits))
    sampler = Sampler(end_id, key_impl=jax.random.key_impl(keys))
    state = sampler.start(logits, cache, max_length, max_length, settings, jax.random.key_data(keys))
    state = advance(lambda state: sampler.extend(step, state), state, len(logits), max_length)
    return state.tokens, (state.tokens != end_id).sum(-1, dtype=jnp.int32)
