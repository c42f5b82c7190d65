"""Section 3.4: from token ids to vectors, and from vectors to logits."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from transformer_jax.kernels.dropout import Seeds, dropout
from transformer_jax.layers.dense import dense, lookup
from transformer_jax.layers.feed_forward import ACTIVATIONS
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import sinusoidal_positions
from transformer_jax.models.model_config import ZERO_VECTOR, ModelConfig
from transformer_jax.parallel import sharding


def _table_init(config: ModelConfig) -> nn.initializers.Initializer:
    return nn.initializers.normal(config.width**-0.5 if config.scale_embeddings else 0.02)


class Embedding(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        c = self.config
        self.tokens = self.param("tokens", _table_init(c), (c.vocab_size, c.width))
        if c.positions == "learned":
            self.positions = self.param("positions", nn.initializers.normal(0.02), (c.max_length, c.width))
        if c.token_types:
            self.types = self.param("types", nn.initializers.normal(0.02), (c.token_types, c.width))
        if c.embedding_norm:
            self.norm = Norm(c.norm, c.norm_epsilon)

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        positions: Int[Array, "#batch #length"],
        token_types: Int[Array, "batch length"] | None = None,
        dropout_seeds: Seeds | None = None,
    ) -> Float[Array, "batch length width"]:
        c = self.config
        x = jnp.where(tokens[..., None] == ZERO_VECTOR, 0, lookup(self.tokens, tokens))
        if c.scale_embeddings:
            x *= c.width**0.5
        if c.positions == "sinusoidal":
            x += sinusoidal_positions(positions, c.width)
        elif c.positions == "learned":
            x += lookup(self.positions, positions)
        if c.token_types:
            x += self.types[0] if token_types is None else lookup(self.types, token_types)
        if c.embedding_norm:
            x = self.norm(x)
        return sharding.constrain(dropout(x, dropout_seeds, c.dropout).astype(c.compute_dtype), sharding.RESIDUAL)


class Head(nn.Module):
    """What stands between the last layer and the output table, and the table itself unless it is tied."""

    config: ModelConfig

    def setup(self) -> None:
        c = self.config
        if c.head == "transform":
            self.transform = dense(c.width, c.use_bias, c.compute_dtype)
            self.norm = Norm(c.norm, c.norm_epsilon)
        shape = c.vocab_size, c.width
        self.unembedding = None if c.tie_embeddings else self.param("unembedding", _table_init(c), shape)
        self.bias = self.param("bias", nn.initializers.zeros, shape[:1]) if c.output_bias else None

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        c = self.config
        if c.head == "transform":
            return self.norm(ACTIVATIONS[c.activation](self.transform(x)))
        return x * c.width**-0.5 if c.head == "scaled" else x
