"""Our attention and block inside an NNX model. Flax 0.12.12 cannot import NNX on JAX 0.12.2; older pairs can."""

import jax
import jax.numpy as jnp
from flax import nnx

import transformer_jax as tj


class Tagger(nnx.Module):
    def __init__(self, rngs):
        example, config = jnp.zeros((1, 1, 32)), tj.ModelConfig(width=32, heads=4, ff_width=64)
        self.embed = nnx.Embed(100, 32, rngs=rngs)
        self.attention = tj.to_nnx(tj.MultiHeadAttention(width=32, heads=2), rngs).lazy_init(example)
        self.block = tj.to_nnx(tj.Block(config), rngs).lazy_init(example)
        self.tags = nnx.Linear(32, 5, rngs=rngs)

    def __call__(self, tokens):
        x, padding = self.embed(tokens), (tokens != 0).astype(jnp.int32)
        return self.tags(self.block(x + self.attention(x, segment_ids=padding), segment_ids=padding))


tokens = jnp.array([[5, 8, 2, 0]])
tagger = Tagger(nnx.Rngs(0))
tagger.train()  # switches the block's dropout on, and eval() off
gradients = nnx.jit(nnx.grad(lambda model: model(tokens).var()))(tagger)
assert jnp.any(gradients["block"]["attention"]["query"]["kernel"][...] != 0)
print("arrays with a gradient:", len(jax.tree.leaves(gradients)))
