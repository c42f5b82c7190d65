"""One layer of the encoder or the decoder: a grey box of the paper's Figure 1."""

import enum
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from transformer_jax.kernels.dropout import Seeds, fold_optional
from transformer_jax.layers.add_and_norm import ResidualStream
from transformer_jax.layers.attention import Hidden, MultiHeadAttention
from transformer_jax.layers.dropout import seeds_for_call
from transformer_jax.layers.experts import MixtureOfExperts
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.kv_cache import KeyValues
from transformer_jax.layers.layer_config import LayerConfig
from transformer_jax.layers.layer_inputs import LayerInputs
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import relative_bias
from transformer_jax.layers.rotary import Rotation
from transformer_jax.layers.sublayers import ModuleClass, build_attention, build_feed_forward, with_layer_inputs
from transformer_jax.layers.visibility import Visibility

REMAT_POLICIES = {"products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable, "full": None}


class DropoutSite(enum.IntEnum):
    """The places in a block that have dropout. Each one's number is hashed into the layer's seeds.

    Do not renumber them: a resumed run would draw other dropout masks.
    """

    ATTENTION = 0
    ATTENTION_OUTPUT = 1
    CROSS_ATTENTION = 2
    CROSS_ATTENTION_OUTPUT = 3
    FEED_FORWARD_OUTPUT = 4
    FEED_FORWARD = 5


class Block(nn.Module):
    """A Transformer layer (section 3.1): self-attention, attention to a memory if there is one, and feed-forward.

    `[batch, length, width]` -> the same shape. Rotary and relative positions act in the block. Sinusoidal and learned
    ones are for the caller to add to its input. Of a `window_pattern`, a block on its own takes the first letter.
    It is causal only if it is called with `causal=True`. To recompute it in the backward pass, set `config.remat`.

    Attributes:
        config: A `LayerConfig`, such as a `ModelConfig`.
        attention: A class in place of `MultiHeadAttention`, for both attention sublayers. It is given whichever of
            that class's fields it declares, and `config` if it declares that. It is called in the same way.
        feed_forward: A class in place of `FeedForward`, or with `config.experts` of `MixtureOfExperts`. It is built
            likewise, and is called with `x`. Either also gets `is_token`, `positions`, `key_positions`, `layer`,
            `dropout_seeds` and `deterministic`, if its call has such a parameter.
        deterministic: True turns dropout off and False on, unless the call says otherwise.
    """

    config: LayerConfig
    # The defaults are None because NNX's bridge would mistake a class here for a method.
    attention: ModuleClass | None = None
    feed_forward: ModuleClass | None = None
    deterministic: bool | None = None

    def setup(self) -> None:
        config = self.config
        attention = self.attention or MultiHeadAttention
        feed_forward = self.feed_forward or (MixtureOfExperts if config.experts else FeedForward)
        self.self_attention = build_attention(attention, config, name="attention")
        self.cross_attention = build_attention(attention, config, name="cross_attention")
        self.feed_forward_network = build_feed_forward(feed_forward, config, name="feed_forward")
        self.attention_norm = Norm(config.norm, config.norm_epsilon, config.row_kernels)
        self.cross_attention_norm = Norm(config.norm, config.norm_epsilon, config.row_kernels)
        self.feed_forward_norm = Norm(config.norm, config.norm_epsilon, config.row_kernels)
        self.attention_output_norm = _output_norm(config)
        self.cross_attention_output_norm = _output_norm(config)
        self.feed_forward_output_norm = _output_norm(config)

    def layer(self, x: Hidden, inputs: LayerInputs) -> Hidden:
        """The sublayers, each inside its Add & Norm."""

        def seeds_at(site: DropoutSite) -> Seeds | None:
            return fold_optional(inputs.dropout_seeds, int(site))

        def self_attention(x: Hidden) -> Hidden:
            attend = with_layer_inputs(self.self_attention, inputs, seeds_at(DropoutSite.ATTENTION))
            y = attend(x, rotation=inputs.rotation, cache=inputs.cache, **inputs.visibility)
            return self.attention_output_norm(y)

        def cross_attention(x: Hidden) -> Hidden:
            attend = with_layer_inputs(self.cross_attention, inputs, seeds_at(DropoutSite.CROSS_ATTENTION))
            y = attend(x, inputs.memory, **(inputs.memory_visibility or {}))
            return self.cross_attention_output_norm(y)

        def feed_forward(x: Hidden) -> Hidden:
            apply = with_layer_inputs(self.feed_forward_network, inputs, seeds_at(DropoutSite.FEED_FORWARD))
            return self.feed_forward_output_norm(apply(x))

        stream = ResidualStream(x, self.config.pre_norm, self.config.dropout)
        stream = stream.add_and_norm(self_attention, self.attention_norm, seeds_at(DropoutSite.ATTENTION_OUTPUT))
        if inputs.memory is not None:
            seeds = seeds_at(DropoutSite.CROSS_ATTENTION_OUTPUT)
            stream = stream.add_and_norm(cross_attention, self.cross_attention_norm, seeds)
        stream = stream.add_and_norm(feed_forward, self.feed_forward_norm, seeds_at(DropoutSite.FEED_FORWARD_OUTPUT))
        return stream.output()

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        memory: Float[Array, "batch keys width"] | None = None,
        *,
        inputs: LayerInputs | None = None,
        rotation: Rotation | None = None,
        memory_visibility: Visibility | None = None,
        dropout_seeds: Seeds | None = None,
        deterministic: bool | None = None,
        **visibility: Unpack[Visibility],
    ) -> Hidden:
        """Runs the layer.

        Args:
            x: `[batch, length, width]`.
            memory: `[batch, keys, width]`, for the cross-attention.
            inputs: What one of our models has made ready for this layer. It stands for all the other arguments.
            rotation: Rotary positions, in place of those that count from the row's start.
            memory_visibility: A dict of keywords for the cross-attention.
            dropout_seeds: One for each row, which switch dropout on.
            deterministic: False switches dropout on, from Flax's "dropout" stream. True switches it off.
            **visibility: Keywords for the self-attention, such as `causal` and `segment_ids`.
        """
        if inputs is not None:
            others = memory, rotation, memory_visibility, dropout_seeds, deterministic
            if visibility or any(argument is not None for argument in others):
                raise ValueError("`inputs` stands for a block's other arguments: change them with `inputs._replace`")
            return self.layer(x, inputs)

        # On its own, a block does here what a `Stack` does once for all its layers.
        if jnp.ndim(x) != 3:
            raise ValueError(f"a block takes x of the shape [batch, length, width], not {jnp.shape(x)}")
        config = self.config
        index = jnp.arange(x.shape[1])[None]
        [spec] = config.layer_specs(1)
        if rotation is None and spec.rope:
            rotation = spec.rope.at(index)
        if config.positions == "relative":
            visibility = self._with_relative_bias(visibility, x.shape[1])
        own_inputs = LayerInputs(
            visibility=_with_window(visibility, spec.window, x.shape[1]),
            segment_ids=_segment_ids(x, visibility),
            positions=index,
            key_positions=index,
            rotation=rotation,
            memory_visibility=memory_visibility,
            dropout_seeds=seeds_for_call(self, len(x), dropout_seeds, deterministic),
        )

        def run(block: Block, x: Hidden, memory: Array | None) -> Hidden:
            return block.layer(x, own_inputs._replace(memory=memory))

        if config.remat == "none":
            return run(self, x, memory)
        return nn.remat(run, policy=REMAT_POLICIES[config.remat])(self, x, memory)

    def memory_keys_values(self, memory: Float[Array, "batch keys width"]) -> KeyValues:
        """The cross-attention's projections of `memory`, which stay the same while a translation is decoded."""
        return self.cross_attention.keys_values(memory)

    @nn.nowrap
    def _with_relative_bias(self, visibility: Visibility, length: int) -> Visibility:
        config = self.config
        table = self.param("relative_bias", nn.initializers.zeros, (config.relative_buckets, config.heads))
        ranges = visibility.get("ranges")
        causal = visibility.get("causal", False) if ranges is None else ranges.pattern.causal
        positions = jnp.arange(length)[None]
        bias = relative_bias(jnp.asarray(table), positions, positions, config.relative_max_distance, causal)
        if (given := visibility.get("bias")) is not None:
            bias += given
        return {**visibility, "bias": bias}


def _output_norm(config: LayerConfig) -> Callable[[Hidden], Hidden]:
    """The norm after a sublayer, or the identity."""
    return Norm(config.norm, config.norm_epsilon) if config.output_norm else lambda x: x


def _with_window(visibility: Visibility, window: int | None, length: int) -> Visibility:
    """The caller's keywords, with the config's window on top of any that they hold."""
    if window is None:
        return visibility
    ranges = visibility.get("ranges")
    if ranges is None:
        given = visibility.get("window")
        return {**visibility, "window": window if given is None else min(window, given)}
    if min(ranges.pattern.window or length, length) > window:
        raise ValueError(f"the config has window={window}, so give that to key_ranges too")
    return visibility


def _segment_ids(x: Hidden, visibility: Visibility) -> Array:
    ranges = visibility.get("ranges")
    segment_ids = visibility.get("segment_ids") if ranges is None else ranges.segment_ids
    return jnp.ones(x.shape[:2], jnp.int32) if segment_ids is None else jnp.asarray(segment_ids)
