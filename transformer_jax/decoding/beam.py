"""Beam search over any model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

Step = Callable[[Int[Array, "batch beams"], Any], tuple[Float[Array, "batch beams vocab"], Any]]
TOP_K_BLOCK = 128


class Hypotheses(NamedTuple):
    """Best first. A length counts the end token, and the rest of a row is filled with end tokens."""

    tokens: Int[Array, "batch n steps"]
    lengths: Int[Array, "batch n"]
    scores: Float[Array, "batch n"]  # log-probability / length penalty; -inf where there is no such hypothesis


class State(NamedTuple):
    """Rows are independent and each has its own clock, so a finished one can be replaced."""

    last: Int[Array, "batch beams"]
    tokens: Int[Array, "batch beams steps"]
    log_probs: Float[Array, "batch beams"]  # NaN in a row that the model's NaN or +inf logits have stopped
    length: Int[Array, " batch"]
    limit: Int[Array, " batch"]
    finished: Hypotheses
    done: Bool[Array, " batch"]
    cache: PyTree


def gather_beams(tree: PyTree, parents: Int[Array, "batch n"]) -> PyTree:
    """Picks along axis 1 of every `[batch, beams, ...]` array."""
    return jax.tree.map(lambda x: x[jnp.arange(len(parents))[:, None], parents], tree)


def best_children(
    logits: Float[Array, "batch beams vocab"],
    log_probs: Float[Array, "batch beams"],
    allowed: Bool[np.ndarray, " vocab"],
    k: int,
) -> tuple[Array, Array, Array]:
    """The k largest of `log_probs + log_softmax(logits)` over the allowed tokens, with their beams and tokens.

    They lie in the k blocks with the largest maxima, which spares sorting the whole vocabulary. All k are NaN
    in a row where a live beam's logits hold NaN or +inf.
    """
    (batch, beams, vocab), padding = logits.shape, -logits.shape[2] % TOP_K_BLOCK
    x = jnp.pad(logits, ((0, 0), (0, 0), (0, padding))).reshape(batch, beams, -1, TOP_K_BLOCK)
    per_beam, rows = x.shape[2], jnp.arange(batch)[:, None]
    # Each reader of x masks it in a way of its own, so that XLA writes no masked copy for them to share.
    allowed = np.pad(allowed, (0, padding)).reshape(per_beam, -1)
    ban, ceiling = (jnp.asarray(np.where(allowed, value, -np.inf), jnp.float32) for value in (0, np.inf))
    maxima = lax.optimization_barrier(jnp.minimum(x, ceiling).max(-1))  # or the peak would take a second pass over x
    peak = maxima.max(-1)
    log_total = peak + jnp.log(jnp.exp(x - peak[..., None, None] + ban).sum((2, 3)))
    offsets = jnp.where((log_probs > -jnp.inf) & (peak != -jnp.inf), log_probs - log_total, -jnp.inf)

    _, blocks = lax.top_k((maxima + offsets[..., None]).reshape(batch, -1), min(k, beams * per_beam))
    beam, block = jnp.divmod(blocks, per_beam)
    candidates = x[rows, beam, block] + ban[block] + offsets[rows, beam][..., None]
    values, index = lax.top_k(candidates.reshape(batch, -1), k)
    values = jnp.where(jnp.isnan(offsets).any(-1, keepdims=True), jnp.nan, values)
    which, within = jnp.divmod(index, TOP_K_BLOCK)
    return values, beam[rows, which], jnp.minimum(block[rows, which] * TOP_K_BLOCK + within, vocab - 1)


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """The search in three parts, for callers that refill rows between calls of `advance`."""

    end_id: int
    beams: int
    alpha: float
    min_length: int = 1
    n_best: int = 1
    follow: Callable[[Any, Array], Any] = gather_beams
    lookahead: int | None = None  # gives up on beams that would need more further tokens than this to win
    banned: frozenset[int] = frozenset()
    vocabulary: int | None = None  # logits past it belong to no token
    other_end_ids: frozenset[int] = frozenset()  # each ends a hypothesis as `end_id` does
    forced_first_id: int | None = None  # starts every hypothesis, even if it is banned

    def penalty(self, length: Array) -> Array:
        return ((5 + length) / 6) ** self.alpha

    def start(self, first: Int[Array, " batch"], cache: PyTree, steps: int, limit: ArrayLike) -> State:
        """Rows that may grow to `limit` tokens. One that is still undecided after `steps` stops there too."""
        batch = len(first)
        nothing = jnp.full((batch, self.n_best), -jnp.inf, jnp.float32)
        tokens = jnp.full((batch, self.beams, steps), self.end_id, jnp.int32)
        limit = jnp.broadcast_to(limit, batch).astype(jnp.int32)
        return State(
            last=jnp.broadcast_to(first[:, None], (batch, self.beams)).astype(jnp.int32),
            tokens=tokens,
            # All beams start alike, so only the first may have children.
            log_probs=jnp.full((batch, self.beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
            length=jnp.zeros(batch, jnp.int32),
            limit=limit,
            finished=Hypotheses(tokens[:, : self.n_best], jnp.zeros(nothing.shape, jnp.int32), nothing),
            done=limit < 1,
            cache=cache,
        )

    def advance(self, step: Step, state: State, until_done: ArrayLike) -> State:
        """Steps until that many rows are done."""
        return lax.while_loop(lambda s: s.done.sum() < until_done, lambda s: self._extend(step, s), state)

    def _extend(self, step: Step, state: State) -> State:
        logits, cache = step(state.last, state.cache)
        logits, beams, length = logits.astype(jnp.float32), self.beams, state.length + 1
        ids = np.arange(logits.shape[-1])
        allowed = (ids < (self.vocabulary or len(ids))) & ~np.isin(ids, list(self.banned))
        if self.forced_first_id is not None:
            forced = ids == self.forced_first_id
            logits = jnp.where(jnp.where(state.length[:, None, None] == 0, forced, allowed), logits, -jnp.inf)
            allowed |= forced
        # Each end token ends at most `beams` candidates here, so this many leave enough to go on with.
        end_ids = np.array(sorted({self.end_id, *self.other_end_ids}))
        candidates = (len(end_ids) + 1) * beams
        log_probs, parents, last = best_children(logits, state.log_probs, allowed, candidates)
        failed = jnp.isnan(log_probs[:, 0])
        here = jnp.arange(state.tokens.shape[-1]) == state.length[:, None, None]
        tokens = jnp.where(here, last[..., None], gather_beams(state.tokens, parents))

        ends = (last[..., None] == end_ids).any(-1) & ~failed[:, None]
        counts = ends & (jnp.arange(candidates) < beams) & (state.length >= self.min_length)[:, None]
        scores = jnp.where(counts, log_probs / self.penalty(length)[:, None], -jnp.inf)
        new = Hypotheses(tokens, jnp.broadcast_to(length[:, None], last.shape), scores)
        finished = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), state.finished, new)
        finished = gather_beams(finished, lax.top_k(finished.scores, self.n_best)[1])

        log_probs, alive = lax.top_k(jnp.where(ends, -jnp.inf, log_probs), beams)
        tokens, parents, last = gather_beams((tokens, parents, last), alive)
        # A log-probability only falls, so the longest length allowed bounds what a live beam can still score.
        longest = state.limit if self.lookahead is None else jnp.minimum(state.limit, length + self.lookahead)
        hope, worst = log_probs[:, 0] / self.penalty(longest), finished.scores[:, -1]
        decided = worst > -jnp.inf if beams == 1 else worst >= hope
        done = decided | failed | (length >= jnp.minimum(state.limit, tokens.shape[-1]))

        def unless_done(old: Array, new: Array) -> Array:
            return jnp.where(state.done.reshape(-1, *[1] * (new.ndim - 1)), old, new)

        extended = State(last, tokens, log_probs, length, state.limit, finished, done, None)
        return jax.tree.map(unless_done, state._replace(cache=None), extended)._replace(
            cache=self.follow(cache, parents)
        )

    def best(self, state: State) -> Hypotheses:
        """Finished hypotheses, and where there are too few, the best that ran into the limit."""
        lengths = jnp.broadcast_to(state.length[:, None], state.log_probs.shape)
        unfinished = Hypotheses(state.tokens, lengths, state.log_probs / self.penalty(lengths))
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), state.finished, unfinished)
        return gather_beams(both, jnp.argsort(both.scores == -jnp.inf, axis=1, stable=True)[:, : self.n_best])


def beam_search(
    step: Step,
    cache: PyTree,
    first: Int[Array, " batch"],
    *,
    end_id: int,
    max_length: int,
    beams: int = 4,
    alpha: float = 0.6,
    min_length: int = 1,
    n_best: int = 1,
    follow: Callable[[Any, Array], Any] = gather_beams,
) -> Hypotheses:
    """The `n_best` likeliest continuations of the tokens `first [batch]`, under the penalty ((5 + n) / 6) ** alpha.

    `step(tokens [batch, beams], cache)` returns logits `[batch, beams, vocab]` and the next cache. Every array of
    the cache starts `[batch, beams]`, unless you pass your own `follow(cache, parents [batch, beams])`. At least
    `min_length` tokens come before the end token, and one beam is greedy decoding. Returns `tokens
    [batch, n_best, max_length]`, `lengths [batch, n_best]` and `scores [batch, n_best]`.
    """
    if not (1 <= n_best <= beams <= TOP_K_BLOCK // 2 and alpha >= 0 and max_length >= 1):
        raise ValueError(
            f"beam search needs 1 <= n_best <= beams <= {TOP_K_BLOCK // 2}, alpha >= 0 and max_length >= 1"
        )
    search = BeamSearch(end_id, beams, alpha, min_length, n_best, follow)
    return search.best(search.advance(step, search.start(first, cache, max_length, max_length), len(first)))
