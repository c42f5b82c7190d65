import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import random_params, small_config
from transformer_jax.config.schema import OptimizerConfig
from transformer_jax.training.optimizers import make_optimizer
from transformer_jax.training.schedules import paper_learning_rate, schedule


def test_the_papers_schedule_starts_at_step_one():
    rate = schedule(OptimizerConfig(), 512, 100_000)
    assert [rate(step) for step in (1, 4000, 16_000)] == pytest.approx([1.747e-7, 6.988e-4, 3.494e-4], rel=1e-3)
    steps = 1, 50, 3999, 4001, 100_000
    assert [rate(step) for step in steps] == pytest.approx([paper_learning_rate(step, 512, 4000) for step in steps])
    optimizer = make_optimizer(OptimizerConfig(), rate, jnp.float32)
    ones = {"kernel": jnp.ones(1)}
    assert optimizer.update(ones, optimizer.init(ones), ones)[0]["kernel"][0] == pytest.approx(-1.747e-7, rel=1e-3)


def test_other_schedules():
    def rates(name):
        return [
            schedule(OptimizerConfig(schedule=name, learning_rate=1, warmup=0.1), 8, 100)(s) for s in (5, 20, 55, 100)
        ]

    assert rates("trapezoid") == pytest.approx([0.5, 1, 46 / 70, 1 / 70])
    assert rates("linear") == pytest.approx([0.5, 81 / 91, 46 / 91, 1 / 91])
    assert rates("cosine") == pytest.approx([0.5, 0.1 + 0.9 * np.cos(np.pi / 18) ** 2, 0.55, 0.1])
    assert rates("constant") == pytest.approx([0.5, 1, 1, 1])


def first_update(params, gradients, **fields):
    config = OptimizerConfig(schedule="constant", warmup=0, **fields)
    optimizer = make_optimizer(config, schedule(config, 16, 10), jnp.float32)
    return jax.jit(lambda: optimizer.update(gradients, optimizer.init(params), params)[0])()


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_decay_spares_stacked_gains_and_biases(name):
    ones = jax.tree.map(np.ones_like, random_params(small_config(kind="decoder")))
    updates = first_update(ones, jax.tree.map(np.zeros_like, ones), name=name, learning_rate=0.1, weight_decay=0.1)
    for path, value in jax.tree.leaves_with_path(optax.apply_updates(ones, updates)):
        np.testing.assert_allclose(value, 1 if path[-1].key in ("scale", "bias") else 0.99, rtol=1e-6)


def test_muon_equals_optaxs_on_each_layers_matrix():
    params = random_params(small_config(kind="decoder"))
    updates, peer = first_update(params, params, name="muon", learning_rate=1), optax.contrib.scale_by_muon()
    for name in "up", "down":
        gradient = params["decoder"]["layers"]["feed_forward"][name]["kernel"][1]
        expected = peer.update(gradient, peer.init(gradient))[0] * -0.2 * 24**0.5
        np.testing.assert_allclose(updates["decoder"]["layers"]["feed_forward"][name]["kernel"][1], expected, atol=1e-4)
    np.testing.assert_allclose(updates["embedding"]["tokens"], -np.sign(params["embedding"]["tokens"]), atol=1e-4)


def test_the_embedding_rate_scales_only_the_token_tables_and_not_their_decay():
    params = random_params(small_config(kind="decoder"))
    settings = {"name": "adamw", "learning_rate": 1, "weight_decay": 0.1, "embedding_rate": 0.25}
    updates = first_update(params, params, **settings)
    for (path, update), value in zip(jax.tree.leaves_with_path(updates), jax.tree.leaves(params), strict=True):
        rate = 0.25 if path[-1].key == "tokens" else 1
        decay = 0 if path[-1].key in ("scale", "bias") else 0.1
        np.testing.assert_allclose(update, -rate * np.sign(value) - decay * value, atol=1e-4)


def test_clipping_comes_before_the_moments():
    gradients = {"kernel": jnp.array([30.0, 40.0])}
    updates = first_update(gradients, gradients, learning_rate=1, clip=1, epsilon=1.0)
    np.testing.assert_allclose(updates["kernel"], [-0.6 / 1.6, -0.8 / 1.8], rtol=1e-5)
