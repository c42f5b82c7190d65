import functools

import jax
import numpy as np

import transformer_jax as tj
from tests.support import random_params, small_config

# The relative bias and the window read each slot's position, which must move with its keys.
FIELDS = {"positions": "relative", "window": 4, "encoder_layers": 1, "decoder_layers": 1}
TOKENS = np.random.default_rng(0).integers(0, 20, (12, 2, 2))


def methods(module, first):
    apply = functools.partial(module.apply, {"params": random_params(module.config)})
    return functools.partial(apply, method=first), jax.jit(functools.partial(apply, method="step"))


def test_a_row_goes_on_alike_in_a_ring_that_has_wrapped_and_shrunk():
    start, step = methods(tj.EncoderDecoder(small_config(**FIELDS)), "start")
    source, segment_ids = np.arange(16).reshape(2, 8), np.array([[1] * 8, [1] * 3 + [0] * 5])
    busy = alone = jax.jit(start, static_argnums=(2, 3))(source, segment_ids, 2, 7)
    for tokens in TOKENS[:5]:
        busy = step(tokens, busy)[1]
    busy = busy.replace_rows(np.arange(2), alone)
    for i, tokens in enumerate(TOKENS[5:11]):
        (logits, busy), (expected, alone) = step(tokens, busy), step(tokens, alone)
        np.testing.assert_allclose(logits[1], expected[1], atol=1e-5)
        busy, alone = (cache.follow(tokens % 2) for cache in (busy, alone))
        busy = busy.shrink(6, 4) if i == 2 else busy


def test_a_prompt_goes_on_alike_wherever_the_ring_stands():
    prefill, step = methods(tj.DecoderOnly(small_config(kind="decoder", **FIELDS)), "prefill")
    busy = alone = jax.jit(prefill, static_argnums=2)(np.arange(8).reshape(2, 4), np.array([4, 2]), 5)[1]
    for tokens in TOKENS[:3, :, :1]:
        busy = step(tokens, busy)[1]
    busy = busy.replace_rows(np.array([1, 0]), alone)
    for tokens in TOKENS[3:8, :, :1]:
        (logits, busy), (expected, alone) = step(tokens[::-1], busy), step(tokens, alone)
        np.testing.assert_allclose(logits[::-1], expected, atol=1e-5, equal_nan=False)
