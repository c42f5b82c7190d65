import functools

import jax
import numpy as np
import pytest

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


def test_a_windowed_layer_keeps_only_its_window():
    config = small_config(window=4, window_pattern="wf")
    tokens = np.ones((1, 8), np.int32)
    prefill, _ = methods(tj.DecoderOnly(config), "prefill")
    start, _ = methods(tj.EncoderDecoder(config), "start")
    prompted = jax.eval_shape(lambda: prefill(tokens, np.array([8]), 20)[1])
    started = jax.eval_shape(lambda: start(tokens, tokens, 3, 20))
    assert [layer.keys.shape[2] for layer in prompted.layers] == [4, 28]
    assert [layer.keys.shape[2] for layer in started.layers] == [3 * 4, 3 * 20]


@pytest.mark.parametrize(
    "fields",
    [
        {"positions": "rope", "window": 4, "window_pattern": "wf"},
        pytest.param({"positions": "relative", "window": 16}, marks=pytest.mark.slow),
        pytest.param({"positions": "learned"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_cache_that_is_cut_back_and_extended_gives_the_logits_of_the_whole_text(fields):
    module = tj.DecoderOnly(small_config(kind="decoder", **fields))
    text = np.random.default_rng(0).integers(0, 20, (2, 20))
    rows = np.arange(2)
    expected = jax.jit(methods(module, "__call__")[0])(text)
    prefill, step = methods(module, "prefill")
    extend, _ = methods(module, "extend")

    done = np.array([6, 2])
    _, cache = jax.jit(prefill, static_argnums=2)(text[:, :7], done, 2)
    _, cache = step(np.zeros((2, 1), int), cache)  # a token that is taken back
    added = np.array([3, 8])
    more = text[rows[:, None], done[:, None] + np.arange(8)]
    logits, cache = jax.jit(extend, static_argnums=3)(more, added, cache.truncated(done), 18)
    for position in done + added + np.arange(7)[:, None]:
        np.testing.assert_allclose(logits.reshape(2, -1), expected[rows, position - 1], atol=1e-5)
        logits, cache = step(text[rows, position][:, None], cache)
