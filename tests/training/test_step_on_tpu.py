"""A training step as it is lowered for a TPU, which gathers, scatters and sorts single elements slowly."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from tests.support import assert_trees_close
from transformer_jax.config import load_config
from transformer_jax.kernels.loss import cross_entropy
from transformer_jax.layers.positions import relative_bias
from transformer_jax.parallel import sharding
from transformer_jax.parallel.mesh import AXES
from transformer_jax.tools import synthetic
from transformer_jax.tools.benchmark.train import trainer_for


def lowered_step(config):
    device = AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = AbstractMesh((1, 2, 1, 1, 2), AXES, (AxisType.Auto,) * 5, abstract_device=device)
    batch = synthetic.training_batch(config)
    rows = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, sharding.ROWS)), batch
    )
    with mock.patch.object(jax, "default_backend", lambda: "tpu"):
        trainer = trainer_for(config, batch, mesh)
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(trainer.update).trace(trainer.abstract_state, rows, jax.ShapeDtypeStruct((), jnp.int32))
            return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("base", {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.positions": "relative"}),
        ("gpt2", {"model.decoder_layers": 1}),
        pytest.param("base", {}, marks=pytest.mark.slow),
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
        pytest.param("bert", {}, marks=pytest.mark.slow),
    ],
)
def test_only_rows_of_embeddings_are_gathered(recipe, settings):
    config = load_config(recipe, settings | {"train.batch_tokens": 8192})
    program = lowered_step(config)
    slices = re.findall(r'"stablehlo\.gather".*slice_sizes = array<i64: ([^>]*)>', program)
    assert set(slices) == {f"1, {config.model.width}"}
    assert program.count('"stablehlo.scatter"') <= len(slices)  # their gradients
    assert "stablehlo.sort" not in program


def test_what_a_tpu_does_in_place_of_gathering_gives_the_same_values():
    rng = np.random.default_rng(0)
    queries, keys, labels = rng.integers(0, 30, (2, 5)), rng.integers(0, 30, (2, 6)), rng.integers(0, 8, (2, 5))

    def loss(table):
        features = relative_bias(table, queries, keys, 20, causal=False).transpose(0, 2, 3, 1).sum(2)[:, None]
        return cross_entropy(features, table, None, labels, jnp.ones((2, 5)), 0.1).objective

    table = rng.standard_normal((8, 3), np.float32)
    expected = jax.jit(jax.value_and_grad(loss))(table)
    with mock.patch.object(jax.lax, "platform_dependent", side_effect=lambda *args, tpu, default: tpu(*args)) as choice:
        assert_trees_close(jax.jit(jax.value_and_grad(loss))(table), expected, rtol=1e-5, atol=1e-5)
    assert choice.call_count >= 2
