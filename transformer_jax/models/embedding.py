"""Section 3.4: from token ids to vectors."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from transformer_jax.kernels.dropout import Seeds, dropout
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import sinusoidal_positions
from transformer_jax.models.model_config import ZERO_VECTOR, ModelConfig
from transformer_jax.parallel import sharding
from transformer_jax.weights.matmul import lookup


def table_init(config: ModelConfig) -> nn.initializers.Initializer:
    """The first values of a token table. Once scaled by sqrt(width), they are of size 1."""
    return nn.initializers.normal(config.width**-0.5 if config.scale_embeddings else 0.02)


class Embedding(nn.Module):
    """The input of the first layer: each token's embedding, times sqrt(width), plus its position's."""

    config: ModelConfig
    has_token_table: bool = True  # if not, each call is given that of another embedding

    def setup(self) -> None:
        config = self.config
        if self.has_token_table:
            self.tokens = self.param("tokens", table_init(config), (config.vocab_size, config.width))
        if config.positions == "learned":
            rows = config.first_position + config.max_length
            self.positions = self.param("positions", nn.initializers.normal(0.02), (rows, config.width))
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
        table: Float[Array, "vocab width"] | None = None,
    ) -> Float[Array, "batch length width"]:
        config = self.config
        x = jnp.where(tokens[..., None] == ZERO_VECTOR, 0, lookup(self.tokens if table is None else table, tokens))
        if config.scale_embeddings:
            x *= config.width**0.5
        if config.first_position:
            positions = positions + config.first_position
        if config.positions == "sinusoidal":
            x += sinusoidal_positions(positions, config.width, config.sinusoid_base)
        elif config.positions == "learned":
            x += lookup(self.positions, positions)
        if config.token_types:
            x += self.types[0] if token_types is None else lookup(self.types, token_types)
        if config.embedding_norm:
            x = self.norm(x)
        x = dropout(x, dropout_seeds, config.dropout)
        return sharding.constrain(x.astype(config.compute_dtype), sharding.RESIDUAL)
