"""Scaled dot-product attention, with each mask given as one range of visible keys for each query.

Start with `dense.py`, which is equation 1 of the paper. A call of `dot_product_attention` goes through:

    api.py           the public functions, whose arguments `checks.py` checks
    ranges.py        turns causal, window, segment ids and prefix into ranges of keys
    call.py          describes the call by its shapes and options
    registry.py      lists the kernels that can serve it on this device
    autotune.py      picks one of them, from the trials that `verify.py` sets up
    dispatch.py      runs that kernel, on the shards that `meshes.py` gives each device

The implementations are:

    dense.py         plain JAX, with all the scores in memory
    blockwise.py     FlashAttention in plain JAX: read it before the two below
    gpu/             FlashAttention in Pallas, for Hopper GPUs
    tpu.py           FlashAttention in Pallas, for TPUs
    cudnn/           NVIDIA's kernel
    splash.py        JAX's kernel for TPUs

`flax_adapter.py` makes it an `attention_fn` for Flax's own modules.
"""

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
