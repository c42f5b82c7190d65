"""Section 3.4: from the last layer's vectors towards the logits."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.kernels.activations import ACTIVATIONS
from transformer_jax.layers.dense import dense
from transformer_jax.layers.norm import Norm
from transformer_jax.models.embedding import table_init
from transformer_jax.models.model_config import ModelConfig


class OutputHead(nn.Module):
    """The output head: an optional transform before the logits, and the output table unless it is tied.

    The paper's model has neither. `Transformer.logits` makes the logits.
    """

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        if config.head == "transform":
            self.transform = dense(config.width, config.use_bias, config.compute_dtype)
            self.norm = Norm(config.norm, config.norm_epsilon)
        shape = (config.vocab_size, config.width)
        self.unembedding = None if config.tie_embeddings else self.param("unembedding", table_init(config), shape)
        self.bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,)) if config.output_bias else None

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        config = self.config
        if config.head == "transform":
            return self.norm(ACTIVATIONS[config.activation](self.transform(x)))
        if config.head == "scaled":
            return x * config.width**-0.5
        return x


class ClassifierHead(nn.Module):
    """The head of a text classifier, as in BERT: logits = tanh(x W + b) classes^T + bias, at a text's first token.

    Calling it gives the part in tanh, which BERT calls the pooler. `Transformer.logits` makes the logits.
    """

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        if not config.labels:
            raise InputError("model.head=classifier needs model.labels, the names of its classes")
        self.pooler = dense(config.width, use_bias=True, dtype=config.compute_dtype)
        self.classes = self.param("classes", nn.initializers.normal(0.02), (len(config.labels), config.width))
        self.bias = self.param("bias", nn.initializers.zeros, (len(config.labels),))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        activation = {"tanh": jnp.tanh, "relu": nn.relu}[self.config.classifier_activation]
        return activation(self.pooler(x))
