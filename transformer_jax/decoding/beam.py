"""Beam search over any model, with the length penalty of section 6.1 of the paper."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from transformer_jax.decoding import explicit_mesh
from transformer_jax.decoding.candidates import TOP_K_BLOCK, best_candidates
from transformer_jax.decoding.loop import Step, advance
from transformer_jax.parallel.sharding import mesh_of

Follow = Callable[[Any, Int[Array, "batch beams"]], Any]  # gives each beam the cache of its parent
MAX_BEAMS = TOP_K_BLOCK // 2


def length_penalty(length: Array, alpha: float) -> Array:
    """What a hypothesis's log-probability is divided by to give its score (Wu et al., 2016, equation 14)."""
    return ((5 + length) / 6) ** alpha


class Hypotheses(NamedTuple):
    """The outputs of a search, best first. A length counts the end token, and more end tokens fill up the row."""

    tokens: Int[Array, "batch n steps"]
    lengths: Int[Array, "batch n"]
    scores: Float[Array, "batch n"]  # log-probability / length penalty; -inf where there is no such hypothesis


class BeamState(NamedTuple):
    """A search in each row. Each row counts its own steps, so a finished one can be replaced while the others go on."""

    last_tokens: Int[Array, "batch beams"]  # the model's next input
    tokens: Int[Array, "batch beams steps"]  # of the live beams, likeliest first
    log_probs: Float[Array, "batch beams"]  # NaN in a row that the model's NaN or +inf logits have stopped
    lengths: Int[Array, " batch"]  # all live beams of a row are equally long
    limits: Int[Array, " batch"]
    finished: Hypotheses
    done: Bool[Array, " batch"]
    cache: PyTree


