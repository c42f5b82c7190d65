"""Section 3.4: from token ids to vectors, and from vectors to logits."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from transformer_jax.kernels.activations import ACTIVATIONS
from transformer_jax.kernels.dropout import Seeds, dropout
from transformer_jax.layers.dense import dense
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import sinusoidal_positions
from transformer_jax.models.model_config import ZERO_VECTOR, ModelConfig
from transformer_jax.parallel import sharding
from transformer_jax.weights.matmul import lookup


def _table_init(config: ModelConfig) -> nn.initializers.Initializer:
    return nn.initializers.normal(config.width**-0.5 if config.scale_embeddings else 0.02)


class Embedding(nn.Module):
    """The input of the first layer: each token's embedding, times sqrt(width), plus its position's."""

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        self.tokens = self.param("tokens", _table_init(config), (config.vocab_size, config.width))
        if config.positions == "learned":
            self.positions = self.param("positions", nn.initializers.normal(0.02), (config.max_length, config.width))
        if config.token_types:
            self.types = self.param("types", nn.initializers.normal(0.02), (config.token_types, config.width))
        if config.embedding_norm:
            self.norm = Norm(config.norm, config.norm_epsilon)

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        positions: Int[Array, "#batch #length"],
        token_types: Int[Array, "batch length"] | None = None,
        dropout_seeds: Seeds | None = None,
    ) -> Float[Array, "batch length width"]:
        config = self.config
        x = jnp.where(tokens[..., None] == ZERO_VECTOR, 0, lookup(self.tokens, tokens))
        if config.scale_embeddings:
            x *= config.width**0.5
        if config.positions == "sinusoidal":
            x += sinusoidal_positions(positions, config.width)
        elif config.positions == "learned":
            x += lookup(self.positions, positions)
        if config.token_types:
            x += self.types[0] if token_types is None else lookup(self.types, token_types)
        if config.embedding_norm:
            x = self.norm(x)
        x = dropout(x, dropout_seeds, config.dropout)
        return sharding.constrain(x.astype(config.compute_dtype), sharding.RESIDUAL)


class Head(nn.Module):
    """What stands between the last layer and the output table, and the table itself unless it is tied."""

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        if config.head == "transform":
            self.transform = dense(config.width, config.use_bias, config.compute_dtype)
            self.norm = Norm(config.norm, config.norm_epsilon)
        shape = (config.vocab_size, config.width)
        self.unembedding = None if config.tie_embeddings else self.param("unembedding", _table_init(config), shape)
        self.bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,)) if config.output_bias else None

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        config = self.config
        if config.head == "transform":
            return self.norm(ACTIVATIONS[config.activation](self.transform(x)))
        if config.head == "scaled":
            return x * config.width**-0.5
        return x
