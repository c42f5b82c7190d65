"""One layer of the encoder or the decoder."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from transformer_jax.kernels.dropout import Seeds, fold_optional
from transformer_jax.kernels.norm import add
from transformer_jax.layers.attention import KeyValues, MultiHeadAttention
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.layer_config import LayerConfig
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import Rotation, relative_bias

REMAT_POLICIES = {"products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable, "full": None}


class Block(nn.Module):
    """Section 3.1: self-attention, attention to `memory` if there is one, and the feed-forward network.

    `[batch, length, width]` -> the same shape. `config` is a `ModelConfig`. Keywords such as `causal` and
    `segment_ids` go to the self-attention, and those in the dict `memory_visibility` to the cross-attention.
    Rotary and relative positions act in the block; sinusoidal and learned ones are for the caller to add to its input.
    Of a `window_pattern`, a block on its own takes the first letter.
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
            Norm(c.norm, c.norm_epsilon, c.row_kernels) for _ in range(3)
        )

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        memory: Float[Array, "batch keys width"] | None = None,
        **options: Any,
    ) -> Float[Array, "batch length width"]:
        """The block on its own. It does here what a `Stack` does once for all its layers."""
        c, index = self.config, jnp.arange(x.shape[1])[None]
        ranges = options.get("ranges")
        if c.positions == "rope" and options.get("rotation") is None:
            options["rotation"] = Rotation.at(index, c.head_size, c.rope_base)
        if c.positions == "relative":
            table = self.param("relative_bias", nn.initializers.zeros, (c.relative_buckets, c.heads))
            causal = options.get("causal", False) if ranges is None else ranges.pattern.causal
            bias = relative_bias(jnp.asarray(table), index[:, None] - index[..., None], c.relative_max_distance, causal)
            options["bias"] = bias if options.get("bias") is None else bias + options["bias"]
        (window,) = c.layer_windows(1)
        if window and ranges is None:
            options["window"] = window if options.get("window") is None else min(window, options["window"])
        elif window and ranges and min(ranges.pattern.window or math.inf, x.shape[1]) > window:
            raise ValueError(f"the config has window={window}, so give that to key_ranges too")

        def layer(block: Block, x: Array, memory: Array | None) -> Array:
            return block.with_cache(x, memory, **options)[0]

        return (layer if c.remat == "none" else nn.remat(layer, policy=REMAT_POLICIES[c.remat]))(self, x, memory)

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
        second_norm = self.feed_forward_norm if memory is None else self.cross_attention_norm

        x, y = self.attention_norm.of_sum(x) if self.config.pre_norm else (x, x)
        # The copy is free. It regroups the sum of y's gradients, so that XLA can make the additions inside products.
        seen = self.attention.keys_values(jnp.copy(y), rotation)
        seen = seen if cache is None else cache.write(seen, slot)
        y = self.attention(y, seen, rotation=rotation, dropout_seeds=seeds[0], **visibility)
        x, y = self._add_and_norm(x, y, seeds[1], post=self.attention_norm, pre=second_norm)

        if memory is not None:
            y = self.cross_attention(y, memory, dropout_seeds=seeds[2], **(memory_visibility or {}))
            x, y = self._add_and_norm(x, y, seeds[3], post=self.cross_attention_norm, pre=self.feed_forward_norm)

        x, _ = self._add_and_norm(x, self.feed_forward(y), seeds[4], post=self.feed_forward_norm, pre=None)
        return x, seen

    def memory_keys_values(self, memory: Float[Array, "batch keys width"]) -> KeyValues:
        return self.cross_attention.keys_values(memory)

    def _add_and_norm(
        self, x: Array, branch: Array, seeds: Seeds | None, post: Norm, pre: Norm | None
    ) -> tuple[Array, Array]:
        """Figure 1's "Add & Norm": the new x, and the input of the next sublayer.

        Post-LN, the paper's, is norm(x + dropout(f(x))). Pre-LN is x + dropout(f(norm(x))), so there the norm that
        follows a sum is the next sublayer's, `pre`.
        """
        rate = self.config.dropout
        if not self.config.pre_norm:
            _, x = post.of_sum(x, branch, seeds, rate)
            return x, x
        if pre is None:
            x = add(x, branch, seeds, rate)
            return x, x
        return pre.of_sum(x, branch, seeds, rate)
