"""Training a mixture of experts: on meshes, in microbatches, and with the other settings."""

import math
import re

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.kernels import h100
from tests.support import MODERN, assert_refused, assert_trees_close, metrics, train_arguments
from tests.training.test_step import DENSE_AXES, gradients, loss_curve, make_config, one_device_curve, params_for, setup
from tests.training.test_step_on_tpu import lowered_step
from transformer_jax.config import load_config
from transformer_jax.config.schema import OptimizerConfig
from transformer_jax.models import param_shapes
from transformer_jax.tools.plan.collectives import collective_bytes
from transformer_jax.training.costs import step_flops
from transformer_jax.training.expert_load import load_figures
from transformer_jax.training.optimizers import make_optimizer
from transformer_jax.weights import lora

EXPERTS = {"experts": 4, "balancing_loss": 0.5}
DECODER = EXPERTS | {"kind": "decoder"}
MESHES = [{"expert": 4}, *({"expert": 2, axis: 2} for axis in DENSE_AXES), {"expert": 2, "fsdp": 2, "tensor": 2}]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [*MESHES, {"fsdp": 2, "context": 2}], ids=str)
def test_every_mesh_gives_the_one_device_losses(mesh):
    np.testing.assert_allclose(loss_curve(*setup(mesh, **EXPERTS)), one_device_curve(**EXPERTS), rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        MODERN | DECODER | {"optimizer": "muon", "train": (("rdrop", 2.0), ("accumulate", 2)), "remat": "products"},
        EXPERTS | {"kind": "encoder", "encoder_layers": 2, "scan_layers": True, "remat": "full"},
    ],
    ids=["decoder", "encoder"],
)
def test_the_other_models_on_a_mesh(settings):
    plain = settings | {"remat": "none", "scan_layers": False}
    found = loss_curve(*setup({"expert": 2, "tensor": 2}, **settings))
    np.testing.assert_allclose(found, one_device_curve(**plain), rtol=2e-5)


@pytest.mark.slow
def test_accumulation_changes_neither_the_balancing_loss_nor_the_load():
    def run(accumulate):
        trainer, batch = setup(train={"accumulate": accumulate, "rdrop": 1.0}, **DECODER)
        with jax.set_mesh(trainer.mesh):
            return batch, jax.device_get(jax.jit(trainer.gradients)(params_for(trainer), batch, 1))

    batch, whole = run(1)
    assert_trees_close(run(4)[1], whole, atol=1e-5)
    _, (load,) = whole
    assert load.sum() == 2 * 2 * np.count_nonzero(batch.inputs["segment_ids"])  # two passes, and two experts each


@pytest.mark.slow
def test_a_batch_with_nothing_to_score_gives_zeros():
    trainer, batch = setup(**DECODER)
    assert not any(np.any(x) for x in jax.tree.leaves(gradients(trainer, jax.tree.map(lambda x: x * 0, batch))))


@pytest.mark.slow
def test_the_expert_axis_splits_the_experts_and_never_gathers_them():
    trainer, batch = setup({"expert": 4}, optimizer="muon", ff_width=4096, **DECODER)
    kernel = trainer.abstract_state.params["decoder"]["layers"]["feed_forward"]["experts"]["up"]["kernel"]
    assert kernel.sharding.shard_shape(kernel.shape) == (1, 1, 16, 4096)
    assert sum(collective_bytes(trainer.compile(batch).as_text()).values()) < 4 * 16 * 4096  # one expert's matrix


def test_an_expert_axis_must_divide_the_experts():
    with pytest.raises(tj.InputError, match=r"mesh\.expert=8 must divide the 4 experts\. Try mesh\.expert=4"):
        setup({"expert": 8}, **DECODER)


def test_flops_count_the_chosen_experts_and_the_router():
    _, batch = setup(kind="decoder")
    dense = step_flops(make_config(kind="decoder", ff_width=2 * 24), batch)
    router = 6 * np.count_nonzero(batch.inputs["segment_ids"]) * 16 * 4
    assert step_flops(make_config(ff_width=24, **DECODER), batch) == dense + router


