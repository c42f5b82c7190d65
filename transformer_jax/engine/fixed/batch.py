"""A batch that rows enter and leave whole, with their caches.

A batch changes its shape by handing each row to a new one. So the programs that move rows grow in number with the
shapes, and not with the pairs of shapes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from transformer_jax.engine.batch import DeviceBatch, Program
from transformer_jax.engine.fixed.reading import TopTokens, empty_cache
from transformer_jax.engine.fixed.shapes import Shape
from transformer_jax.engine.planning import BatchShape
from transformer_jax.engine.runners import set_rows
from transformer_jax.engine.strategies import State
from transformer_jax.layers.kv_cache import KeyValues, KVCache, Ring
from transformer_jax.parallel import sharding


class FixedBatch(DeviceBatch):
    """A batch of one of the fixed shapes, on the mesh in force. `lengths` are all that a row's cache may have."""

    def __init__(self, program: Program, variables: PyTree, size: Shape, lengths: Sequence[int]) -> None:
        shape = BatchShape(rows=size.rows, refill_rows=1, input_length=size.length, steps=size.length)
        super().__init__(program, variables, shape)
        self.size = size
        self._lengths = lengths

    def put(self, row: int, state: State, length: int) -> None:
        """Replaces a row by the state of one row, whose cache has that `length`."""
        here, there = self._lengths.index(length), self._lengths.index(self.size.length)
        direction = 1 if there > here else -1
        for index in range(here, there, direction):  # only neighbouring lengths have a program
            cache = _with_length(self._program, self._lengths[index + direction], self._variables, state.cache)
            state = state._replace(cache=cache)
        if self._state is None:
            self._state = _blank(self.size.rows, state)
        self._state = _put(self._state, np.array([row], np.int32), state)

    def take(self, row: int) -> State:
        """A copy of one row."""
        return _take(self._state, np.int32(row))

    def top_tokens(self) -> TopTokens:
        """Each row's likeliest next tokens, under sampling, as NumPy arrays."""
        return jax.device_get(_top_tokens(self._state.logits, self._state.log_totals))


@functools.partial(jax.jit, static_argnums=0)
def _blank(rows: int, one_row: State) -> State:
    blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]) if x.ndim else (), x.dtype), one_row)
    return sharding.constrain_decoding(blank)


@jax.jit
def _take(state: State, row: Int[Array, ""]) -> State:
    one_row = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1) if x.ndim else x, state)
    return sharding.constrain_decoding(one_row)


@functools.partial(jax.jit, donate_argnums=0)
def _put(state: State, rows: Int[Array, " 1"], new: State) -> State:
    def replace(old: KVCache, new: KVCache) -> KVCache:
        # `replace_rows` takes a row with a source to be at its start, and would leave its keys behind.
        cache = old._replace(memory=None).replace_rows(rows, new._replace(memory=None))
        return cache._replace(memory=set_rows(old.memory, rows, new.memory))

    cache = _map_caches(replace, state.cache, new.cache)
    state = set_rows(state._replace(cache=None), rows, new._replace(cache=None))
    return sharding.constrain_decoding(state._replace(cache=cache))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_length(program: Program, length: int, variables: PyTree, cache: PyTree) -> PyTree:
    shapes = jax.eval_shape(empty_cache, program, length, variables)
    return sharding.constrain_decoding(_map_caches(_resized, cache, shapes))


def _resized(cache: KVCache, shapes: KVCache) -> KVCache:
    """The cache in other shapes. Its tokens lie just before each ring's next slot, so those slots are kept."""

    def newest(ring: Ring, slots: int) -> Int[Array, " slots"]:
        return (ring.next_slot + jnp.arange(-slots, 0)) % ring.slots

    def resized_ring(ring: Ring, slots: int) -> Ring:
        kept = newest(ring, slots)
        is_no_repeat = jnp.arange(-slots, 0) >= -ring.slots
        return Ring(ring.visible[:, :, kept] & is_no_repeat, ring.positions[:, kept], jnp.zeros_like(ring.next_slot))

    def resized_layer(layer: KeyValues, shape: KeyValues) -> KeyValues:
        kept = newest(cache.ring_of(layer), shape.keys.shape[2])
        return jax.tree.map(lambda x: x[:, :, kept], layer)

    def cut_or_padded(x: Array, shape: jax.ShapeDtypeStruct) -> Array:
        widths = [(0, new - old, 0) for old, new in zip(x.shape, shape.shape, strict=True)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)

    return KVCache(
        layers=tuple(map(resized_layer, cache.layers, shapes.layers)),
        ring=resized_ring(cache.ring, shapes.ring.slots),
        window_ring=shapes.window_ring and resized_ring(cache.window_ring or cache.ring, shapes.window_ring.slots),
        position=cache.position,
        memory=jax.tree.map(cut_or_padded, cache.memory, shapes.memory),
        memory_visible=jax.tree.map(cut_or_padded, cache.memory_visible, shapes.memory_visible),
    )


def _map_caches(change: Callable[[KVCache, KVCache], KVCache], cache: PyTree, other: PyTree) -> Any:
    """An ensemble has a cache for each member."""
    return jax.tree.map(change, cache, other, is_leaf=lambda node: isinstance(node, KVCache))


@jax.jit
def _top_tokens(logits: Float[Array, "rows vocab"], log_totals: Float[Array, " rows"]) -> TopTokens:
    return sharding.replicate(TopTokens.of(logits, log_totals))
