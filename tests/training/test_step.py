import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from tests.support import MODERN, assert_trees_close, random_like, small_config
from transformer_jax.config.schema import Config, OptimizerConfig, TrainConfig
from transformer_jax.errors import InputError
from transformer_jax.kernels.attention import gpu, interpret
from transformer_jax.parallel import sharding
from transformer_jax.parallel.mesh import AXES, make_mesh
from transformer_jax.tools import synthetic
from transformer_jax.tools.benchmark.train import trainer_for
from transformer_jax.tools.plan.collectives import collective_bytes
from transformer_jax.training.costs import decoding_flops, step_flops

needs_gpu_interpreter = pytest.mark.skipif(gpu.uninterpretable() is not None, reason=f"{gpu.uninterpretable()}")
KERNELS = ["tpu", pytest.param("gpu", marks=needs_gpu_interpreter)]
ALONE = [{"data": 8}, {"fsdp": 8}, {"tensor": 4}, {"context": 4}]
DENSE_AXES = [axis for axis in AXES if axis != "expert"]
PAIRS = [{a: 2, b: 2} for i, a in enumerate(DENSE_AXES) for b in DENSE_AXES[:i]]
TRIPLES = [{axis: 2 for axis in DENSE_AXES if axis != left_out} for left_out in DENSE_AXES]


def make_config(rows=8, train=(), optimizer="adam", **model):
    shape = {"encoder_layers": 1, "decoder_layers": 1, "max_length": 16, "attention_dropout": 0.1, "kv_heads": 2}
    model = small_config(**shape | model)
    train = TrainConfig(batch_tokens=rows * model.max_length, **dict(train))
    # A large epsilon, since Adam would blow up the rounding errors of gradients that are zero in theory.
    return Config(model, optimizer=OptimizerConfig(optimizer, learning_rate=0.02, warmup=0, epsilon=1e-3), train=train)


def setup(mesh=(), rows=8, **settings):
    config = make_config(rows, **settings)
    model = config.model
    axes = {"data": 1} | dict(mesh)
    mesh = make_mesh(**axes, devices=jax.devices()[: np.prod(list(axes.values()))])
    batch = synthetic.training_batch(config, sentence_tokens=model.max_length // 3)
    batch = batch._replace(weights=batch.weights * (np.arange(model.max_length) <= 2 * np.arange(rows)[:, None]))
    return trainer_for(config, batch, mesh), jax.device_put(batch, NamedSharding(mesh, sharding.ROWS))


def params_for(trainer, scale=0.4):
    return random_like(trainer.state_shapes.params, scale=scale)


def loss_curve(trainer, batch):
    state = trainer.initial_state(params_for(trainer))
    update = trainer.compile(batch)
    losses = []
    for step in range(1, 4):
        state, metrics = update(state, batch, np.int32(step))
        losses.append((metrics.loss.item(), metrics.gradient_norm.item()))
    return np.array(losses)


@functools.cache
def one_device_curve(**settings):
    return loss_curve(*setup(**settings))


def gradients(trainer, batch, step=1):
    with jax.set_mesh(trainer.mesh):
        params = params_for(trainer, scale=0.2)
        return jax.device_get(jax.jit(trainer.gradients)(params, batch, step)[0])


@pytest.mark.parametrize(
    "mesh", [*ALONE, TRIPLES[0], *(pytest.param(m, marks=pytest.mark.slow) for m in PAIRS + TRIPLES[1:])], ids=str
)
def test_every_mesh_gives_the_one_device_losses(mesh):
    np.testing.assert_allclose(loss_curve(*setup(mesh)), one_device_curve(), rtol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        MODERN
        | {"kind": "decoder", "optimizer": "muon", "train": (("rdrop", 2.0), ("accumulate", 2)), "vocab_size": 21},
        {"kind": "encoder", "positions": "learned", "head": "transform", "output_bias": True, "scan_layers": True},
    ],
    ids=["decoder", "encoder"],
)
def test_the_other_models_on_a_mesh(settings):
    np.testing.assert_allclose(loss_curve(*setup(TRIPLES[0], **settings)), one_device_curve(**settings), rtol=2e-5)


@pytest.mark.parametrize(
    "mesh", [TRIPLES[0], *(pytest.param(m, marks=pytest.mark.slow) for m in ALONE + TRIPLES[1:])], ids=str
)
def test_every_mesh_gives_the_one_device_losses_through_a_kernel(mesh):
    with interpret("tpu"):
        np.testing.assert_allclose(loss_curve(*setup(mesh, attention="pallas")), one_device_curve(), rtol=2e-5)


