"""What a layer is given besides `x`, and what it gives back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.kv_cache import KeyValues, LayerCache
from transformer_jax.layers.rotary import Rotation
from transformer_jax.layers.visibility import Visibility


class LayerInputs(NamedTuple):
    """All that one layer of a model needs besides `x`. A block of your own is called as `block(x, inputs=inputs)`.

    Attributes:
        visibility: Keywords for the self-attention, which hold its mask.
        segment_ids: `[batch, length]`, the number of each token's text in its row, and 0 for padding.
        positions: `[batch or 1, length or 1]`, each token's position in its text.
        key_positions: `[batch or 1, keys]`, the same for the self-attention's keys. While decoding, those are the
            slots of the KV cache, in no order.
        layer: The layer's number, from 0. It is an array, because one trace serves all the layers.
        rotation: Rotary positions for the self-attention, if the model has them.
        memory: The encoder's output, in a translator's decoder. While decoding, it is already keys and values.
        memory_visibility: Keywords for the attention to `memory`.
        cache: While decoding, this layer's part of the KV cache, for the self-attention.
        dropout_seeds: This layer's own, `[batch]`, or None if dropout is off.
    """

    visibility: Visibility
    segment_ids: Int[Array, "batch length"]
    positions: Int[Array, "#batch #length"]
    key_positions: Int[Array, "#batch keys"]
    layer: Int[ArrayLike, ""] = 0
    rotation: Rotation | None = None
    memory: Float[Array, "batch keys width"] | KeyValues | None = None
    memory_visibility: Visibility | None = None
    cache: LayerCache | None = None
    dropout_seeds: Seeds | None = None

    @property
    def is_token(self) -> Bool[Array, "batch length"]:
        """False for padding."""
        return self.segment_ids != 0


class LayerOutputs(NamedTuple):
    """All that comes out of one layer."""

    x: Float[Array, "batch length width"]
    keys_values: KeyValues | None  # for the KV cache, if the layer was given one
    sown: Mapping[str, Any]  # by Flax collection: auxiliary losses, attention weights
