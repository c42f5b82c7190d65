"""Our attention and block inside your own Linen model."""

import jax
import jax.numpy as jnp
from flax import linen as nn

import transformer_jax as tj


class Forecaster(nn.Module):
    """Predicts the next value of a series from the values so far."""

    @nn.compact
    def __call__(self, series, train=False):
        seeds = tj.dropout_seeds(self.make_rng("dropout"), len(series)) if train else None
        x = nn.Dense(32)(series[..., None]) + tj.sinusoidal_positions(jnp.arange(series.shape[1]), 32)
        x += tj.MultiHeadAttention(width=32, heads=2)(x, causal=True, window=4)
        x = tj.Block(tj.ModelConfig(width=32, heads=4, ff_width=64))(x, causal=True, dropout_seeds=seeds)
        return nn.Dense(1)(x)[..., 0]


model, series = Forecaster(), jnp.sin(jnp.arange(16.0))[None]
variables = jax.jit(model.init)(jax.random.key(0), series)
predict = jax.jit(model.apply, static_argnames="train")

# No prediction depends on a later value, and dropout acts only in training.
assert jnp.allclose(predict(variables, series)[0, :10], predict(variables, series.at[0, 10].set(9))[0, :10])
noisy = predict(variables, series, train=True, rngs={"dropout": jax.random.key(1)})
assert not jnp.allclose(noisy, predict(variables, series))
print("predictions:", noisy.shape)