@pytest.mark.parametrize("kernel", KERNELS if jax.default_backend() == "cpu" else ["hardware"])
def test_a_whole_step_through_a_kernel_gives_the_xla_loss_and_gradients(kernel):
    shape = {"max_length": 80, "heads": 2, "kv_heads": 1, "dtype": "float32" if kernel == "tpu" else "bfloat16"}

    def run(attention):
        trainer, batch = setup(attention=attention, **shape)
        loss, tree = gradients(trainer, jax.tree.map(lambda x: x[-2:], jax.device_get(batch)))
        return loss, np.concatenate([x.ravel() for x in jax.tree.leaves(tree)])

    with contextlib.nullcontext() if kernel == "hardware" else interpret(kernel):
        loss, gradient = run("pallas")
    (expected_loss, expected), tolerance = run("xla"), 1e-5 if kernel == "tpu" else 1e-2
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    assert np.linalg.norm(gradient - expected) < tolerance * np.linalg.norm(expected)


def test_accumulation_equals_one_batch_however_unequal_its_parts():
    settings = {"kind": "decoder"}
    whole, parts = (gradients(*setup(train={"accumulate": n, "rdrop": 1.0}, **settings)) for n in (1, 4))
    assert_trees_close(parts, whole, atol=1e-6)


def test_dropout_changes_with_the_step_and_nothing_to_score_gives_zeros():
    trainer, batch = setup(kind="encoder")
    assert gradients(trainer, batch, 1)[0] == gradients(trainer, batch, 1)[0] != gradients(trainer, batch, 2)[0]
    empty = jax.tree.map(lambda x: x * 0, batch)
    assert not any(np.any(x) for x in jax.tree.leaves(gradients(trainer, empty)))


def test_data_parallelism_only_sums_each_gradient_once():
    trainer, batch = setup({"data": 8}, vocab_size=24)
    traffic = collective_bytes(trainer.compile(batch).as_text())
    params = trainer.abstract_state.params
    # The tied table has a gradient from each of its three uses.
    most = 4 * (sum(x.size for x in jax.tree.leaves(params)) + 2 * params["embedding"]["tokens"].size) + 64
    assert list(traffic) == ["all-reduce"] and most / 2 < traffic["all-reduce"] <= most


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_fsdp_state_falls_as_one_over_the_devices(optimizer):
    def bytes_per_device(n):
        state = setup({"fsdp": n}, optimizer=optimizer, width=512, ff_width=2048)[0].abstract_state
        return sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(state))

    assert [bytes_per_device(n) * n / bytes_per_device(1) for n in (2, 8)] == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh": {"tensor": 8}}, r"mesh\.tensor=8 must divide the 4 heads .* Try mesh\.tensor=4"),
        ({"mesh": {"context": 3}}, r"mesh\.context=3 must divide rows of 16 .* Try mesh\.context=1"),
        ({"mesh": {"data": 3}}, r"makes 8 rows of 16, .* 3 data and fsdp shard.* Try train\.batch_tokens=384"),
        ({"mesh": {"data": 16}}, r"mesh\.data=16 does not fit 8 device.* Try mesh\.data=-1"),
    ],
)
def test_a_mesh_that_does_not_fit_names_one_that_would(settings, message):
    with pytest.raises(InputError, match=message):
        setup(**settings)


def test_flops_count_real_tokens_and_visible_pairs():
    _, batch = setup()
    ids = {"source_segment_ids": np.array([[1, 1, 2, 0]]), "target_segment_ids": np.array([[1, 2, 2, 2]])}
    layer, pairs = 4 * 16 * 16 + 2 * 16 * 24, (4 + 1) + (1 + 6) + (2 + 3)
    products = (3 + 4) * (layer + 2 * 16 * 16) + 4 * 16 * 20 + pairs * 2 * 16
    assert step_flops(make_config(kv_heads=None), batch._replace(inputs=ids)) == 6 * products


def test_decoding_flops_count_each_beam_and_the_source_once():
    layer, table, pair = 4 * 16 * 16 + 2 * 16 * 24, 16 * 20, 2 * 16
    translator = small_config(encoder_layers=1, decoder_layers=1)
    source, beam = 3 * (layer + 2 * 16 * 16) + 9 * pair, 2 * (layer + 2 * 16 * 16 + table) + (3 + 6) * pair
    assert decoding_flops(translator, given=3, made=[2], beams=4) == 2 * (source + 4 * beam)
    decoder = small_config(kind="decoder", decoder_layers=1)
    assert decoding_flops(decoder, given=3, made=[2], beams=1) == 2 * (4 * layer + 2 * table + 10 * pair)
