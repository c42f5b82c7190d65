"""Beam search over sentences of any length, in a pool of rows that is refilled as they finish."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.decoding.beam import BeamSearch, State
from transformer_jax.inference.shapes import Where, bucket, encode_within, padded
from transformer_jax.layers.cache import Cache
from transformer_jax.models import EncoderDecoder, ModelConfig

log = logging.getLogger(__name__)

POOL_TOKENS = {"cpu": 2**13, "accelerator": 2**15}  # rows x beams x source width
REFILLS = 4  # the pool takes new sentences once this fraction of it is free


@dataclasses.dataclass(frozen=True)
class _Pool:
    """Everything that decides what gets compiled."""

    config: ModelConfig
    search: BeamSearch
    banned: tuple[int, ...]
    known_tokens: int
    rows: int
    width: int
    steps: int

    @property
    def group(self) -> int:
        return self.rows // REFILLS if self.rows > 8 else self.rows

    def start(self, variables: PyTree, source: Array, lengths: Array, limits: Array) -> State:
        segment_ids = (jnp.arange(self.width) < lengths[:, None]).astype(jnp.int32)
        cache = EncoderDecoder(self.config).apply(
            variables, source, segment_ids, self.search.beams, self.steps, method="start"
        )
        return self.search.start(jnp.full(len(source), self.config.start_token), cache, self.steps, limits)

    def empty(self, variables: PyTree) -> State:
        sizes = np.zeros(self.group, np.int32)
        state = jax.eval_shape(_start, self, variables, np.zeros((self.group, self.width), np.int32), sizes, sizes)
        state = jax.tree.map(lambda x: np.zeros((self.rows, *x.shape[1:]), x.dtype), state)
        return jax.device_put(state._replace(done=np.ones(self.rows, bool)), jax.local_devices()[0])


_start = jax.jit(_Pool.start, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _refill(pool: _Pool, variables: PyTree, state: State, rows: Array, *sentences: Array) -> State:
    """New sentences take over `rows`. They start with no slot visible, so the ring's old keys can stay."""

    def without_ring(s: State) -> State:
        return s._replace(cache=s.cache._replace(layers=(), next_slot=None))

    new = _start(pool, variables, *sentences)
    merged = jax.tree.map(lambda old, new: old.at[rows].set(new), without_ring(state), without_ring(new))
    return merged._replace(cache=merged.cache._replace(layers=state.cache.layers, next_slot=state.cache.next_slot))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(pool: _Pool, variables: PyTree, state: State, until_done: Array) -> tuple[State, Any]:
    ids = np.arange(pool.config.vocab_size)
    allowed = (ids < pool.known_tokens) & ~np.isin(ids, pool.banned)

    def step(tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        result: Any = EncoderDecoder(pool.config).apply(variables, tokens, cache, method="step")
        return jnp.where(allowed, result[0], -jnp.inf), result[1]

    state = pool.search.advance(step, state, until_done)
    return state, pool.search.best(state)


def _search(
    pool: _Pool, variables: PyTree, sources: dict[int, list[int]], extra: int
) -> Iterator[tuple[int, list[int]]]:
    """The best hypothesis for each source, as they finish. The longest go first, so that the pool ends together."""
    waiting = sorted(sources, key=lambda index: len(sources[index]), reverse=True)
    state, working = pool.empty(variables), dict[int, int]()
    while waiting or working:
        while waiting and len(working) + pool.group <= pool.rows:
            rows = [row for row in range(pool.rows) if row not in working][: pool.group]
            taken, waiting = waiting[: pool.group], waiting[pool.group :]
            tokens, lengths = padded([sources[index] for index in taken], pool.group, pool.width)
            limits = np.where(lengths > 0, lengths + extra, 0).astype(np.int32)
            state = _refill(pool, variables, state, np.array(rows, np.int32), tokens, lengths, limits)
            working |= zip(rows, taken, strict=False)
        state, best = _advance(pool, variables, state, np.int32(pool.group if waiting else pool.rows))
        done, best = jax.device_get((state.done, best))
        for row in [row for row in working if done[row]]:
            yield working.pop(row), best.tokens[row, 0, : best.lengths[row, 0]].tolist()


def _pool_rows(sentences: int, width: int, beams: int) -> int:
    most = POOL_TOKENS["cpu" if jax.default_backend() == "cpu" else "accelerator"] // (width * beams)
    most = most // REFILLS * REFILLS or 1
    return 1 if sentences == 1 else min(8, most) if sentences <= 24 else most


def translate_ids(
    config: ModelConfig, variables: PyTree, tokenizer: Tokenizer, decode: DecodeConfig, sources: dict[int, list[int]]
) -> dict[int, list[int]]:
    end = tokenizer.end_id
    search = BeamSearch(end, decode.beams, decode.alpha, follow=Cache.follow)
    banned = tuple(sorted(tokenizer.special_ids - {end}))

    def width_of(index: int) -> int:
        return bucket(len(sources[index]), config.max_length)

    found: dict[int, list[int]] = {}
    for width, indices in itertools.groupby(sorted(sources, key=width_of), key=width_of):
        group = {index: sources[index] for index in indices}
        rows, steps = _pool_rows(len(group), width, decode.beams), min(width + decode.extra_length, config.max_length)
        pool = _Pool(config, search, banned, tokenizer.vocab_size, rows, width, steps)
        found |= _search(pool, variables, group, decode.extra_length)
    return found


def translate(
    config: ModelConfig,
    variables: PyTree,
    tokenizer: Tokenizer,
    decode: DecodeConfig,
    lines: Sequence[str],
    prefix: str,
    where: Where,
    warn: bool = True,
) -> list[str]:
    """One line out for each line in. A blank one stays blank."""
    texts = [prefix + line.strip() if line.strip() else "" for line in lines]
    encoded = encode_within(tokenizer, texts, config.max_length - 1, where)
    sources = {i: [*ids, tokenizer.end_id] for i, ids in enumerate(encoded) if texts[i]}
    found = translate_ids(config, variables, tokenizer, decode, sources)
    if warn and (cut := sorted(i for i, ids in found.items() if ids[-1] != tokenizer.end_id)):
        more = f" (and {len(cut) - 1} more)" if len(cut) > 1 else ""
        log.warning(f"{where(cut[0])}{more}: the translation had not ended at its length limit, and stops there")
    outputs = tokenizer.decode([found.get(i, []) for i in range(len(lines))])
    return [" ".join(text.splitlines()).strip() for text in outputs]
