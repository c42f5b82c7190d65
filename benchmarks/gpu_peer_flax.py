"""Flax's WMT example, for gpu_peers.py, which runs this. It prints milliseconds.

The model and the beam search are the example's own, imported from a checkout of google/flax. Its train.py needs
TensorFlow, so the calls are made here: in bfloat16, with no dropout on attention weights and no accuracy metric.
"""

import functools
import importlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from transformer_jax.config import load_config
from transformer_jax.timing import median_ms
from transformer_jax.tools import synthetic, workloads

NO_TOKEN = -1  # as the end token, so that no beam finishes early


def build(shape, **mode):
    example = importlib.import_module("models")
    settings = example.TransformerConfig(
        vocab_size=shape.vocab_size,
        output_vocab_size=shape.vocab_size,
        share_embeddings=True,
        logits_via_embedding=True,
        dtype=jnp.bfloat16,
        emb_dim=shape.width,
        qkv_dim=shape.width,
        mlp_dim=shape.ff_width,
        num_heads=shape.heads,
        num_layers=shape.decoder_layers,
        max_len=shape.max_length,
        dropout_rate=shape.dropout,
        attention_dropout_rate=shape.attention_dropout,
        **mode,
    )
    return example.Transformer(settings)


def initial_params(shape):
    one = jnp.ones((1, 1), jnp.int32)
    return jax.jit(build(shape, deterministic=True).init)(jax.random.key(0), one, one)["params"]


def train(config):
    model = build(config.model)
    optimizer = optax.adamw(1e-4)
    batch = synthetic.training_batch(config)
    inputs = {"inputs": batch.inputs["source"], "targets": batch.labels}  # the model shifts the targets itself
    for theirs, ours in ("inputs", "source"), ("targets", "target"):
        segments = batch.inputs[f"{ours}_segment_ids"]
        inputs |= {f"{theirs}_segmentation": segments, f"{theirs}_positions": workloads.positions(segments)}

    def loss(params, inputs, key):
        logits = model.apply({"params": params}, **inputs, rngs={"dropout": key})
        wanted = optax.smooth_labels(jax.nn.one_hot(inputs["targets"], logits.shape[-1]), config.train.label_smoothing)
        return optax.softmax_cross_entropy(logits, wanted).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, inputs):
        params, moments, key = state
        key, dropout_key = jax.random.split(key)
        value, gradients = jax.value_and_grad(loss)(params, inputs, dropout_key)
        changes, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, changes), moments, key), value

    params = initial_params(config.model)
    inputs = jax.device_put(inputs)
    state = params, optimizer.init(params), jax.random.key(1)

    def step():
        nonlocal state
        state, value = update(state, inputs)
        return value

    return median_ms(step, sample_seconds=0.5)


def decode(config, batch, length):
    """Beam search with random weights: `length` tokens in, and as many out."""
    search = importlib.import_module("decode")
    model = build(config.model, deterministic=True, decode=True)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), initial_params(config.model))
    beams = config.decode.beams
    ids = np.random.default_rng(0).integers(2, config.model.vocab_size, (batch, length))

    @jax.jit
    def translate(params, source):
        memory = model.apply({"params": params}, source, method="encode")
        per_beam = [search.flat_batch_beam_expand(x, beams) for x in (memory, source)]

        def step(tokens, cache):
            variables = {"params": params, "cache": cache}
            logits, changed = model.apply(variables, *per_beam, tokens, method="decode", mutable="cache")
            return logits[:, 0], changed["cache"]

        shapes = jax.eval_shape(model.init, jax.random.key(0), source, source)["cache"]
        empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        options = {"beam_size": beams, "alpha": config.decode.alpha, "eos_id": NO_TOKEN}
        return search.beam_search(source, empty, step, max_decode_len=length + 1, **options)[0]  # after a start token

    return median_ms(lambda: np.asarray(translate(params, ids)), repeats=3)


if __name__ == "__main__":
    folder, task, recipe, settings, *sizes = sys.argv[1:]
    sys.path.insert(0, folder)
    config = load_config(recipe, json.loads(settings))
    print(train(config) if task == "train" else decode(config, *map(int, sizes)))
