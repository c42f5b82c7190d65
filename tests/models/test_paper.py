"""The base model against the paper's equations, written out again in NumPy."""

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.support import random_params
from transformer_jax.config import load_config
from transformer_jax.training.costs import parameter_count


def linear(p, x):
    return x @ p["kernel"] + p["bias"]


def layer_norm(p, x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]


def multi_head(p, x, memory, causal=False):
    heads = []
    for q, k, v in zip(
        *(np.split(linear(p[n], y), 8, -1) for n, y in [("query", x), ("key", memory), ("value", memory)]), strict=True
    ):
        weights = np.exp(q @ k.T / np.sqrt(64))
        weights = np.tril(weights) if causal else weights
        heads.append(weights / weights.sum(-1, keepdims=True) @ v)
    return linear(p["out"], np.concatenate(heads, -1))


def embed(table, ids):
    position, i = np.arange(len(ids))[:, None], np.arange(256)
    encoding = np.zeros((len(ids), 512))
    encoding[:, 0::2], encoding[:, 1::2] = (wave(position / 10000 ** (2 * i / 512)) for wave in (np.sin, np.cos))
    return np.array([table[token] if token >= 0 else np.zeros(512) for token in ids]) * np.sqrt(512) + encoding


def stack(layers, x, memory=None):
    for n in range(6):
        p = jax.tree.map(lambda w, n=n: w[n].astype(np.float64), layers)
        x = layer_norm(p["attention_norm"], x + multi_head(p["attention"], x, x, causal=memory is not None))
        if memory is not None:
            x = layer_norm(p["cross_attention_norm"], x + multi_head(p["cross_attention"], x, memory))
        hidden = np.maximum(0, linear(p["feed_forward"]["up"], x))
        x = layer_norm(p["feed_forward_norm"], x + linear(p["feed_forward"]["down"], hidden))
    return x


def test_base_layers_follow_the_equations():
    config = load_config("base", {"model.vocab_size": 50, "model.dtype": "float32"}).model
    params = jax.tree.map_with_path(lambda path, x: x + (path[-1].key == "scale"), random_params(config, scale=0.02))
    source, target, table = [5, 9, 2, 30, 0], [-1, 7, 41, 8], params["embedding"]["tokens"]
    memory = stack(params["encoder"]["layers"], embed(table, source))
    expected = stack(params["decoder"]["layers"], embed(table, target), memory) @ table.T
    logits = jax.jit(tj.EncoderDecoder(config).apply)({"params": params}, np.array([source]), np.array([target]))
    np.testing.assert_allclose(logits[0], expected, atol=2e-5)


@pytest.mark.parametrize(("name", "d", "ff", "millions"), [("base", 512, 2048, 63.1), ("big", 1024, 4096, 214.2)])
def test_parameter_count_follows_from_the_layers(name, d, ff, millions):
    attention, feed_forward, norm = 4 * (d * d + d), 2 * d * ff + ff + d, 2 * d
    expected = 37_000 * d + 6 * (attention + feed_forward + 2 * norm) + 6 * (2 * attention + feed_forward + 3 * norm)
    assert parameter_count(load_config(name).model) == expected
    assert round(expected / 1e6, 1) == millions


@pytest.mark.parametrize(("name", "count"), [("gpt2", 124_439_808), ("bert", 109_514_298)])
def test_other_recipes_have_the_published_sizes(name, count):
    assert parameter_count(load_config(name).model) == count
