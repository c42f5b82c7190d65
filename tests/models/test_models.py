import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import transformer_jax as tj
from tests.support import MODERN, assert_trees_close, random_params, small_config
from transformer_jax.models import build, initial_params

VARIANTS = {
    "paper": {},
    "learned": {
        "positions": "learned",
        "pre_norm": True,
        "activation": "gelu",
        "separate_positions": True,
        "first_position": 2,
    },
    "rope, grouped, windowed": MODERN
    | {
        "kv_heads": 2,
        "window": 3,
        "window_pattern": "wf",
        "window_rope_base": 50.0,
        "rope_scaling": "linear",
        "rope_factor": 2,
    }
    | {"qk_norm": True, "qkv_bias": True, "output_norm": True, "attention_soft_cap": 1.0, "logit_soft_cap": 2.0},
    "relative": {"positions": "relative", "relative_buckets": 8, "relative_max_distance": 6, "head_dim": 6},
}
variants = pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)


def method(config, name="__call__", **static):
    return jax.jit(functools.partial(build(config).apply, {"params": random_params(config)}, method=name, **static))


@variants
def test_packed_pairs_do_not_see_each_other(fields):
    logits = method(small_config(**fields))
    packed = logits(
        *np.array([[[3, 4, 0, 9, 0, 0]], [[-1, 5, 6, -1, 7, 0]], [[2, 2, 2, 1, 1, 0]], [[2, 2, 2, 1, 1, 0]]])
    )
    first, second = (
        logits(*np.array([[source + [11] * (6 - n)], [target + [12] * (6 - n)], *[[[1] * n + [0] * (6 - n)]] * 2]))[
            0, :n
        ]
        for source, target, n in [([3, 4, 0], [-1, 5, 6], 3), ([9, 0], [-1, 7], 2)]
    )
    np.testing.assert_allclose(packed[0, :5], np.concatenate([first, second]), atol=1e-5)


@variants
def test_cached_generation_equals_uncached_alone_or_beside_a_longer_prompt(fields):
    config, tokens = small_config(kind="decoder", **fields), np.random.default_rng(0).integers(0, 20, (2, 13))
    expected, lengths, rows = method(config)(tokens), np.array([2, 9]), np.arange(2)
    logits, cache = method(config, "prefill", steps=4)(tokens[:, :9], lengths)
    step = method(config, "step")
    for i in range(4):
        np.testing.assert_allclose(logits.reshape(2, -1), expected[rows, lengths + i - 1], atol=1e-5)
        logits, cache = step(tokens[rows, lengths + i][:, None], cache)


@variants
def test_beams_that_share_a_cache_equal_uncached_decoding(fields):
    config, rng = small_config(**fields), np.random.default_rng(0)
    source, ids = np.array([[3, 4, 5, 0]]), np.array([[1, 1, 1, 0]])
    cache, step = method(config, "start", beams=3, steps=6)(source, ids), method(config, "step")
    history = np.full((3, 1), -1)
    for _ in range(5):
        _, cache = step(history[None, :, -1], cache)
        parents = rng.integers(0, 3, 3)
        cache, history = cache.follow(parents[None]), np.c_[history[parents], rng.integers(0, 20, 3)]
    expected = method(config)(source[:, :3].repeat(3, 0), history)[:, -1]
    np.testing.assert_allclose(step(history[None, :, -1], cache)[0][0], expected, atol=1e-5)


def test_a_window_hides_far_tokens_unless_a_layer_is_full():
    tokens = np.array([[1, 2, 3, 4, 5, 6], [9, 2, 3, 4, 5, 6]])
    for pattern, reaches in {"w": False, "wf": True}.items():
        logits = method(small_config(kind="decoder", window=2, window_pattern=pattern))(tokens)
        assert (np.abs(logits[0, 3] - logits[1, 3]).max() > 1e-4) == reaches


def test_scanning_and_rematerialising_change_no_gradient():
    config = small_config(kind="decoder", window=2, window_pattern="wf", attention_dropout=0.1)
    tokens, seeds = np.array([[1, 2, 3, 4, 5]]), jnp.array([7], jnp.uint32)

    def gradient(**fields):
        model = build(dataclasses.replace(config, **fields))
        return jax.jit(jax.grad(lambda p: model.apply({"params": p}, tokens, dropout_seeds=seeds).var()))(
            random_params(config)
        )

    expected = gradient()
    assert_trees_close(gradient(scan_layers=True, remat="full"), expected, atol=1e-5)
    assert_trees_close(gradient(remat="products"), expected, atol=1e-5)


def test_layers_start_different_and_stacked():
    params = jax.jit(initial_params, static_argnums=0)(small_config(kind="encoder"), jax.random.key(0))
    kernel = params["encoder"]["layers"]["attention"]["query"]["kernel"]
    assert kernel.shape == (2, 16, 16) and np.abs(kernel[0] - kernel[1]).max() > 0.1


def test_ids_or_positions_past_their_table_are_not_clamped():
    config = small_config(kind="decoder", positions="learned", max_length=4, decoder_layers=1)
    assert np.isnan(method(config)(np.array([[20]]))).all()
    with pytest.raises(ValueError, match=r"5 tokens .* 4 positions"):
        method(config)(np.ones((1, 5), int))


@pytest.mark.parametrize("axis_type", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit])
@pytest.mark.parametrize("variant", ["learned", "rope, grouped, windowed", "relative"])
def test_models_run_on_a_mesh_that_is_not_ours(axis_type, variant):
    config = small_config(**VARIANTS[variant], encoder_layers=1, decoder_layers=1)
    model, params, rng = tj.EncoderDecoder(config), random_params(config), np.random.default_rng(0)
    inputs = *rng.integers(0, 20, (2, 4, 6)), *np.sort(rng.integers(1, 3, (2, 4, 6))), np.arange(4, dtype=np.uint32)
    gradient = jax.grad(lambda p, *inputs: jnp.square(model.apply({"params": p}, *inputs)).mean())
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        sharded = jax.jit(gradient)(params, *jax.device_put(inputs, NamedSharding(mesh, P("rows"))))
    assert_trees_close(sharded, jax.jit(gradient)(params, *inputs), atol=1e-5)


def test_a_full_cache_stops_sampling_instead_of_overwriting_the_prompt():
    config, prompt = small_config(kind="decoder", decoder_layers=1), np.array([[3, 4, 5, 6, 7, 8]])

    def greedy(steps):
        logits, cache = method(config, "prefill", steps=steps)(prompt, np.array([6]))
        return tj.sample(
            method(config, "step"), cache, logits, jax.random.key(0), end_id=99, max_length=5, temperature=0
        )

    (tokens, lengths), (expected, _) = greedy(2), greedy(5)
    assert lengths.tolist() == [3] and tokens[0].tolist() == [*expected[0, :3].tolist(), 99, 99]
