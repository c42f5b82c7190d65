"""The KV cache: the keys and values that a decoder keeps from one decoding step to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.kernels import xla_hints
from transformer_jax.parallel.sharding import split_like

KV_COLLECTION = "kv_cache"  # the Flax collection through which an attention layer gives its keys and values back


class KeyValues(NamedTuple):
    """Projected keys and values. Heads come first, so that a decoding step reads a cache without transposing it."""

    keys: Float[Array, "batch kv_heads length head_dim"]
    values: Float[Array, "batch kv_heads length head_dim"]

    def write(self, new: "KeyValues", slot: Array | int) -> "KeyValues":
        """These keys and values, with `new` in place of those from `slot` on."""

        def write(old: Array, new: Array) -> Array:
            # Each repeat of the write would be made in a copy of the whole cache.
            return xla_hints.computed_once(_overwrite(old, new.astype(old.dtype), slot, axis=2))

        return jax.tree.map(write, self, new)


class LayerCache(NamedTuple):
    """One layer's part of the KV cache, and the slot for its next keys and values."""

    stored: KeyValues | None = None  # None while a prompt is read, as nothing comes before it
    slot: Int[Array, ""] | None = None

    def extended(self, new: KeyValues) -> KeyValues:
        """All the keys and values that the layer now attends to."""
        if self.stored is None or self.slot is None:
            return new
        return self.stored.write(new, self.slot)


class KVCache(NamedTuple):
    """The KV cache of all layers: a ring of slots, each of which holds one token's keys and values.

    All beams of a row share the ring, and keys never move. Each step appends those of every beam, and `visible` says
    which slots are a beam's ancestors. A row can be replaced while the others go on.
    """

    layers: tuple[KeyValues, ...]
    visible: Bool[Array, "batch beams slots"]
    slot_positions: Int[Array, "batch slots"]  # the position in its text of the token in each slot
    position: Int[Array, " batch"]  # of the next token
    next_slot: Int[Array, ""]
    memory: tuple[KeyValues, ...] | None = None  # the source, projected once for each layer
    memory_visible: Bool[Array, "batch keys"] | None = None

    def is_full(self) -> Bool[Array, " batch"]:
        """Whether the next step would overwrite keys that a row still sees."""
        beams = self.visible.shape[1]
        return lax.dynamic_slice_in_dim(self.visible, self.next_slot, beams, axis=2).any((1, 2))

    def claim_slots(self) -> "KVCache":
        """The cache in which each beam has a slot for its next token, from this one's `next_slot` on."""
        batch, beams, slots = self.visible.shape
        sees_own_slot = jnp.broadcast_to(jnp.eye(beams, dtype=bool), (batch, beams, beams))
        positions = jnp.broadcast_to(self.position[:, None], (batch, beams))
        return self._replace(
            visible=_overwrite(self.visible, sees_own_slot, self.next_slot, axis=2),
            slot_positions=_overwrite(self.slot_positions, positions, self.next_slot, axis=1),
            position=self.position + 1,
            next_slot=(self.next_slot + beams) % slots,
        )

    def follow(self, parents: Int[Array, "batch beams"]) -> "KVCache":
        """The cache after each beam is replaced by a child of `parents`."""
        return self._replace(visible=jnp.take_along_axis(self.visible, parents[..., None], axis=1))

    def replace_rows(self, rows: Int[Array, " n"], new: "KVCache") -> "KVCache":
        """The cache with the rows of `new` in place of `rows`. Their ring is turned to go on at our next slot."""

        def replace(old: Any, replacement: Any) -> Any:
            return jax.tree.map(lambda a, b: a.at[rows].set(b), old, replacement)

        def turned(tree: Any, slot_axis: int) -> Any:
            return jax.tree.map(lambda x: jnp.roll(x, self.next_slot - new.next_slot, slot_axis), tree)

        return self._replace(
            # A row with a source starts with no slot visible, so the old keys can stay.
            layers=self.layers if self.memory else replace(self.layers, turned(new.layers, 2)),
            visible=replace(self.visible, turned(new.visible, 2)),
            slot_positions=replace(self.slot_positions, turned(new.slot_positions, 1)),
            position=replace(self.position, new.position),
            memory=replace(self.memory, new.memory),
            memory_visible=replace(self.memory_visible, new.memory_visible),
        )

    def shrink(self, steps: int, source_length: int) -> "KVCache":
        """A smaller cache, with the newest `steps` tokens of each beam and the start of the source."""
        _, beams, slots = self.visible.shape
        newest = (self.next_slot + jnp.arange(-steps * beams, 0)) % slots
        return self._replace(
            layers=jax.tree.map(lambda x: x[:, :, newest], self.layers),
            visible=self.visible[:, :, newest],
            slot_positions=self.slot_positions[:, newest],
            next_slot=jnp.zeros_like(self.next_slot),
            memory=jax.tree.map(lambda x: x[:, :, :source_length], self.memory),
            memory_visible=jax.tree.map(lambda x: x[:, :source_length], self.memory_visible),
        )


def _overwrite(old: Array, new: Array, start: Array | int, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(old, split_like(new, old), start, axis)
