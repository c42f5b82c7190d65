"""What a layer is given besides `x`, and what it gives back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.kv_cache import KeyValues, LayerCache
from transformer_jax.layers.rotary import Rotation
from transformer_jax.layers.visibility import Visibility


class LayerInputs(NamedTuple):
    """All that one layer of a model needs besides `x`. A block of your own is called as `block(x, inputs=inputs)`.

    Attributes:
        visibility: Keywords for the self-attention, which hold its mask.
        is_token: `[batch, length]`, false for padding.
        rotation: Rotary positions for the self-attention, if the model has them.
        memory: The encoder's output, in a translator's decoder. While decoding, it is already keys and values.
        memory_visibility: Keywords for the attention to `memory`.
        cache: While decoding, this layer's part of the KV cache, for the self-attention.
        dropout_seeds: This layer's own, `[batch]`, or None if dropout is off.
    """

    visibility: Visibility
    is_token: Bool[Array, "batch length"]
    rotation: Rotation | None = None
    memory: Float[Array, "batch keys width"] | KeyValues | None = None
    memory_visibility: Visibility | None = None
    cache: LayerCache | None = None
    dropout_seeds: Seeds | None = None


class LayerOutputs(NamedTuple):
    """All that comes out of one layer."""

    x: Float[Array, "batch length width"]
    keys_values: KeyValues | None  # for the KV cache, if the layer was given one
    sown: Mapping[str, Any]  # by Flax collection: auxiliary losses, attention weights
