"""`tj.sample` and `tj.beam_search` on a mesh with Explicit axes give what they give on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import transformer_jax as tj
from tests.support import random_params, small_config

TOKENS = np.arange(2, 10, dtype=np.int32).reshape(4, 2)


def sample_from_our_model(tokens):
    config = small_config(kind="decoder", decoder_layers=1)
    apply = functools.partial(tj.DecoderOnly(config).apply, {"params": random_params(config)})
    logits, cache = apply(tokens, jnp.full_like(tokens[:, 0], 2), 4, method="prefill")
    return tj.sample(functools.partial(apply, method="step"), cache, logits, jax.random.key(0), end_id=0, max_length=4)


def search_our_model(tokens):
    config = small_config(encoder_layers=1, decoder_layers=1)
    apply = functools.partial(tj.EncoderDecoder(config).apply, {"params": random_params(config)})
    cache = apply(tokens, jnp.ones_like(tokens), 2, 4, method="start")
    step = functools.partial(apply, method="step")
    return tj.beam_search(step, cache, tokens[:, 0], end_id=0, max_length=4, beams=2, follow=type(cache).follow)


def search_a_recurrence(tokens):
    def step(tokens, state):
        return jnp.sin((state + tokens)[..., None] * jnp.arange(7)), state + tokens

    return tj.beam_search(step, tokens, tokens[:, 0], end_id=0, max_length=4, beams=2)


@pytest.mark.slow
@pytest.mark.parametrize("decode", [search_a_recurrence, sample_from_our_model, search_our_model])
def test_rows_may_be_split_over_an_explicit_axis(decode):
    expected = jax.jit(decode)(TOKENS)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (AxisType.Explicit,))):
        found = jax.jit(decode)(jax.device_put(TOKENS, P("rows")))
    for array, expected_array in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, expected_array, rtol=1e-4)
