"""Scaled dot-product attention over key ranges."""

from transformer_jax.kernels.attention.api import attention_weights, dot_product_attention
from transformer_jax.kernels.attention.flax_adapter import flax_attention_fn
from transformer_jax.kernels.attention.ranges import Ranges, key_ranges
from transformer_jax.kernels.attention.registry import IMPLEMENTATIONS, interpret

__all__ = [
    "IMPLEMENTATIONS",
    "Ranges",
    "attention_weights",
    "dot_product_attention",
    "flax_attention_fn",
    "interpret",
    "key_ranges",
]
