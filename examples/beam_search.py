"""Our beam search over a model that is not ours: a recurrent network."""

import jax
import jax.numpy as jnp
from flax import linen as nn

import transformer_jax as tj


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens, state):
        state, y = nn.GRUCell(16)(state, nn.Embed(10, 16)(tokens))
        return 5 * nn.Dense(10)(y), state


model, first, beams = Recurrent(), jnp.array([3, 7]), 4
state = jnp.zeros((len(first), beams, 16))  # the cache: any tree of [batch, beams, ...] arrays
variables = jax.jit(model.init)(jax.random.key(0), first, state[:, 0])
step = jax.jit(lambda tokens, state: model.apply(variables, tokens, state))
found = tj.beam_search(step, state, first, end_id=0, max_length=8, beams=beams, alpha=0.0, n_best=2)

# With no length penalty, a score is the sum of the model's own log-probabilities.
last, state, total = first[0], state[0, 0], 0.0
for token in found.tokens[0, 0, : found.lengths[0, 0]]:
    logits, state = step(last, state)
    last, total = token, total + jax.nn.log_softmax(logits)[token]
assert jnp.allclose(total, found.scores[0, 0], atol=1e-4)
print(found.tokens, found.scores, sep="\n")
