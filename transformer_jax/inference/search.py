"""Beam search over sources of any length, in the few pools that are worth compiling."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.decoding.beam import BeamSearch, State
from transformer_jax.inference.checks import require_finite
from transformer_jax.inference.pool import FEW_BEAMS, Pool, Queue, shape_for, sizing, with_free_rows
from transformer_jax.inference.shapes import bucket, padded
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.models import EncoderDecoder, ModelConfig
from transformer_jax.parallel import sharding
from transformer_jax.tokenizers.base import Tokenizer

NARROW_WIDTHS = sorted(base << doublings for base in (16, 24) for doublings in range(12))
# Once this share of a sample has outgrown its pools, the rest had better wait for roomy ones.
MOST_OUTGROWN, FAIR_SAMPLE = 0.1, 200


@dataclasses.dataclass(frozen=True)
class _Beams(Pool):
    search: BeamSearch

    def start(self, variables: PyTree, *inputs: Array) -> State:
        source, lengths, limits = inputs
        segment_ids = (jnp.arange(self.width) < lengths[:, None]).astype(jnp.int32)
        cache = EncoderDecoder(self.config).apply(
            variables, source, segment_ids, self.search.beams, self.steps, method="start"
        )
        return self.search.start(jnp.full(len(source), self.config.start_token), cache, self.steps, limits)


def translate_ids(
    config: ModelConfig, variables: PyTree, tokenizer: Tokenizer, decode: DecodeConfig, sources: dict[int, list[int]]
) -> dict[int, list[int]]:
    """The best hypothesis for each source."""
    search = BeamSearch(
        tokenizer.end_id,
        decode.beams,
        decode.alpha,
        follow=KVCache.follow,
        lookahead=decode.lookahead,
        banned=tokenizer.banned_ids,
        vocabulary=tokenizer.vocab_size,
        other_end_ids=frozenset(tokenizer.end_ids) - {tokenizer.end_id},
        forced_first_id=tokenizer.generation.get("forced_bos_token_id"),
    )
    limits = {index: min(len(ids) + decode.extra_length, config.max_length) for index, ids in sources.items()}
    found: dict[int, list[int]] = {}
    for roomy in False, True:  # the few sentences that outgrow their pool start again
        if left := {index: ids for index, ids in sources.items() if index not in found}:
            pools = _pools(config, search, np.array(list(map(len, left.values()))), decode.extra_length, roomy)
            found |= _search(pools, variables, left, limits)
    return found


def _pools(
    config: ModelConfig, search: BeamSearch, lengths: Int[np.ndarray, " sources"], extra: int, roomy: bool
) -> list[_Beams]:
    """Every step reads the whole cache, so unless they must be `roomy`, only the first fits every output allowed."""
    worth = sizing().compilation * sharding.row_shards() / (search.beams * config.decoder_layers * config.width)
    # The last beams give up about this many steps after the best one ends: later, the more that length is rewarded.
    horizon = extra if search.lookahead is None else min(extra, search.lookahead)
    overrun, widest = round(horizon * min(search.alpha**2 / 4, 1)), bucket(int(lengths.max()), config.max_length)
    widths, pools = _widths(lengths, overrun, max(1, FEW_BEAMS // search.beams), widest, worth), list[_Beams]()
    for width, narrower in itertools.pairwise([*widths, 0]):
        steps = min(width + extra, config.max_length)
        steps = min(steps, _usual_steps(width, overrun)) if pools and not roomy else steps
        sources = int((lengths > narrower).sum())  # up to and with this pool's own
        pools.append(_Beams(config, *shape_for(config, sources, search.beams, width, steps), search))
    return pools


def _usual_steps(width: int, overrun: int) -> int:
    """Enough for nearly all sources of up to `width` tokens."""
    return width * 5 // 4 + 2 * overrun + 4


def _widths(lengths: Int[np.ndarray, " sources"], overrun: int, few_rows: int, widest: int, worth: float) -> list[int]:
    """Widest first. Each step of a row costs its pool's width, and each further pool must save `worth`."""

    def cost(*widths: int) -> int:
        total = 0
        for narrower, width in itertools.pairwise([0, *sorted(widths)]):
            steps = lengths[(narrower < lengths) & (lengths <= width)] + overrun
            total += width * max(steps.sum(), min(len(steps), few_rows) * steps.max(initial=0))  # idle rows count too
        return total

    chosen = [widest]
    while True:
        best = min(NARROW_WIDTHS, key=lambda width: cost(*chosen, width))
        if cost(*chosen) - cost(*chosen, best) <= worth:
            return sorted(chosen, reverse=True)
        chosen.append(best)


def _search(
    pools: Sequence[_Beams], variables: PyTree, sources: dict[int, list[int]], limits: dict[int, int]
) -> Iterator[tuple[int, list[int]]]:
    """Yields each source's index and hypothesis, unless it needs more steps than its pool has.

    The longest go first, in the widest pool. The search moves on to a narrower one as soon as all its sources fit
    there, so rows stand idle only at the very end, beside the shortest sentences.
    """

    def inputs(pool: Pool, indices: list[int]) -> tuple[np.ndarray, ...]:
        tokens, lengths = padded([sources[index] for index in indices], len(indices), pool.width)
        return tokens, lengths, np.array([limits[index] for index in indices], np.int32)

    queue = Queue(sorted(sources, key=lambda index: -len(sources[index])), inputs)
    pool, state, outgrown = pools[0], None, 0
    while queue.waiting or queue.working:
        state, results = _advance(pool, variables, *queue.fill(pool, variables, state))
        done, steps, tokens, lengths, scores = jax.device_get(results)
        for row, index in queue.release(done):
            require_finite(scores[row])
            if steps[row] >= pool.steps and pool.steps < limits[index]:
                outgrown += 1
            else:
                yield index, tokens[row, : lengths[row]].tolist()
        if outgrown > MOST_OUTGROWN * max(len(sources) - len(queue.waiting), FAIR_SAMPLE):
            queue.waiting.clear()
        if queue.waiting:
            longest = max(len(sources[index]) for index in (queue.waiting[-1], *queue.working.values()))
            narrowest = [p for p in pools if p.width >= longest][-1]
            if narrowest != pool:
                pool, state = narrowest, _move(narrowest, state)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(pool: _Beams, variables: PyTree, state: State, until_done: Array) -> tuple[State, Any]:
    step: Any = functools.partial(EncoderDecoder(pool.config).apply, variables, method="step")
    state = pool.search.advance(step, state, until_done)
    best = pool.search.best(state)
    scores = jnp.where(jnp.isnan(state.log_probs[:, 0]), jnp.nan, best.scores[:, 0])
    results = state.done, state.length, best.tokens[:, 0], best.lengths[:, 0], scores
    return sharding.constrain_decoding(state), sharding.replicate(results)


@functools.partial(jax.jit, static_argnums=0)
def _move(pool: _Beams, state: State) -> State:
    """The same searches in a pool that is narrower, with no more steps and no fewer rows."""
    state = state._replace(
        done=state.done | (state.length >= pool.steps),  # waiting for the few long ones could take for ever
        tokens=state.tokens[..., : pool.steps],
        finished=state.finished._replace(tokens=state.finished.tokens[..., : pool.steps]),
        cache=state.cache.shrink(pool.steps, pool.width),
    )
    return with_free_rows(state, pool.rows)
