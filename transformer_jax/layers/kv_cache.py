"""What a decoder remembers from one step to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from transformer_jax.layers.attention import KeyValues


class KVCache(NamedTuple):
    """A ring of slots that all beams of a row share.

    Keys never move. Each step appends those of every beam, and `visible` says which slots are a beam's ancestors.
    A row can be replaced while the others go on.
    """

    layers: tuple[KeyValues, ...]
    visible: Bool[Array, "batch beams slots"]
    slot_positions: Int[Array, "batch slots"]
    position: Int[Array, " batch"]  # of the next token
    next_slot: Int[Array, ""]
    memory: tuple[KeyValues, ...] | None = None  # the source, projected once for each layer
    memory_visible: Bool[Array, "batch keys"] | None = None

    def is_full(self) -> Bool[Array, " batch"]:
        """Whether the next step would overwrite keys that a row still sees."""
        return lax.dynamic_slice_in_dim(self.visible, self.next_slot, self.visible.shape[1], 2).any((1, 2))

    def claim_slots(self) -> tuple["KVCache", Int[Array, ""]]:
        """Gives each beam the slot for its next token. Returns the first of them too."""
        (batch, beams, slots), slot = self.visible.shape, self.next_slot
        own = jnp.broadcast_to(jnp.eye(beams, dtype=bool), (batch, beams, beams))
        positions = jnp.broadcast_to(self.position[:, None], (batch, beams))
        return self._replace(
            visible=lax.dynamic_update_slice_in_dim(self.visible, own, slot, 2),
            slot_positions=lax.dynamic_update_slice_in_dim(self.slot_positions, positions, slot, 1),
            position=self.position + 1,
            next_slot=(self.next_slot + beams) % slots,
        ), slot

    def follow(self, parents: Int[Array, "batch beams"]) -> "KVCache":
        """The cache after each beam is replaced by a child of `parents`."""
        return self._replace(visible=jnp.take_along_axis(self.visible, parents[..., None], axis=1))

    def replace_rows(self, rows: Int[Array, " n"], new: "KVCache") -> "KVCache":
        """Puts the rows of `new` in place of `rows`, with their ring turned to go on at this one's next slot."""

        def put(old: Any, rows_now: Any, ring_axis: int | None = None) -> Any:
            def one(a: Array, b: Array) -> Array:
                return a.at[rows].set(
                    b if ring_axis is None else jnp.roll(b, self.next_slot - new.next_slot, ring_axis)
                )

            return jax.tree.map(one, old, rows_now)

        return self._replace(
            # A row with a source starts with no slot visible, so the old keys can stay.
            layers=self.layers if self.memory else put(self.layers, new.layers, 2),
            visible=put(self.visible, new.visible, 2),
            slot_positions=put(self.slot_positions, new.slot_positions, 1),
            position=put(self.position, new.position),
            memory=put(self.memory, new.memory),
            memory_visible=put(self.memory_visible, new.memory_visible),
        )

    def shrink(self, steps: int, source_width: int) -> "KVCache":
        """Keeps the newest `steps` tokens of each beam, and the start of the source."""
        _, beams, slots = self.visible.shape
        newest = (self.next_slot + jnp.arange(-steps * beams, 0)) % slots
        return self._replace(
            layers=jax.tree.map(lambda x: x[:, :, newest], self.layers),
            visible=self.visible[:, :, newest],
            slot_positions=self.slot_positions[:, newest],
            next_slot=jnp.zeros_like(self.next_slot),
            memory=jax.tree.map(lambda x: x[:, :, :source_width], self.memory),
            memory_visible=jax.tree.map(lambda x: x[:, :source_width], self.memory_visible),
        )
