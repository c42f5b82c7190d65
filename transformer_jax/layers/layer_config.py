"""The settings of a layer and of a stack of layers."""

import dataclasses
import itertools
from typing import Literal

import jax.numpy as jnp

from transformer_jax.field_types import Count, Positive, Rate, Settings
from transformer_jax.kernels.devices import prefers_bfloat16
from transformer_jax.layers.attention import head_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig(Settings):
    """The part of a `ModelConfig` that the layers read. The defaults are the paper's base model."""

    width: Count = 512  # the paper's d_model
    heads: Count = 8
    kv_heads: Count | None = None  # fewer than `heads`: grouped-query attention
    head_dim: Count | None = None  # default: width / heads
    attention_scale: Positive | None = None  # default: head_dim ** -0.5
    window: Count | None = None  # self-attention hides keys this far away or more
    window_pattern: str = "w"  # repeats over the layers: w is windowed, f is full

    ff_width: Count = 2048  # the paper's d_ff
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    gated: bool = False
    use_bias: bool = True
    zero_outputs: bool = False  # residual branches start at zero

    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: Positive = 1e-5
    pre_norm: bool = False

    positions: Literal["sinusoidal", "learned", "rope", "relative"] = "sinusoidal"
    rope_base: Positive = 10_000.0
    relative_buckets: Count = 32
    relative_max_distance: Count = 128

    dropout: Rate = 0.1
    attention_dropout: Rate = 0.0

    # How the model is computed, not what it is: these may change between runs of one checkpoint.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "pallas", "cudnn", "splash", "xla"] = "auto"
    row_kernels: bool = True  # in training on a Hopper GPU, the fused norm and loss are candidates
    remat: Literal["none", "products", "full"] = "none"  # "products" keeps the matmuls' results and recomputes the rest
    scan_layers: bool = False  # a loop compiles sooner and runs slower

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_size % 2 and self.positions == "rope":
            raise ValueError(f"rotary positions need an even head size, not {self.head_size}")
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
        return jnp.dtype(self.dtype)

    def layer_windows(self, layers: int) -> list[int | None]:
        """The attention window of each layer in a stack of that many. None is full attention."""
        letters = itertools.islice(itertools.cycle(self.window_pattern), layers)
        return [self.window if letter == "w" else None for letter in letters]


EXECUTION_FIELDS = ("dtype", "attention", "row_kernels", "remat", "scan_layers")
TRAINING_FIELDS = (*EXECUTION_FIELDS, "dropout", "attention_dropout")  # what fine-tuning may change
