"""A training loop of your own under `jax.pmap`, beside the same step under a sharded `jax.jit`."""

import jax
import numpy as np
import optax

import transformer_jax as tj

model = tj.DecoderOnly(tj.ModelConfig(vocab_size=50, width=32, heads=2, ff_width=64, decoder_layers=1))
optimizer, devices = optax.sgd(0.1), jax.local_device_count()
tokens = np.random.default_rng(0).integers(0, 50, (2 * devices, 17))
initial = jax.device_get(jax.jit(model.init)(jax.random.key(0), tokens))


def step(variables, state, tokens, seeds, axis=None):
    def loss(variables):
        logits = model.apply(variables, tokens[:, :-1], dropout_seeds=seeds)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(variables)
    if axis:
        value, gradients = jax.lax.pmean((value, gradients), axis)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(variables, updates), state, value


mapped, sharded = jax.pmap(lambda *args: step(*args, axis="rows"), "rows"), jax.jit(step)
by_row = jax.NamedSharding(jax.make_mesh((devices,), ("rows",), (jax.sharding.AxisType.Auto,)), jax.P("rows"))
one = initial, optimizer.init(initial)
copies = jax.tree.map(lambda x: np.stack([x] * devices), one)
for n in range(3):
    # Dropout follows each row's seed, so it does not matter which device has the row.
    batch = tokens, np.asarray(tj.dropout_seeds(jax.random.key(n), len(tokens)))
    *copies, losses = mapped(*copies, *(x.reshape(devices, -1, *x.shape[1:]) for x in batch))
    *one, loss = sharded(*one, *jax.device_put(batch, by_row))
    np.testing.assert_allclose(np.asarray(losses), loss, rtol=1e-5)
    print(f"step {n + 1}: loss {loss:.4f} both ways, on {devices} device(s)")
