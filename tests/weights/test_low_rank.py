"""LoRA's kind of weight, against the matrix that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from jax.sharding import PartitionSpec as P

from tests.support import MODERN, assert_trees_close, random_like, random_params, small_config
from transformer_jax.errors import InputError
from transformer_jax.models import build, param_shapes
from transformer_jax.training.step import merge
from transformer_jax.weights import lora
from transformer_jax.weights.low_rank import LowRank, merged
from transformer_jax.weights.matmul import matmul
from transformer_jax.weights.partitioning import partition_specs


@pytest.fixture(scope="module")
def shapes():
    return param_shapes(small_config(head="transform"))


def random_factors(params, targets=(), seed=1):
    paths = lora.target_paths(params, targets)
    return random_like(jax.eval_shape(lambda: lora.new_factors(params, paths, 2, jax.random.key(0))), seed)


def test_a_matmul_adds_the_scaled_update():
    x, base, a, b = (np.random.default_rng(0).normal(size=shape) for shape in ((3, 4), (4, 5), (4, 2), (2, 5)))
    weight = LowRank(base, a, b, 0.5)
    np.testing.assert_allclose(jax.jit(matmul)(x, weight), x @ (base + 0.5 * a @ b), atol=1e-5)
    np.testing.assert_allclose(weight.merged(), base + 0.5 * a @ b, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"scan_layers": True}, {"remat": "full"}])
def test_a_model_and_its_gradients_are_those_of_the_merged_weights(fields):
    config = small_config(**MODERN, **fields)
    params = random_params(config)
    tokens = jnp.arange(12).reshape(2, 6)

    def loss(factors, as_weights):
        weights = as_weights(lora.attached(merge(factors, params), 0.3))
        return jnp.sin(build(config).apply({"params": weights}, tokens, tokens)).mean()

    measure = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    factors = random_factors(params)
    assert_trees_close(measure(factors, lambda weights: weights), measure(factors, merged), atol=1e-5)


def test_targets_are_whole_names_in_a_path(shapes):
    def modules(*targets):
        return [path.removesuffix("/kernel") for path in lora.target_paths(shapes, targets)]

    assert len(modules()) == 6 + 10 and "head/transform" not in modules()
    assert modules("attention/query") == ["decoder/layers/attention/query", "encoder/layers/attention/query"]
    assert modules("transform", "encoder/layers/feed_forward/up") == [
        "encoder/layers/feed_forward/up",
        "head/transform",
    ]
    with pytest.raises(InputError, match=r"'q_proj'.*attention/query"):
        modules("query", "q_proj")


def test_each_factor_is_split_as_its_side_of_the_matrix(shapes):
    specs = partition_specs(random_factors(shapes), {"embed": "fsdp", "heads": "tensor"})
    attention = specs["encoder"]["layers"]["attention"]
    assert attention["query"] == {"lora_a": P(None, "fsdp", None), "lora_b": P(None, None, "tensor")}
    assert attention["out"] == {"lora_a": P(None, "tensor", None), "lora_b": P(None, None, "fsdp")}


def test_the_mean_of_adapters_gives_the_mean_of_their_models(shapes):
    params = random_like(shapes)
    adapters = [
        merge(random_factors(shapes, seed=seed), {"head": {"norm": random_like(shapes["head"]["norm"], seed)}})
        for seed in range(3)
    ]

    def model_of(adapter):
        return traverse_util.flatten_dict(merged(lora.attached(merge(params, adapter), 2.0)))

    expected = jax.tree.map(lambda *arrays: sum(arrays) / 3, *map(model_of, adapters))
    assert_trees_close(model_of(lora.mean(adapters)), expected, atol=1e-5)
