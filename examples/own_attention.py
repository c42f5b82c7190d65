"""Our Transformer with attention of your own and an auxiliary loss, trained on a mesh of all devices.

Without accelerators, JAX_NUM_CPU_DEVICES=4 makes a mesh of virtual ones.
"""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn

import transformer_jax as tj
from transformer_jax.config import recipe


class GatedAttention(tj.MultiHeadAttention):
    """Attention with QK-norm, whose output passes a learned gate. An auxiliary loss closes the gates that it can."""

    penalty: float = 0.01

    def setup(self):
        super().setup()
        self.query_norm = nn.RMSNorm(dtype=self.dtype)
        self.key_norm = nn.RMSNorm(dtype=self.dtype)
        self.opening = nn.Dense(1, dtype=self.dtype)

    def project_queries(self, x):
        return self.query_norm(super().project_queries(x))

    def project_keys(self, x):
        return self.key_norm(super().project_keys(x))

    def __call__(self, x, memory=None, *, is_token, **keywords):
        gate = nn.sigmoid(self.opening(x))
        self.sow("losses", "open_gates", self.penalty * jnp.mean(gate[..., 0], where=is_token))
        return gate * super().__call__(x, memory, **keywords)


def gated_transformer(config):
    return tj.EncoderDecoder(config, block=functools.partial(tj.Block, attention=GatedAttention))


config = recipe("demo")
config.train.update(steps=100, bleu_sentences=0)
if jax.device_count() % 4 == 0:
    config.mesh.update(fsdp=2, tensor=2)

model = tj.train(config, "runs/gated", module=gated_transformer)
print(model.translate(["The girl buys the lamp."]))
