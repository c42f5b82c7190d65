"""What is known of a call of attention before it runs, and the kernel that serves it."""

from collections.abc import Hashable
from typing import NamedTuple

from transformer_jax.kernels.attention.ranges import Pattern


class Call(NamedTuple):
    """One device's share of a call of `dot_product_attention`: its shapes and options, without its arrays."""

    dtype: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    pattern: Pattern = Pattern()
    dropout_rate: float = 0.0
    soft_cap: float | None = None
    mask: bool = False  # whether there is a dense one
    bias: bool = False
    most_segments: int | None = None  # in a row of the job's data, where known; a kernel must stay right beyond it


class Kernel(NamedTuple):
    """An implementation, with one of the variants that its module offers, such as a block size."""

    implementation: str
    variant: Hashable = None

    def __str__(self) -> str:
        return self.implementation if self.variant is None else f"{self.implementation} {self.variant}"