def test_load_figures_are_multiples_of_an_even_share():
    load = np.array([[5, 5, 5, 5], [10, 6, 3, 1]], np.float32), np.zeros((1, 4), np.float32)
    assert jax.jit(load_figures)(load) == pytest.approx({"expert_load_max": 2, "expert_load_min": 0.2})


@pytest.mark.slow
def test_muon_treats_each_experts_matrix_as_a_layers_own():
    def update(gradients):
        optimizer = make_optimizer(OptimizerConfig("muon", weight_decay=0.1), lambda _: 1.0, np.float32)
        tree = {"layers": gradients}
        return optimizer.update(tree, optimizer.init(tree), tree)[0]["layers"]

    kernel = np.random.default_rng(0).normal(size=(2, 3, 16, 8)).astype(np.float32)
    found = update({"experts": {"down": {"kernel": kernel}}})["experts"]["down"]["kernel"]
    expected = update({"down": {"kernel": kernel.reshape(6, 16, 8)}})["down"]["kernel"]
    np.testing.assert_allclose(found.reshape(6, 16, 8), expected, atol=1e-5)


def test_lora_adapts_the_attention_and_refuses_the_experts():
    shapes = param_shapes(make_config(**DECODER).model)
    assert {path.split("/")[2] for path in lora.target_paths(shapes, [])} == {"attention"}
    with pytest.raises(tj.InputError, match="LoRA does not adapt experts"):
        lora.target_paths(shapes, ["query", "up"])


@pytest.mark.slow
def test_a_run_reports_its_load_and_validates_without_the_balancing_loss(command, corpus, tmp_path):
    settings = {"model_experts": 4, "mesh_expert": 2, "train_bleu_sentences": 2, "train_steps": 4}
    status, *_ = command(*train_arguments(corpus, tmp_path / "run", True, model_balancing_loss=100, **settings))
    assert status == 0
    last = {key: metrics(tmp_path / "run", key)[-1][1] for key in ("loss", "val_loss", "expert_load_max")}
    assert last["loss"] > 100
    assert last["val_loss"] < 10
    assert 1 <= last["expert_load_max"] <= 2

    tuning = {"train_init_from": tmp_path / "run", "train_lora_rank": 2, "train_steps": 2, "mesh_expert": 2}
    arguments = train_arguments(corpus, tmp_path / "tuned", model_balancing_loss=0, **tuning)
    arguments[arguments.index("--config") + 1] = "finetune"
    assert command(*arguments)[0] == 0
    assert metrics(tmp_path / "tuned")[-1][1] < 10
    assert len(tj.load(tmp_path / "tuned").translate(["The book."])) == 1
    assert_refused(command(*train_arguments(corpus, tmp_path / "run", model_experts=8)), "model.experts was 4")


@pytest.mark.slow
def test_a_tpu_gets_ragged_dot_for_every_product():
    text = lowered_step(load_config("llama", {"model.decoder_layers": 1, "model.experts": 8}))
    assert len(re.findall(r'= "?chlo\.ragged_dot', text)) == 3 * 3  # three matrices: the result and two gradients


@pytest.mark.parametrize("devices", [pytest.param(count, marks=h100.COMPILES) for count in (1, 8)])
def test_an_h100_multiplies_a_block_of_tokens_by_one_expert(devices):
    ff_width = 1408  # no other axis has this size
    _, text = h100.one_layer_step("llama", devices, {"expert": devices}, experts=8, ff_width=ff_width, attention="xla")
    shape_of = dict(re.findall(r"(%\S+) = \(?\w+\[([\d,]*)\]", text))
    products = []
    for name, first, second in re.findall(r"(%\S+) = .* custom-call\((%[^,]+), (%[^,)]+).*cublas", text):
        shapes = [[int(size) for size in shape_of[array].split(",")] for array in (name, first, second)]
        if any(size % ff_width == 0 for shape in shapes for size in shape):
            products.append(math.isqrt(math.prod(map(math.prod, shapes))))  # the multiply-adds
    width = load_config("llama").model.width
    assert products == [4096 * width * ff_width] * 9
