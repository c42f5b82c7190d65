"""The settings of a layer and of a stack of layers."""

import dataclasses
import itertools
from typing import Literal, NamedTuple

import jax.numpy as jnp

from transformer_jax.field_types import Count, NonNegative, Positive, Rate, Settings
from transformer_jax.kernels.devices import multiplies_in_bfloat16, prefers_bfloat16
from transformer_jax.layers.attention import head_size
from transformer_jax.layers.experts import check_experts
from transformer_jax.layers.rotary import Rope


class LayerSpec(NamedTuple):
    """What may differ from one layer of a stack to the next."""

    window: int | None  # None is full attention
    rope: Rope | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig(Settings):
    """The part of a `ModelConfig` that the layers read. The defaults are the paper's base model."""

    width: Count = 512  # the paper's d_model
    heads: Count = 8
    kv_heads: Count | None = None  # fewer than `heads`: grouped-query attention
    head_dim: Count | None = None  # default: width / heads
    attention_scale: Positive | None = None  # default: head_dim ** -0.5
    attention_soft_cap: Positive | None = None  # scores become cap * tanh(scores / cap)
    qk_norm: bool = False  # RMSNorm on each head's queries and keys
    qkv_bias: bool = False  # biases on the query, key and value projections, even without use_bias
    window: Count | None = None  # self-attention hides keys this far away or more
    window_pattern: str = "w"  # repeats over the layers: w is windowed, f is full

    ff_width: Count = 2048  # the paper's d_ff
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    gated: bool = False
    use_bias: bool = True
    zero_outputs: bool = False  # residual branches start at zero

    experts: Count | None = None  # makes the feed-forward a mixture of this many, each of `ff_width`
    experts_per_token: Count = 2
    normalize_gates: bool | None = None  # the chosen experts' probabilities sum to 1; default: if there are several
    balancing_loss: NonNegative = 0.01  # the weight of each layer's

    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: Positive = 1e-5
    pre_norm: bool = False
    output_norm: bool = False  # with pre_norm, a second norm on each sublayer's output

    positions: Literal["sinusoidal", "learned", "rope", "relative"] = "sinusoidal"
    rope_base: Positive = 10_000.0
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"  # this and the next five: see `Rope`
    rope_factor: Positive = 1.0
    rope_original_length: Count | None = None
    rope_slow_turns: Positive | None = None
    rope_fast_turns: Positive | None = None
    rope_gain: Positive | None = None
    window_rope_base: Positive | None = None  # windowed layers take this base instead, with no scaling
    relative_buckets: Count = 32
    relative_max_distance: Count = 128

    dropout: Rate = 0.1
    attention_dropout: Rate = 0.0

    # How the model is computed, not what it is: these may change between runs of one checkpoint.
    dtype: Literal["auto", "fastest", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "pallas", "cudnn", "splash", "xla"] = "auto"
    row_kernels: bool = True  # in training on a Hopper GPU, the fused norm and loss are candidates
    remat: Literal["none", "products", "full"] = "none"  # "products" keeps the matmuls' results and recomputes the rest
    scan_layers: bool | None = None  # a loop compiles sooner and runs slower; none: only where training needs it to fit

    def __post_init__(self) -> None:
        super().__post_init__()
        # Each of these two refuses settings that do not fit together.
        head_size(self.width, self.heads, self.kv_heads, self.head_dim)
        self._rope(window=None)
        if self.experts:
            check_experts(self.experts, self.experts_per_token)
        if self.output_norm and not self.pre_norm:
            raise ValueError("output_norm needs pre_norm=true")
        if not 4 <= self.relative_buckets < 2 * self.relative_max_distance:
            raise ValueError("relative_buckets must be from 4 to below twice relative_max_distance")
        if not self.window_pattern or set(self.window_pattern) - set("wf"):
            raise ValueError(f"window_pattern must be letters w and f, not {self.window_pattern!r}")

    @property
    def head_size(self) -> int:
        return head_size(self.width, self.heads, self.kv_heads, self.head_dim)

    @property
    def compute_dtype(self) -> jnp.dtype:
        """The type of the matmuls and of the residual stream."""
        if self.dtype == "auto":
            return jnp.dtype("bfloat16" if prefers_bfloat16() else "float32")
        if self.dtype == "fastest":
            return jnp.dtype("bfloat16" if multiplies_in_bfloat16() else "float32")
        return jnp.dtype(self.dtype)

    def layer_specs(self, depth: int) -> list[LayerSpec]:
        """The window and the rotary positions of each layer in a stack of this depth."""
        letters = itertools.islice(itertools.cycle(self.window_pattern), depth)
        windows = [self.window if letter == "w" else None for letter in letters]
        return [LayerSpec(window, self._rope(window)) for window in windows]

    def _rope(self, window: int | None) -> Rope | None:
        if self.positions != "rope":
            return None
        if window and self.window_rope_base:
            return Rope(self.head_size, self.window_rope_base)
        return Rope(
            head_dim=self.head_size,
            base=self.rope_base,
            scaling=self.rope_scaling,
            factor=self.rope_factor,
            original_length=self.rope_original_length,
            slow_turns=self.rope_slow_turns,
            fast_turns=self.rope_fast_turns,
            gain=self.rope_gain,
        )


EXECUTION_FIELDS = ("dtype", "attention", "row_kernels", "remat", "scan_layers")
TRAINING_FIELDS = (*EXECUTION_FIELDS, "dropout", "attention_dropout", "balancing_loss")  # what fine-tuning may change
