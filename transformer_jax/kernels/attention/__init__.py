"""Scaled dot-product attention over key ranges."""

from transformer_jax.kernels.attention.api import attention_weights, dot_product_attention
from transformer_jax.kernels.attention.ranges import Ranges, key_ranges

__all__ = ["Ranges", "attention_weights", "dot_product_attention", "key_ranges"]
