"""One layer of the encoder or the decoder."""

from collections.abc import Mapping
from typing import Any

from flax import linen as nn
from jaxtyping import Array, Float

from transformer_jax import sharding
from transformer_jax.kernels.dropout import Seeds, dropout, fold_optional
from transformer_jax.layers.attention import KeyValues, MultiHeadAttention
from transformer_jax.layers.config import LayerConfig
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import Rotation


class Block(nn.Module):
    """Section 3.1: self-attention, attention to `memory` if there is one, and the feed-forward network.

    `[batch, length, width]` -> the same shape. `config` is a `ModelConfig`. Keywords such as `causal` and
    `segment_ids` go to the self-attention, and those in the dict `memory_visibility` to the cross-attention.
    """

    config: LayerConfig

    def setup(self) -> None:
        c = self.config
        shared: dict[str, Any] = {"use_bias": c.use_bias, "zero_output": c.zero_outputs, "dtype": c.compute_dtype}
        self.attention, self.cross_attention = (
            MultiHeadAttention(
                c.width,
                c.heads,
                c.kv_heads,
                c.head_dim,
                c.attention_scale,
                dropout_rate=c.attention_dropout,
                implementation=c.attention,
                **shared,
            )
            for _ in range(2)
        )
        self.feed_forward = FeedForward(c.width, c.ff_width, c.activation, c.gated, **shared)
        self.attention_norm, self.cross_attention_norm, self.feed_forward_norm = (
            Norm(c.norm, c.norm_epsilon) for _ in range(3)
        )

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        memory: Float[Array, "batch keys width"] | None = None,
        **options: Any,
    ) -> Float[Array, "batch length width"]:
        return self.with_cache(x, memory, **options)[0]

    def with_cache(
        self,
        x: Float[Array, "batch length width"],
        memory: Float[Array, "batch keys width"] | KeyValues | None = None,
        *,
        cache: KeyValues | None = None,
        slot: Array | int = 0,
        rotation: Rotation | None = None,
        memory_visibility: Mapping[str, Any] | None = None,
        dropout_seeds: Seeds | None = None,
        **visibility: Any,
    ) -> tuple[Float[Array, "batch length width"], KeyValues]:
        """The layer's output, and the keys and values it attended to: those of `x`, put in `cache` if one is given."""
        seeds = [fold_optional(dropout_seeds, site) for site in range(5)]

        y = self._branch_input(x, self.attention_norm)
        seen = self.attention.keys_values(y, rotation)
        seen = seen if cache is None else cache.write(seen, slot)
        y = self.attention(y, seen, rotation=rotation, dropout_seeds=seeds[0], **visibility)
        x = self._residual(x, y, self.attention_norm, seeds[1])

        if memory is not None:
            y = self._branch_input(x, self.cross_attention_norm)
            y = self.cross_attention(y, memory, dropout_seeds=seeds[2], **(memory_visibility or {}))
            x = self._residual(x, y, self.cross_attention_norm, seeds[3])

        y = self.feed_forward(self._branch_input(x, self.feed_forward_norm))
        return self._residual(x, y, self.feed_forward_norm, seeds[4]), seen

    def memory_keys_values(self, memory: Float[Array, "batch keys width"]) -> KeyValues:
        return self.cross_attention.keys_values(memory)

    # Post-LN, the paper's, is norm(x + dropout(f(x))). Pre-LN is x + dropout(f(norm(x))).
    def _branch_input(self, x: Array, norm: Norm) -> Array:
        return norm(x) if self.config.pre_norm else x

    def _residual(self, x: Array, branch: Array, norm: Norm, seeds: Seeds | None) -> Array:
        x = sharding.constrain(x + dropout(branch, seeds, self.config.dropout), sharding.RESIDUAL)
        return x if self.config.pre_norm else norm(x)