def gather_beams(tree: PyTree, indices: Int[Array, "batch n"]) -> PyTree:
    """Picks along axis 1 of every `[batch, beams, ...]` array."""
    rows = jnp.arange(len(indices))[:, None]

    def gather(x: Array) -> Array:
        if mesh_of(x).explicit_axes:
            return x.at[rows, indices].get(out_sharding=jax.typeof(x).sharding)
        return x[rows, indices]

    return jax.tree.map(gather, tree)


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """The settings of a search, and its three parts: `start`, `extend` for each token, and `best`."""

    end_id: int
    beams: int
    alpha: float
    min_length: int = 1
    n_best: int = 1
    lookahead: int | None = None  # gives up on beams that would need more further tokens than this to win
    banned_ids: frozenset[int] = frozenset()
    vocab_size: int | None = None  # logits past it belong to no token
    other_end_ids: frozenset[int] = frozenset()  # each ends a hypothesis as `end_id` does
    forced_first_id: int | None = None  # starts every hypothesis, even if it is banned

    @property
    def end_ids(self) -> list[int]:
        return sorted({self.end_id, *self.other_end_ids})

    def start(self, first_tokens: Int[Array, " batch"], cache: PyTree, steps: int, limits: ArrayLike) -> BeamState:
        """Rows that may grow to `limits` tokens. One that is still undecided after `steps` stops there too."""
        batch = len(first_tokens)
        tokens = jnp.full((batch, self.beams, steps), self.end_id, jnp.int32)
        limits = jnp.broadcast_to(limits, batch).astype(jnp.int32)
        none_finished = Hypotheses(
            tokens=tokens[:, : self.n_best],
            lengths=jnp.zeros((batch, self.n_best), jnp.int32),
            scores=jnp.full((batch, self.n_best), -jnp.inf, jnp.float32),
        )
        return BeamState(
            last_tokens=jnp.broadcast_to(first_tokens[:, None], (batch, self.beams)).astype(jnp.int32),
            tokens=tokens,
            # All beams start alike, so only the first may have children.
            log_probs=jnp.full((batch, self.beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
            lengths=jnp.zeros(batch, jnp.int32),
            limits=limits,
            finished=none_finished,
            done=limits < 1,
            cache=cache,
        )

    def extend(self, step: Step, state: BeamState, follow: Follow = gather_beams) -> BeamState:
        """The search after one more token."""
        logits, cache = step(state.last_tokens, state.cache)
        logits, allowed = self._restrict(logits.astype(jnp.float32), state.lengths)
        lengths = state.lengths + 1

        # Each end token ends at most `beams` candidates, so this many leave enough to go on with.
        count = (len(self.end_ids) + 1) * self.beams
        candidates = best_candidates(logits, state.log_probs, allowed, count)
        failed = jnp.isnan(candidates.log_probs[:, 0])
        is_new_position = jnp.arange(state.tokens.shape[-1]) == state.lengths[:, None, None]
        tokens = jnp.where(
            is_new_position, candidates.tokens[..., None], gather_beams(state.tokens, candidates.parents)
        )

        # A candidate that ends is a finished hypothesis, if it is among the best `beams` and long enough.
        ends = (candidates.tokens[..., None] == np.array(self.end_ids)).any(-1) & ~failed[:, None]
        finishes = ends & (jnp.arange(count) < self.beams) & (state.lengths >= self.min_length)[:, None]
        scores = jnp.where(finishes, candidates.log_probs / length_penalty(lengths, self.alpha)[:, None], -jnp.inf)
        finished = _concatenate(
            state.finished, Hypotheses(tokens, jnp.broadcast_to(lengths[:, None], ends.shape), scores)
        )
        _, best_finished = lax.top_k(finished.scores, self.n_best)
        finished = gather_beams(finished, best_finished)

        # The best of the other candidates are the new beams.
        log_probs, live = lax.top_k(jnp.where(ends, -jnp.inf, candidates.log_probs), self.beams)
        at_limit = lengths >= jnp.minimum(state.limits, tokens.shape[-1])
        extended = BeamState(
            last_tokens=gather_beams(candidates.tokens, live),
            tokens=gather_beams(tokens, live),
            log_probs=log_probs,
            lengths=lengths,
            limits=state.limits,
            finished=finished,
            done=self._is_decided(finished, log_probs, lengths, state.limits) | failed | at_limit,
            cache=None,
        )

        def unless_done(old: Array, new: Array) -> Array:
            return jnp.where(jnp.expand_dims(state.done, range(1, new.ndim)), old, new)

        # Nothing reads the cache of a row that is done, so it is spared the selection.
        extended = jax.tree.map(unless_done, state._replace(cache=None), extended)
        return extended._replace(cache=follow(cache, gather_beams(candidates.parents, live)))

    def best(self, state: BeamState) -> Hypotheses:
        """The finished hypotheses, and where there are too few, the best that ran into the limit."""
        lengths = jnp.broadcast_to(state.lengths[:, None], state.log_probs.shape)
        unfinished = Hypotheses(state.tokens, lengths, state.log_probs / length_penalty(lengths, self.alpha))
        hypotheses = _concatenate(state.finished, unfinished)
        missing_last = jnp.argsort(hypotheses.scores == -jnp.inf, axis=1, stable=True)
        return gather_beams(hypotheses, missing_last[:, : self.n_best])

    def _restrict(self, logits: Array, lengths: Array) -> tuple[Array, Bool[np.ndarray, " vocab"]]:
        """The logits with any forced first token in force, and the tokens that a hypothesis may hold."""
        ids = np.arange(logits.shape[-1])
        allowed = (ids < (self.vocab_size or len(ids))) & ~np.isin(ids, list(self.banned_ids))
        if self.forced_first_id is None:
            return logits, allowed
        forced = ids == self.forced_first_id
        allowed_now = jnp.where(lengths[:, None, None] == 0, forced, allowed)
        return jnp.where(allowed_now, logits, -jnp.inf), allowed | forced

    def _is_decided(self, finished: Hypotheses, log_probs: Array, lengths: Array, limits: Array) -> Array:
        """Whether no live beam of a row can still beat its finished hypotheses."""
        worst_finished = finished.scores[:, -1]
        if self.beams == 1:  # greedy decoding stops at its first end token
            return worst_finished > -jnp.inf
        # A log-probability only falls, so the longest length allowed bounds what a live beam can still score.
        longest = limits if self.lookahead is None else jnp.minimum(limits, lengths + self.lookahead)
        best_possible = log_probs[:, 0] / length_penalty(longest, self.alpha)
        return worst_finished >= best_possible


def _concatenate(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), first, second)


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
    follow: Follow = gather_beams,
) -> Hypotheses:
    """The `n_best` likeliest continuations of the tokens `first [batch]`, under the penalty ((5 + n) / 6) ** alpha.

    `step(tokens [batch, beams], cache)` returns logits `[batch, beams, vocab]` and the next cache. Every array of
    the cache starts `[batch, beams]`, unless you pass your own `follow(cache, parents [batch, beams])`. At least
    `min_length` tokens come before the end token, and one beam is greedy decoding. Returns `tokens
    [batch, n_best, max_length]`, `lengths [batch, n_best]` and `scores [batch, n_best]`.
    """
    if not (1 <= n_best <= beams <= MAX_BEAMS and alpha >= 0 and max_length >= 1):
        raise ValueError(f"beam search needs 1 <= n_best <= beams <= {MAX_BEAMS}, alpha >= 0 and max_length >= 1")
    step = explicit_mesh.with_whole_logits(step)
    search = BeamSearch(end_id, beams, alpha, min_length, n_best)
    state = search.start(explicit_mesh.whole(first), cache, steps=max_length, limits=max_length)
    state = advance(lambda state: search.extend(step, state, follow), state, len(first), max_length)
    return search.best(state)
