"""The KV cache: the keys and values that a decoder keeps from one decoding step to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.kernels import xla_hints
from transformer_jax.kernels.int8 import rounded
from transformer_jax.parallel.sharding import split_like

KV_COLLECTION = "kv_cache"  # the Flax collection through which an attention layer gives its keys and values back


class KeyValues(NamedTuple):
    """Projected keys and values. Heads come first, so that a decoding step reads a cache without transposing it."""

    keys: Float[Array, "batch kv_heads length head_dim"]
    values: Float[Array, "batch kv_heads length head_dim"]
    # With scales, the keys and values are 8-bit integers.
    key_scales: Float[Array, "batch kv_heads length 1"] | None = None
    value_scales: Float[Array, "batch kv_heads length 1"] | None = None

    @property
    def is_int8(self) -> bool:
        return self.key_scales is not None

    def as_type(self, dtype: DTypeLike) -> "KeyValues":
        """These floating-point keys and values in another type, which may be int8."""
        if dtype != jnp.int8:
            return KeyValues(self.keys.astype(dtype), self.values.astype(dtype))
        keys, key_scales = rounded(self.keys)
        values, value_scales = rounded(self.values)
        return KeyValues(keys, values, key_scales, value_scales)

    def write(self, new: "KeyValues", slot: Array | int) -> "KeyValues":
        """These keys and values, with `new` in place of those from `slot` on."""

        def write(old: Array, new: Array) -> Array:
            # Each repeat of the write would be made in a copy of the whole cache.
            return xla_hints.computed_once(_overwrite(old, new, slot, axis=2))

        return jax.tree.map(write, self, new.as_type(self.keys.dtype))

    def take(self, places: Int[Array, "batch slots"]) -> "KeyValues":
        """Each row's keys and values at its `places`."""
        return jax.tree.map(lambda x: jax.vmap(lambda row, kept: row[:, kept])(x, places), self)


class LayerCache(NamedTuple):
    """One layer's part of the KV cache, and the slot for its next keys and values."""

    stored: KeyValues | None = None  # None while a prompt is read, as nothing comes before it
    slot: Int[Array, ""] | None = None  # None puts them after all that are stored

    def extended(self, new: KeyValues) -> KeyValues:
        """All the keys and values that the layer now attends to."""
        if self.stored is None:
            return new
        if self.slot is None:
            return jax.tree.map(lambda a, b: jnp.concatenate([a.astype(b.dtype), b], axis=2), self.stored, new)
        return self.stored.write(new, self.slot)


class Ring(NamedTuple):
    """A ring buffer's record of what is in each slot of a KV cache. After its last slot comes the first again.

    All beams of a row share it, and keys never move. Each step writes one slot for each beam, and `visible` says which
    slots are a beam's ancestors. Here, two beams both descend from the first beam of step 1:

        slot       0  1 | 2  3 | 4  5
        step       1    | 2    | free
        beam 0     x  . | x  . | .  .
        beam 1     x  . | .  x | .  .
    """

    visible: Bool[Array, "batch beams slots"]
    positions: Int[Array, "batch slots"]  # of each slot's token, in its text
    next_slot: Int[Array, ""]

    @classmethod
    def empty(cls, batch: int, beams: int, steps: int) -> "Ring":
        slots = steps * beams
        return cls(jnp.zeros((batch, beams, slots), bool), jnp.zeros((batch, slots), jnp.int32), jnp.int32(0))

    @property
    def slots(self) -> int:
        return self.visible.shape[2]

    def is_full(self) -> Bool[Array, " batch"]:
        """Whether the next step would overwrite keys that a row still sees."""
        beams = self.visible.shape[1]
        return lax.dynamic_slice_in_dim(self.visible, self.next_slot, beams, axis=2).any((1, 2))

    def claim_slots(self, position: Int[Array, " batch"]) -> "Ring":
        """The ring in which each beam has a slot for a token at `position`, from this one's `next_slot` on."""
        batch, beams, slots = self.visible.shape
        sees_own_slot = jnp.broadcast_to(jnp.eye(beams, dtype=bool), (batch, beams, beams))
        positions = jnp.broadcast_to(position[:, None], (batch, beams))
        return Ring(
            visible=_overwrite(self.visible, sees_own_slot, self.next_slot, axis=2),
            positions=_overwrite(self.positions, positions, self.next_slot, axis=1),
            next_slot=(self.next_slot + beams) % slots,
        )

    def appended(self, is_token: Bool[Array, "batch length"], positions: Int[Array, "batch length"]) -> "Ring":
        """A longer ring of one beam, with more tokens after its last slot."""
        return self._replace(
            visible=jnp.concatenate([self.visible, is_token[:, None]], axis=2),
            positions=jnp.concatenate([self.positions, positions], axis=1),
        )

    def newest(self, slots: int) -> tuple["Ring", Int[Array, "batch slots"]]:
        """A ring of one beam with each row's newest tokens, free slots first. Also gives each slot's old place."""
        visible = self.visible[:, 0]
        missing = ((0, 0), (max(slots - self.slots, 0), 0))
        oldest_first = jnp.argsort(jnp.where(visible, self.positions, -1), axis=1)
        places = jnp.pad(oldest_first, missing)[:, -slots:]
        keeps = jnp.pad(jnp.take_along_axis(visible, oldest_first, axis=1), missing)[:, -slots:]
        return Ring(keeps[:, None], jnp.take_along_axis(self.positions, places, axis=1), jnp.int32(0)), places


