"""Attention to an int8 cache, against equation 1 in NumPy."""

import jax
import numpy as np
import pytest

from transformer_jax.kernels.attention.int8 import attend_to_int8
from transformer_jax.layers.kv_cache import KeyValues


@pytest.mark.parametrize(("kv_heads", "scale", "soft_cap"), [(4, None, None), (2, 0.4, 1.0)])
def test_it_is_equation_1_up_to_rounding(kv_heads, scale, soft_cap):
    random = np.random.default_rng(0)
    q = random.normal(size=(2, 3, 4, 16))
    # Vectors of unlike sizes need a scale each, and those of an empty slot are zeros.
    keys, values = random.normal(size=(2, 2, kv_heads, 9, 16)) * random.uniform(0.1, 2, size=(2, 2, kv_heads, 9, 1))
    keys[:, :, -1] = values[:, :, -1] = 0
    mask = (random.random((2, 1, 3, 9)) < 0.6) | (np.arange(9) == 0)
    bias = random.normal(size=(1, 4, 3, 9))

    scores = np.einsum("bqhd,bhkd->bhqk", q, keys.repeat(4 // kv_heads, axis=1)) * (scale or 0.25)
    weights = np.exp((soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + bias) * mask
    weights /= weights.sum(-1, keepdims=True)
    expected = np.einsum("bhqk,bhkd->bqhd", weights, values.repeat(4 // kv_heads, axis=1))

    @jax.jit
    def attend(q, cache):
        return attend_to_int8(q, *cache.as_type(np.int8), mask=mask, bias=bias, scale=scale, soft_cap=soft_cap)

    error = np.abs(attend(q, KeyValues(keys, values)) - expected).max()
    assert 1e-4 < error / np.abs(expected).max() < 0.015


def test_many_small_weights_beside_a_large_one_are_not_rounded_away():
    """As when a summariser rests half its attention on its source's first token."""
    values = np.random.default_rng(0).normal(loc=1, size=(2, 1, 512, 16))
    weights = np.array([0.5] + [0.5 / 511] * 511)
    bias = np.log(weights).reshape(1, 1, 1, -1)

    @jax.jit
    def attend(q, cache):
        return attend_to_int8(q, *cache.as_type(np.int8), mask=None, bias=bias, scale=None, soft_cap=None)

    found = attend(np.zeros((2, 3, 1, 16)), KeyValues(np.zeros_like(values), values))
    np.testing.assert_allclose(found, (weights @ values)[:, None].repeat(3, axis=1), atol=0.02)
