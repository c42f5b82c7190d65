"""What a decoder remembers from one step to the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from transformer_jax.layers.attention import KeyValues


class Cache(NamedTuple):
    """A ring of slots that all beams of a row share.

    Keys never move. Each step appends those of every beam, and `visible` says which slots are a beam's ancestors.
    Every array has the batch first, so rows can be replaced while others go on.
    """

    layers: tuple[KeyValues, ...]
    visible: Bool[Array, "batch beams slots"]
    slot_positions: Int[Array, "batch slots"]
    position: Int[Array, " batch"]  # of the next token
    next_slot: Int[Array, " batch"]  # the same in every row
    memory: tuple[KeyValues, ...] | None = None  # the source, projected once for each layer
    memory_visible: Bool[Array, "batch keys"] | None = None

    def is_full(self) -> Bool[Array, " batch"]:
        """Whether the next step would overwrite keys that a row still sees."""
        return lax.dynamic_slice_in_dim(self.visible, self.next_slot[0], self.visible.shape[1], 2).any((1, 2))

    def claim_slots(self) -> tuple["Cache", Int[Array, ""]]:
        """Gives each beam the slot for its next token. Returns the first of them too."""
        (batch, beams, slots), slot = self.visible.shape, self.next_slot[0]
        own = jnp.broadcast_to(jnp.eye(beams, dtype=bool), (batch, beams, beams))
        positions = jnp.broadcast_to(self.position[:, None], (batch, beams))
        return self._replace(
            visible=lax.dynamic_update_slice_in_dim(self.visible, own, slot, 2),
            slot_positions=lax.dynamic_update_slice_in_dim(self.slot_positions, positions, slot, 1),
            position=self.position + 1,
            next_slot=(self.next_slot + beams) % slots,
        ), slot

    def follow(self, parents: Int[Array, "batch beams"]) -> "Cache":
        """The cache after each beam is replaced by a child of `parents`."""
        return self._replace(visible=jnp.take_along_axis(self.visible, parents[..., None], axis=1))
