"""Our fused attention as the `attention_fn` of Flax's own module."""

import jax
import jax.numpy as jnp
from flax import linen as nn

import transformer_jax as tj

x = jax.random.normal(jax.random.key(0), (2, 16, 32))
plain = nn.MultiHeadDotProductAttention(num_heads=2)
fused = nn.MultiHeadDotProductAttention(num_heads=2, attention_fn=tj.flax_attention_fn(causal=True))
variables = jax.jit(plain.init)(jax.random.key(1), x)

difference = jnp.abs(fused.apply(variables, x) - plain.apply(variables, x, mask=nn.make_causal_mask(x[..., 0]))).max()
assert difference < 1e-4
print("largest difference from Flax's attention:", difference)
