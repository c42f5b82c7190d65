"""`mesh.fsdp` over a number of devices that does not divide the model's width."""

import math

import jax
import numpy as np
import pytest

from tests.support import (
    FIXTURES,
    MODERN,
    assert_trees_close,
    finish,
    metrics,
    random_like,
    random_model,
    start,
    train_arguments,
)
from tests.training.test_step import loss_curve, setup
from transformer_jax.errors import InputError
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage import checkpoint_weights, checkpoints
from transformer_jax.storage.model_io import load_model
from transformer_jax.training import fit, validation
from transformer_jax.weights.padding import unpadded
from transformer_jax.weights.partitioning import device_layout
from transformer_jax.weights.placement import place

SHAPES = {
    "embedding": {"tokens": jax.ShapeDtypeStruct((6, 16), np.float32)},
    "layers": {"query": {"kernel": jax.ShapeDtypeStruct((2, 16, 4), np.float32)}},
}


def layout_on(devices, shapes=SHAPES):
    return device_layout(shapes, make_mesh(data=1, fsdp=devices, devices=jax.devices()[:devices]))


def test_the_state_falls_as_one_over_any_number_of_devices():
    shapes = setup(**MODERN, kind="decoder", width=512, ff_width=2048)[0].state_shapes

    def per_device(devices):
        return sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(layout_on(devices, shapes)))

    assert [per_device(n) * n / per_device(1) for n in (3, 5, 7)] == pytest.approx([1, 1, 1], abs=0.02)


def test_a_checkpoint_with_padding_is_read_on_any_mesh_and_on_none(tmp_path):
    params = random_like(SHAPES)
    writer = checkpoints.CheckpointWriter(tmp_path)
    writer.save(1, place(params, layout_on(3)), {}, keep=[])
    writer.close()
    for devices in 2, 7:  # with no padding, and with more
        restored = checkpoints.restore(tmp_path, 1, "params", layout_on(devices))
        expected = place(params, layout_on(devices))
        assert_trees_close(restored, expected, rtol=0)
    assert_trees_close(checkpoint_weights.average_params(tmp_path, [1]), params, rtol=0)

    wider = SHAPES | {"embedding": {"tokens": jax.ShapeDtypeStruct((6, 18), np.float32)}}
    with pytest.raises(InputError, match=r"embedding/tokens is stored as \(6, 16\) and needed as \(6, 18\)"):
        checkpoints.restore(tmp_path, 1, "params", layout_on(3, wider))


def test_padding_is_zero_and_is_cut_off_again():
    params = random_like(SHAPES)
    placed = place(params, layout_on(3))
    np.testing.assert_array_equal(
        placed["embedding"]["tokens"].array, np.pad(params["embedding"]["tokens"], ((0, 0), (0, 2)))
    )
    assert_trees_close(jax.jit(unpadded)(placed), params, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ({"fsdp": 3}, {}),
        ({"fsdp": 3, "tensor": 2}, MODERN | {"kind": "decoder", "optimizer": "muon", "train": {"accumulate": 2}}),
        ({"fsdp": 6}, {"kind": "encoder", "positions": "learned", "head": "transform", "scan_layers": True}),
    ],
    ids=["translator", "decoder", "encoder"],
)
def test_it_gives_the_one_device_losses(mesh, settings):
    expected = loss_curve(*setup(rows=24, **settings))
    np.testing.assert_allclose(loss_curve(*setup(mesh, rows=24, **settings)), expected, rtol=2e-5)


@pytest.mark.slow
def test_with_tensor_parallelism_no_device_gets_the_whole_batchs_gradient(capfd):
    trainer, batch = setup({"fsdp": 4, "tensor": 2}, rows=16, kind="decoder", vocab_size=4096)
    trainer.compile(batch)
    assert "full rematerialization" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_run_validates_and_resumes_on_other_meshes(corpus, tmp_path):
    def train(run, steps, fsdp, **settings):
        settings |= {"train_batch_tokens": 24 * 64, "train_eval_every": 2, "optimizer_epsilon": 1e-3}
        arguments = train_arguments(corpus, tmp_path / run, True, train_steps=steps, mesh_fsdp=fsdp, **settings)
        finish(start(*arguments, devices=fsdp))

    def assert_same_run(run, expected):
        for key in "loss", "val_loss", "val_chrf":
            np.testing.assert_allclose(metrics(tmp_path / run, key), metrics(tmp_path / expected, key), rtol=1e-4)
        assert_trees_close(load_model(tmp_path / run).params, load_model(tmp_path / expected).params, atol=1e-5)

    train("alone", 4, fsdp=1)
    train("moved", 2, fsdp=3)
    train("moved", 4, fsdp=2)
    assert_same_run("moved", "alone")

    lora = {"train_init_from": tmp_path / "alone", "train_lora_rank": 2}
    train("lora_alone", 2, fsdp=1, **lora)
    train("lora_split", 2, fsdp=3, **lora)
    assert_same_run("lora_split", "lora_alone")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"train_lora_rank": 2}], ids=["whole", "LoRA"])
def test_a_large_model_translates_in_validation_without_being_gathered(command, corpus, tmp_path, monkeypatch, lora):
    def chrf(run):
        settings = {"train_init_from": FIXTURES / "format1" / "export", "train_steps": 1, "mesh_fsdp": 2} | lora
        arguments = train_arguments(corpus, tmp_path / run, True, **settings)
        assert command(*arguments[:2], "finetune", *arguments[3:])[0] == 0
        return metrics(tmp_path / run, "val_chrf")

    gathered = chrf("gathered")
    monkeypatch.setattr(validation, "MOST_GATHERED_BYTES", 0)
    monkeypatch.delattr(validation, "multihost_utils")
    assert chrf("split") == gathered and gathered[0][1] > 0


@pytest.mark.slow
def test_validation_loops_over_the_layers_where_training_has_to(command, corpus, tmp_path, monkeypatch):
    scans = []

    def scores(self, *_):
        scans.append(self._model_config.scan_layers)
        return {self.metric: 1.0}

    monkeypatch.setattr(fit, "MOST_GATHERED", 0)
    monkeypatch.setattr(validation.Validator, "scores", scores)
    settings = {"train_steps": 1, "train_bleu_sentences": 0, "mesh_fsdp": 2}
    assert command(*train_arguments(corpus, tmp_path / "run", True, **settings))[0] == 0
    assert scans == [True]


CALLS = {
    "encoder-decoder": lambda model: (model.translate(["The man"]), model.attention("The man")["cross"].keys),
    "decoder": lambda model: (model.generate(["The man"], 4), round(model.score(["The"], [" man"])[0].log_prob, 3)),
    "encoder": lambda model: model.fill_masks(["The [MASK] sees"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CALLS)
def test_a_loaded_model_computes_on_it(kind):
    alone = random_model(kind=kind, encoder_layers=1, decoder_layers=1, max_length=16)
    split = random_model(kind=kind, encoder_layers=1, decoder_layers=1, max_length=16)
    split.mesh = make_mesh(data=1, fsdp=3, devices=jax.devices()[:3])
    assert CALLS[kind](split) == CALLS[kind](alone)
