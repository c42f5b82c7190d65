"""How the engine runs a module: with our KV cache, with a cache of the module's own, or with none."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int, PyTree

from transformer_jax.decoding.beam import gather_beams
from transformer_jax.layers.kv_cache import KVCache

Tokens = Int[Array, "rows length"]  # padded at the end
Lengths = Int[Array, " rows"]


class Started(NamedTuple):
    """Rows whose inputs have been read. A prompt's prefill gives logits, and a source's encoding a start token."""

    cache: PyTree
    logits: Float[Array, "rows vocab"] | None = None
    start_tokens: Int[Array, " rows"] | None = None


@dataclasses.dataclass(frozen=True)
class Runner(abc.ABC):
    """A module, as the engine calls it. Equal runners share their compiled programs."""

    module: nn.Module
    max_length: int
    start_token: int | None = None  # a translator's first input to its decoder; None for a language model

    @property
    def reads_source(self) -> bool:
        """Whether a request's tokens are a source to encode. Otherwise they are a prompt to continue."""
        return self.start_token is not None

    @property
    def can_shrink(self) -> bool:
        """Whether running rows can move to a smaller cache."""
        return False

    @property
    def keeps_all_logits(self) -> bool:
        """Whether a step computes logits for the whole text so far."""
        return False

    def start(self, variables: PyTree, tokens: Tokens, lengths: Lengths, beams: int, steps: int) -> Started:
        """Reads an input in each row, into a cache with room for `steps` more tokens in each beam."""
        if self.start_token is None:
            logits, cache = self.prefill(variables, tokens, lengths, beams, steps)
            return Started(cache, logits=logits)
        cache = self.encode(variables, tokens, _segment_ids(tokens, lengths), beams, steps)
        return Started(cache, start_tokens=jnp.full(len(tokens), self.start_token, jnp.int32))

    @abc.abstractmethod
    def prefill(self, variables: PyTree, tokens: Tokens, lengths: Lengths, beams: int, steps: int) -> Any:
        """The logits that follow each prompt, and the cache."""

    @abc.abstractmethod
    def encode(self, variables: PyTree, source: Tokens, segment_ids: Tokens, beams: int, steps: int) -> PyTree:
        """The cache for translating each source."""

    @abc.abstractmethod
    def step(self, variables: PyTree, tokens: Int[Array, "rows beams"], cache: PyTree) -> Any:
        """The logits after one more token in each beam, and the next cache."""

    @abc.abstractmethod
    def follow(self, cache: PyTree, parents: Int[Array, "rows beams"]) -> PyTree:
        """The cache after each beam is replaced by a child of `parents`."""

    @abc.abstractmethod
    def replace_rows(self, cache: PyTree, rows: Int[Array, " n"], new: PyTree) -> PyTree:
        """The cache with all the rows of `new` in place of `rows`."""

    def shrink(self, cache: PyTree, steps: int, input_length: int) -> PyTree:
        """The cache with room for only so many steps and so long an input, if the runner `can_shrink`."""
        return cache.shrink(steps, input_length)


class KVCacheRunner(Runner):
    """Runs a module whose cache is our `KVCache`, which all beams of a row share."""

    @property
    def can_shrink(self) -> bool:
        return self.reads_source

    def prefill(self, variables: PyTree, tokens: Tokens, lengths: Lengths, beams: int, steps: int) -> Any:
        # A step claims a slot for each beam, so the ring of slots must be a whole number of steps long.
        tokens = jnp.pad(tokens, ((0, 0), (0, -tokens.shape[1] % beams)))
        prefilled: Any = self.module.apply(variables, tokens, lengths, steps * beams, method="prefill")
        logits, cache = prefilled
        if beams == 1:
            return logits, cache
        if cache.window_ring:
            raise ValueError("beam search from a prompt needs a model without windowed layers")
        return logits, cache._replace(ring=cache.ring._replace(visible=jnp.repeat(cache.ring.visible, beams, axis=1)))

    def encode(self, variables: PyTree, source: Tokens, segment_ids: Tokens, beams: int, steps: int) -> PyTree:
        return self.module.apply(variables, source, segment_ids, beams, steps, method="start")

    def step(self, variables: PyTree, tokens: Array, cache: KVCache) -> Any:
        return self.module.apply(variables, tokens, cache, method="step")

    def follow(self, cache: KVCache, parents: Array) -> KVCache:
        return cache.follow(parents)

    def replace_rows(self, cache: KVCache, rows: Array, new: KVCache) -> KVCache:
        return cache.replace_rows(rows, new)