class KVCache(NamedTuple):
    """The KV cache of all layers. A row can be replaced while the others go on.

    A layer with full attention keeps every token, in the slots of `ring`. A windowed layer keeps only its window, in
    those of `window_ring`, if that is smaller.
    """

    layers: tuple[KeyValues, ...]
    ring: Ring
    window_ring: Ring | None
    position: Int[Array, " batch"]  # of the next token
    memory: tuple[KeyValues, ...] | None = None  # the source, projected once for each layer
    memory_visible: Bool[Array, "batch keys"] | None = None

    def ring_of(self, layer: KeyValues) -> Ring:
        """The ring that describes one of the `layers`."""
        return self.window_ring if self.window_ring and layer.keys.shape[2] == self.window_ring.slots else self.ring

    def claim_slots(self) -> "KVCache":
        """The cache in which each beam has a slot for its next token."""
        return self._map_rings(lambda ring: ring.claim_slots(self.position))._replace(position=self.position + 1)

    def follow(self, parents: Int[Array, "batch beams"]) -> "KVCache":
        """The cache after each beam is replaced by a child of `parents`."""
        return self._map_rings(
            lambda ring: ring._replace(visible=jnp.take_along_axis(ring.visible, parents[..., None], axis=1))
        )

    def truncated(self, lengths: Int[Array, " batch"]) -> "KVCache":
        """The cache of each row's first `lengths` tokens. With a `window_ring`, only the last token can be dropped."""

        def truncate(ring: Ring) -> Ring:
            return ring._replace(visible=ring.visible & (ring.positions < lengths[:, None])[:, None])

        return self._map_rings(truncate)._replace(position=lengths)

    def replace_rows(self, rows: Int[Array, " n"], new: "KVCache") -> "KVCache":
        """The cache with the rows of `new` in place of `rows`. Their slots are rotated to go on at our next ones."""

        def replace(old: Any, replacement: Any) -> Any:
            return jax.tree.map(lambda a, b: a.at[rows].set(b), old, replacement)

        def replace_in_ring(old: Ring, replacement: Ring) -> Ring:
            turn = old.next_slot - replacement.next_slot
            return old._replace(
                visible=replace(old.visible, jnp.roll(replacement.visible, turn, axis=2)),
                positions=replace(old.positions, jnp.roll(replacement.positions, turn, axis=1)),
            )

        def replace_in_layer(old: KeyValues, replacement: KeyValues) -> KeyValues:
            turn = self.ring_of(old).next_slot - new.ring_of(replacement).next_slot
            return replace(old, jax.tree.map(lambda x: jnp.roll(x, turn, axis=2), replacement))

        return KVCache(
            # A row with a source starts with no slot visible, so the old keys can stay.
            layers=self.layers if self.memory else tuple(map(replace_in_layer, self.layers, new.layers)),
            ring=replace_in_ring(self.ring, new.ring),
            window_ring=self.window_ring and new.window_ring and replace_in_ring(self.window_ring, new.window_ring),
            position=replace(self.position, new.position),
            memory=replace(self.memory, new.memory),
            memory_visible=replace(self.memory_visible, new.memory_visible),
        )

    def shrink(self, steps: int, source_length: int) -> "KVCache":
        """A smaller cache, with at most the newest `steps` tokens of each beam, and the start of the source."""
        slots = steps * self.ring.visible.shape[1]

        def newest(ring: Ring) -> Int[Array, " slots"]:
            return (ring.next_slot + jnp.arange(-min(slots, ring.slots), 0)) % ring.slots

        def shrink_ring(ring: Ring) -> Ring:
            kept = newest(ring)
            return Ring(ring.visible[:, :, kept], ring.positions[:, kept], jnp.zeros_like(ring.next_slot))

        def shrink_layer(layer: KeyValues) -> KeyValues:
            kept = newest(self.ring_of(layer))
            return jax.tree.map(lambda x: x[:, :, kept], layer)

        return KVCache(
            layers=tuple(map(shrink_layer, self.layers)),
            ring=shrink_ring(self.ring),
            window_ring=shrink_ring(self.window_ring) if self.window_ring and self.window_ring.slots < slots else None,
            position=self.position,
            memory=jax.tree.map(lambda x: x[:, :, :source_length], self.memory),
            memory_visible=jax.tree.map(lambda x: x[:, :source_length], self.memory_visible),
        )

    def _map_rings(self, change: Callable[[Ring], Ring]) -> "KVCache":
        return self._replace(ring=change(self.ring), window_ring=self.window_ring and change(self.window_ring))


def _overwrite(old: Array, new: Array, start: Array | int, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(old, split_like(new, old), start, axis)
