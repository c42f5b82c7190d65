"""What is known of a call of attention before it runs, and the kernel that serves it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from jaxtyping import Array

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
    bias: bool = False  # likewise
    most_segments: int | None = None  # in a row of the job's data, where known; a kernel must stay right beyond it

    @classmethod
    def of(cls, q: Array, k: Array, v: Array, **options: Any) -> "Call":
        """The call on one device's arrays."""
        batch, queries, heads, head_dim = q.shape
        _, keys, kv_heads, value_dim = v.shape
        return cls(k.dtype.name, batch, queries, keys, heads, kv_heads, head_dim, value_dim, **options)


class Kernel(NamedTuple):
    """An implementation, with one of the variants that its module offers, such as a block size."""

    implementation: str
    variant: Hashable = None

    def __str__(self) -> str:
        return self.implementation if self.variant is None else f"{self.implementation} {self.variant}"