class PytreeCacheRunner(Runner):
    """Runs a module whose cache is any pytree of arrays with the rows first, such as a recurrent network's state.

    The module only ever sees one beam: each of ours is a row to it. Between steps, every array is `[rows, beams, ...]`.
    """

    def prefill(self, variables: PyTree, tokens: Tokens, lengths: Lengths, beams: int, steps: int) -> Any:
        logits, cache = self._prefill_one_beam(variables, tokens, lengths, steps)
        return logits, _repeat_for_beams(cache, beams)

    def encode(self, variables: PyTree, source: Tokens, segment_ids: Tokens, beams: int, steps: int) -> PyTree:
        return _repeat_for_beams(self._encode_one_beam(variables, source, segment_ids, steps), beams)

    def step(self, variables: PyTree, tokens: Array, cache: PyTree) -> Any:
        rows, beams = tokens.shape
        cache = jax.tree.map(lambda x: x.reshape(rows * beams, *x.shape[2:]), cache)
        logits, cache = self._step_one_beam(variables, tokens.reshape(rows * beams, 1), cache)
        cache = jax.tree.map(lambda x: x.reshape(rows, beams, *x.shape[1:]), cache)
        return logits.reshape(rows, beams, -1), cache

    def follow(self, cache: PyTree, parents: Array) -> PyTree:
        return gather_beams(cache, parents)

    def replace_rows(self, cache: PyTree, rows: Array, new: PyTree) -> PyTree:
        return set_rows(cache, rows, new)

    def _prefill_one_beam(self, variables: PyTree, tokens: Tokens, lengths: Lengths, steps: int) -> Any:
        return self.module.apply(variables, tokens, lengths, steps, method="prefill")

    def _encode_one_beam(self, variables: PyTree, source: Tokens, segment_ids: Tokens, steps: int) -> PyTree:
        return self.module.apply(variables, source, segment_ids, 1, steps, method="start")

    def _step_one_beam(self, variables: PyTree, tokens: Int[Array, "rows 1"], cache: PyTree) -> Any:
        return self.module.apply(variables, tokens, cache, method="step")


class TextSoFar(NamedTuple):
    """What stands in for a cache when there is none."""

    tokens: Tokens
    lengths: Lengths
    source: Tokens | None = None
    source_segment_ids: Tokens | None = None


class UncachedRunner(PytreeCacheRunner):
    """Runs any module, by calling it again on the whole text so far."""

    @property
    def keeps_all_logits(self) -> bool:
        return True

    def _prefill_one_beam(self, variables: PyTree, tokens: Tokens, lengths: Lengths, steps: int) -> Any:
        padding = min(steps, self.max_length - tokens.shape[1])
        text = TextSoFar(jnp.pad(tokens, ((0, 0), (0, padding))), lengths)
        return self._next_logits(variables, text), text

    def _encode_one_beam(self, variables: PyTree, source: Tokens, segment_ids: Tokens, steps: int) -> TextSoFar:
        rows = len(source)
        return TextSoFar(jnp.zeros((rows, steps), jnp.int32), jnp.zeros(rows, jnp.int32), source, segment_ids)

    def _step_one_beam(self, variables: PyTree, tokens: Array, cache: TextSoFar) -> Any:
        is_new_position = jnp.arange(cache.tokens.shape[1]) == cache.lengths[:, None]
        text = cache._replace(tokens=jnp.where(is_new_position, tokens, cache.tokens), lengths=cache.lengths + 1)
        return self._next_logits(variables, text)[:, None], text

    def _next_logits(self, variables: PyTree, text: TextSoFar) -> Float[Array, "rows vocab"]:
        segment_ids = _segment_ids(text.tokens, text.lengths)
        inputs: dict[str, Any]
        if text.source is None:
            inputs = {"tokens": text.tokens, "segment_ids": segment_ids}
        else:
            inputs = {
                "source": text.source,
                "target": text.tokens,
                "source_segment_ids": text.source_segment_ids,
                "target_segment_ids": segment_ids,
            }
        logits: Any = self.module.apply(variables, **inputs, dropout_seeds=None)
        return logits[jnp.arange(len(logits)), text.lengths - 1]


def set_rows(tree: PyTree, rows: Int[Array, " n"], new: PyTree) -> PyTree:
    """Puts all the rows of `new` in place of `rows`, in every array."""
    return jax.tree.map(lambda old_array, new_array: old_array.at[rows].set(new_array), tree, new)


def _repeat_for_beams(cache: PyTree, beams: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.repeat(x[:, None], beams, axis=1), cache)


def _segment_ids(tokens: Tokens, lengths: Lengths) -> Tokens:
    return (jnp.arange(tokens.shape[1]) < lengths[:, None]).astype(jnp.int32)
