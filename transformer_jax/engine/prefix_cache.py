"""The KV cache of one text, kept so that a later text that starts alike reads only its new tokens.

    kept    SYSTEM question 1  reply 1
    next    SYSTEM question 1  reply 1  question 2
    read                                ^^^^^^^^^^

New tokens are read in chunks of a fixed length, so one compiled program serves every turn of a conversation.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int, PyTree

from transformer_jax.layers.kv_cache import KeyValues, KVCache
from transformer_jax.parallel import sharding
from transformer_jax.tokenizers.base import common_length
from transformer_jax.weights.padding import unpadded

# Tokens that are read at once. A chunk costs the same however full it is, and on a CPU that cost grows with its length.
SHORT_CHUNK = 64
LONG_CHUNK = 512


class _Kept(NamedTuple):
    """A text and its KV cache, which is the same in every row."""

    tokens: list[int]
    cache: KVCache

    def usable_length(self, tokens: Sequence[int]) -> int:
        """How many of those tokens need not be read again. The last always must, as its logits are not kept."""
        length = common_length(self.tokens, tokens[:-1])
        window_ring = self.cache.window_ring
        has_lost_keys = window_ring is not None and len(self.tokens) > window_ring.slots
        return 0 if has_lost_keys and length < len(self.tokens) - 1 else length


class PrefixCache:
    """Keeps the KV cache of the latest text of a `DecoderOnly` and its weights."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []

    def read(
        self, module: nn.Module, variables: PyTree, tokens: Sequence[int], slots: int
    ) -> tuple[Float[Array, "rows vocab"], KVCache]:
        """The logits after `tokens`, and their cache with `slots` slots, on the mesh in force.

        The cache is the caller's to use up, so nothing is kept of it until `keep`.
        """
        candidates, self._kept = self._kept, []
        best = max(candidates, key=lambda kept: kept.usable_length(tokens), default=None)
        done = best.usable_length(tokens) if best else 0
        rows = sharding.row_shards()
        if best and done:
            cache = best.cache
            if cache.ring.slots != slots:
                cache = _resized(module, slots, variables, cache, np.full(rows, done, np.int32))
        else:
            cache = _empty(module, slots, rows, variables)
        del candidates, best  # which frees the caches that are not needed

        for length in _chunk_lengths(len(tokens) - done, slots):
            new = tokens[done : done + length]
            chunk = np.zeros((rows, length), np.int32)
            chunk[:, : len(new)] = new
            logits, cache = _extend(module, variables, cache, np.int32(done), chunk, np.int32(len(new)))
            done += len(new)

        # A windowed layer cannot go back. A template may rewrite the reply, as by trimming it, but rarely the prompt.
        if cache.window_ring:
            self._kept = [_Kept(list(tokens), jax.tree.map(jnp.copy, cache))]
        return logits, cache

    def clear(self) -> None:
        self._kept = []

    def keep(self, tokens: Sequence[int], cache: KVCache) -> None:
        """Takes back the cache from `read`, which now holds `tokens`."""
        self._kept = [*self._kept[:1], _Kept(list(tokens), cache)]


def short_chunk_length(slots: int) -> int:
    """The fewest tokens that are worth reading at once."""
    return min(SHORT_CHUNK if jax.default_backend() == "cpu" else LONG_CHUNK, slots)


def _chunk_lengths(tokens: int, slots: int) -> list[int]:
    """The chunks in which to read that many tokens. Only a long text repays compiling a second length."""
    short = short_chunk_length(slots)
    long_chunks = tokens // LONG_CHUNK if tokens >= 4 * LONG_CHUNK else 0
    rest = tokens - long_chunks * LONG_CHUNK
    return [LONG_CHUNK] * long_chunks + [short] * math.ceil(rest / short)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _extend(
    module: nn.Module, variables: PyTree, cache: KVCache, start: Array, tokens: Int[Array, "rows chunk"], length: Array
) -> tuple[Array, KVCache]:
    """Reads the first `length` of the tokens, in place of all that the cache holds from `start` on."""
    rows = len(tokens)
    cache = cache.truncated(jnp.full(rows, start))
    extended: Any = module.apply(
        unpadded(variables), tokens, jnp.full(rows, length), cache, cache.ring.slots, method="extend"
    )
    return sharding.constrain_decoding(extended)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(module: nn.Module, slots: int, rows: int, variables: PyTree) -> KVCache:
    shapes = _cache_shapes(module, slots, rows, variables)
    return sharding.constrain_decoding(jax.tree.map(jnp.zeros_like, shapes))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _resized(module: nn.Module, slots: int, variables: PyTree, cache: KVCache, lengths: Int[Array, " rows"]) -> KVCache:
    """The cache of the first `lengths` tokens, with another number of slots."""
    cache = cache.truncated(lengths)
    shapes = _cache_shapes(module, slots, len(lengths), variables)

    def resized_layer(layer: KeyValues, shape: KeyValues) -> KeyValues:
        _, places = cache.ring_of(layer).newest(shape.keys.shape[2])
        return layer.take(places)

    ring, _ = cache.ring.newest(slots)
    window_ring = None
    if shapes.window_ring:
        window_ring, _ = (cache.window_ring or cache.ring).newest(shapes.window_ring.slots)
    layers = tuple(map(resized_layer, cache.layers, shapes.layers))
    return sharding.constrain_decoding(KVCache(layers, ring, window_ring, cache.position))


def _cache_shapes(module: nn.Module, slots: int, rows: int, variables: PyTree) -> KVCache:
    def prefill(variables: PyTree) -> Any:
        one_token = jnp.zeros((rows, 1), jnp.int32)
        return module.apply(unpadded(variables), one_token, jnp.ones(rows, jnp.int32), slots - 1, method="prefill")

    _, shapes = jax.eval_shape(prefill, variables)
    return shapes
