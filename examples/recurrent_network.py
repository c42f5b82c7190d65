"""A recurrent language model of your own, which gets our data, checkpoints, exact resume, validation and decoding."""

from flax import linen as nn

import transformer_jax as tj
from transformer_jax.config import recipe


class Recurrent(nn.Module):
    config: tj.ModelConfig

    @nn.compact
    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        def step(cell, state, x, goes_on):
            return cell(state * goes_on, x)

        x = nn.Embed(self.config.vocab_size, self.config.width)(tokens)
        goes_on = tj.segment_positions(segment_ids)[..., None] > 0  # a row holds several texts, and each starts afresh
        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1)
        _, states = scan(nn.GRUCell(self.config.width), 0 * x[:, 0], x, goes_on)
        return nn.Dense(self.config.vocab_size)(states)


config = recipe("lm_tiny")
config.data.update(train="demo:test", val="demo:val", columns="en")
config.model.update(width=64, max_length=48)
for steps in 60, 120:  # the second call goes on from the first one's checkpoint
    config.train.steps = steps
    tj.train(config, "runs/recurrent", module=Recurrent)
print(tj.load("runs/recurrent", module=Recurrent).generate(["The girl"], temperature=0))
