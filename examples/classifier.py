"""A text classifier on `EncoderOnly`: is a sentence English or German? Its tokens are bytes."""

import jax
import numpy as np
import optax
from flax import linen as nn

import transformer_jax as tj
from transformer_jax.data import demo


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        config = tj.ModelConfig(vocab_size=256, width=32, heads=2, ff_width=64, encoder_layers=1, pre_norm=True)
        real = tokens != 0
        states = tj.EncoderOnly(config).hidden(tokens, segment_ids=real.astype(np.int32))
        return nn.Dense(2)(states.mean(axis=1, where=real[..., None]))


def examples(split):
    texts = [text.encode()[:32].ljust(32, b"\0") for pair in demo.pairs(split) for text in pair]
    return np.array([list(text) for text in texts]), np.arange(len(texts)) % 2


@jax.jit
def step(variables, state, tokens, labels):
    def loss(variables):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, tokens), labels).mean()

    updates, state = optimizer.update(jax.grad(loss)(variables), state)
    return optax.apply_updates(variables, updates), state


model, optimizer, (tokens, labels) = Classifier(), optax.adam(1e-2), examples("test")
variables = jax.jit(model.init)(jax.random.key(0), tokens[:1])
state = optimizer.init(variables)
for start in range(0, len(tokens), 20):
    variables, state = step(variables, state, tokens[start : start + 20], labels[start : start + 20])

tokens, labels = examples("val")
accuracy = (jax.jit(model.apply)(variables, tokens).argmax(-1) == labels).mean()
assert accuracy > 0.95
print("accuracy on unseen sentences:", accuracy)
