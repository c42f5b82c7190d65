"""Beam search over any model, with the length penalty of section 6.1 of the paper or that of transformers.

the paper       score = log P(y | x) / ((5 + |y|) / 6) ** alpha
transformers    score = log P(y | x) / |y| ** length_penalty
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from transformer_jax.decoding import explicit_mesh
from transformer_jax.decoding.candidates import TOP_K_BLOCK, best_candidates
from transformer_jax.decoding.constraints import NO_TOKEN, Constraints, forced_token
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
    first_tokens: Int[Array, " batch"] | None = None  # the model's first input; only `Constraints` need it
    forced: Int[Array, "batch steps"] | None = None  # the tokens that each hypothesis starts with, and then `NO_TOKEN`


def gather_beams(tree: PyTree, indices: Int[Array, "batch n"]) -> PyTree:
    """Picks along axis 1 of every `[batch, beams, ...]` array."""
    rows = jnp.arange(len(indices))[:, None]

    def gather(x: Array) -> Array:
        if mesh_of(x).explicit_axes:
            return x.at[rows, indices].get(out_sharding=jax.typeof(x).sharding)
        return x[rows, indices]

    return jax.tree.map(gather, tree)


@dataclasses.dataclass(frozen=True)
class TransformersRules:
    """How the beam search of the transformers library scores hypotheses, and when it stops.

    It also differs from the paper's in that a hypothesis which reaches the limit competes with those that have ended,
    and in that a banned token keeps its share of the softmax.
    """

    length_penalty: float = 1.0
    # Once `beams` hypotheses are finished, True stops. False goes on while the best live beam would beat one of them
    # at its present length, and "never" while it could at any length.
    early_stopping: bool | Literal["never"] = False
    forces_end: bool = False  # whether the last token before the limit is the end token
    softmax_size: int | None = None  # logits past it are padding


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
    constraints: Constraints | None = None
    rules: TransformersRules | None = None  # in place of `alpha` and `lookahead`
    spare: int = 0  # how many finished hypotheses are kept beyond `n_best`. The search does not wait for them

    @property
    def end_ids(self) -> list[int]:
        return sorted({self.end_id, *self.other_end_ids})

    @property
    def _awaited(self) -> int:
        """How many finished hypotheses decide when the search stops."""
        return self.beams if self.rules else self.n_best

    def start(self, first_tokens: Int[Array, " batch"], cache: PyTree, steps: int, limits: ArrayLike) -> BeamState:
        """Rows that may grow to `limits` tokens. One that is still undecided after `steps` stops there too."""
        batch = len(first_tokens)
        tokens = jnp.full((batch, self.beams, steps), self.end_id, jnp.int32)
        limits = jnp.broadcast_to(limits, batch).astype(jnp.int32)
        kept = self._awaited + self.spare
        none_finished = Hypotheses(
            tokens=jnp.full((batch, kept, steps), self.end_id, jnp.int32),
            lengths=jnp.zeros((batch, kept), jnp.int32),
            scores=jnp.full((batch, kept), -jnp.inf, jnp.float32),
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
            first_tokens=first_tokens if self.constraints else None,
        )

    def extend(self, step: Step, state: BeamState, follow: Follow = gather_beams) -> BeamState:
        """The search after one more token."""
        logits, cache = step(state.last_tokens, state.cache)
        logits = logits.astype(jnp.float32)
        lengths = state.lengths + 1

        # Each end token ends at most `beams` candidates, so this many leave enough to go on with.
        count = (len(self.end_ids) + 1) * self.beams
        if self.constraints or self.rules or state.forced is not None:
            everything = np.ones(logits.shape[-1], bool)
            candidates = best_candidates(self._processed(logits, state), state.log_probs, everything, count, False)
        else:  # this way never writes out the log-probabilities
            logits, allowed = self._restrict(logits, state.lengths)
            candidates = best_candidates(logits, state.log_probs, allowed, count)
        failed = jnp.isnan(candidates.log_probs[:, 0])
        is_new_position = jnp.arange(state.tokens.shape[-1]) == state.lengths[:, None, None]
        tokens = jnp.where(
            is_new_position, candidates.tokens[..., None], gather_beams(state.tokens, candidates.parents)
        )

        # A candidate that ends is a finished hypothesis, if it is among the best `beams` and long enough.
        ends = (candidates.tokens[..., None] == np.array(self.end_ids)).any(-1) & ~failed[:, None]
        finishes = ends & (state.lengths >= self.min_length)[:, None]
        if self.rules:
            finishes |= ((lengths >= state.limits) & ~failed)[:, None]
        finishes &= jnp.arange(count) < self.beams
        scores = jnp.where(finishes, candidates.log_probs / self._penalty(lengths)[:, None], -jnp.inf)
        finished = _concatenate(
            state.finished, Hypotheses(tokens, jnp.broadcast_to(lengths[:, None], ends.shape), scores)
        )
        _, best_finished = lax.top_k(finished.scores, state.finished.scores.shape[1])
        finished = gather_beams(finished, best_finished)

        # The best of the other candidates are the new beams.
        log_probs, live = lax.top_k(jnp.where(ends, -jnp.inf, candidates.log_probs), self.beams)
        at_limit = lengths >= jnp.minimum(state.limits, tokens.shape[-1])
        extended = state._replace(
            last_tokens=gather_beams(candidates.tokens, live),
            tokens=gather_beams(tokens, live),
            log_probs=log_probs,
            lengths=lengths,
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
        unfinished = Hypotheses(state.tokens, lengths, state.log_probs / self._penalty(lengths))
        hypotheses = _concatenate(state.finished, unfinished)
        missing_last = jnp.argsort(hypotheses.scores == -jnp.inf, axis=1, stable=True)
        return gather_beams(hypotheses, missing_last[:, : self.n_best])

    def _penalty(self, lengths: Array) -> Array:
        if self.rules:
            return lengths.astype(jnp.float32) ** self.rules.length_penalty
        return length_penalty(lengths, self.alpha)

    def _allowed(self, vocab: int) -> Bool[np.ndarray, " vocab"]:
        ids = np.arange(vocab)
        return (ids < (self.vocab_size or vocab)) & ~np.isin(ids, list(self.banned_ids))

    def _processed(self, logits: Array, state: BeamState) -> Float[Array, "batch beams vocab"]:
        """What each token would add to each beam's log-probability: -inf if it is ruled out, and 0 if it is forced."""
        ids = np.arange(logits.shape[-1])
        allowed = self._allowed(len(ids))
        in_softmax = ids < (self.rules.softmax_size or len(ids)) if self.rules else allowed
        logits = jnp.where(in_softmax, logits, -jnp.inf)
        is_too_early = (state.lengths < self.min_length)[:, None, None] & np.isin(ids, self.end_ids)
        is_banned = ~allowed | is_too_early
        # As in transformers, a repetition penalty acts on the logits in greedy decoding, and on log-probabilities here.
        if self.beams == 1:
            log_probs = jax.nn.log_softmax(self._constrained(jnp.where(is_banned, -jnp.inf, logits), state))
        else:
            log_probs = self._constrained(jnp.where(is_banned, -jnp.inf, jax.nn.log_softmax(logits)), state)
        forced = self._forced_now(state)[:, None, None]
        return jnp.where(forced == NO_TOKEN, log_probs, jnp.where(ids == forced, 0, -jnp.inf))

    def _constrained(self, scores: Float[Array, "batch beams vocab"], state: BeamState) -> Array:
        if not self.constraints:
            return scores
        assert state.first_tokens is not None
        apply_to_each_beam = jax.vmap(self.constraints.apply, in_axes=(1, None, 1, None, None), out_axes=1)
        return apply_to_each_beam(scores, state.first_tokens[:, None], state.tokens, state.lengths, self.end_ids)

    def _forced_now(self, state: BeamState) -> Int[Array, " batch"]:
        """The token that each row must take next, or `NO_TOKEN`."""
        forced = jnp.full_like(state.lengths, NO_TOKEN)
        if state.forced is not None:
            forced = forced_token(state.forced, state.lengths)
        if self.forced_first_id is not None:
            forced = jnp.where(state.lengths == 0, self.forced_first_id, forced)
        if self.rules and self.rules.forces_end:
            forced = jnp.where(state.lengths + 1 >= state.limits, self.end_id, forced)
        return forced

    def _restrict(self, logits: Array, lengths: Array) -> tuple[Array, Bool[np.ndarray, " vocab"]]:
        """The logits with any forced first token in force, and the tokens that a hypothesis may hold."""
        ids = np.arange(logits.shape[-1])
        allowed = self._allowed(len(ids))
        if self.forced_first_id is None:
            return logits, allowed
        forced = ids == self.forced_first_id
        allowed_now = jnp.where(lengths[:, None, None] == 0, forced, allowed)
        return jnp.where(allowed_now, logits, -jnp.inf), allowed | forced

    def _is_decided(self, finished: Hypotheses, log_probs: Array, lengths: Array, limits: Array) -> Array:
        """Whether no live beam of a row can still beat its finished hypotheses."""
        worst_finished = finished.scores[:, self._awaited - 1]
        stops_early = self.rules is not None and self.rules.early_stopping is True
        if self.beams == 1 or stops_early:  # greedy decoding stops at its first end token
            return worst_finished > -jnp.inf
        if self.rules:
            looks_ahead = self.rules.early_stopping == "never" and self.rules.length_penalty > 0
            longest = limits if looks_ahead else lengths
        else:  # a log-probability only falls, so the longest length allowed bounds what a live beam can still score
            longest = limits if self.lookahead is None else jnp.minimum(limits, lengths + self.lookahead)
        best_possible = log_probs[:, 0] / self._penalty(longest)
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
