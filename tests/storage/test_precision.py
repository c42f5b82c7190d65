"""A pretrained model's 16-bit weights stay so in memory and in exports, and compute and train as float32 ones do."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import transformer_jax as tj
from transformer_jax.inference import weights
from transformer_jax.storage.model_io import export_model, load_model
from transformer_jax.training.loop import TrainingLoop

GOLDEN = Path(__file__).parents[1] / "golden"


def types_of(params):
    """The names of the types of the norms' weights, and of all the others."""
    norms = set()
    others = set()
    for path, array in jax.tree.leaves_with_path(params):
        (norms if "norm" in jax.tree_util.keystr(path) else others).add(array.dtype.name)
    return norms, others


@pytest.fixture(scope="module")
def gemma():
    return load_model(GOLDEN / "gemma3")


def test_only_the_norms_are_widened_on_the_host_and_on_the_device(gemma):
    assert types_of(gemma.params) == ({"float32"}, {"bfloat16"})
    mesh = tj.Model(gemma).mesh
    assert types_of(weights.cast_on_mesh(gemma.params, jnp.bfloat16, mesh)) == ({"float32"}, {"bfloat16"})
    assert types_of(weights.cast_on_mesh(gemma.params, jnp.float32, mesh)) == ({"float32"}, {"float32"})


def test_gemmas_gain_is_one_plus_the_weight_without_rounding(gemma):
    stored = safetensors.numpy.load_file(GOLDEN / "gemma3" / "model.safetensors")["model.norm.weight"]
    np.testing.assert_array_equal(gemma.params["decoder"]["final_norm"]["scale"], 1 + stored.astype(np.float64))


def test_a_native_export_keeps_each_type(gemma, tmp_path):
    export_model(gemma, tmp_path)
    again = load_model(tmp_path)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), again.params, gemma.params)


def test_an_export_does_not_round_a_weight_that_was_changed(gemma, tmp_path):
    flat = traverse_util.flatten_dict(gemma.params, sep="/")
    path = "decoder/layers/attention/query/kernel"
    flat[path] = flat[path].astype(np.float32) + 1e-5
    export_model(
        dataclasses.replace(gemma, params=traverse_util.unflatten_dict(flat, sep="/")), tmp_path, "huggingface"
    )
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    np.testing.assert_array_equal(traverse_util.flatten_dict(load_model(tmp_path).params, sep="/")[path], flat[path])


def test_a_users_module_gets_float32_weights():
    model = tj.load(GOLDEN / "llama3", module=lambda config: tj.DecoderOnly(config))
    assert types_of(model.params) == ({"float32"}, {"float32"})


@pytest.mark.slow
def test_fine_tuning_keeps_updates_that_are_too_small_for_bfloat16(gemma, command, tmp_path):
    (tmp_path / "text.txt").write_text("The cat sat on the mat.\n\n" * 50)
    settings = {"train.init_from": GOLDEN / "gemma3", "data.train": tmp_path / "text.txt", "train.steps": 2}
    settings |= {"optimizer.learning_rate": 1e-5, "optimizer.warmup": 1}
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    assert command("train", "--config", "finetune", "--workdir", tmp_path / "run", *overrides)[0] == 0

    tuned = load_model(tmp_path / "run")
    assert types_of(tuned.params) == ({"float32"}, {"float32"})
    before, after = (model.params["decoder"]["layers"]["feed_forward"]["up"]["kernel"] for model in (gemma, tuned))
    change = np.abs(after - before.astype(np.float32))
    assert 0 < np.median(change) < 1e-4
    export_model(tuned, tmp_path / "export", "huggingface")
    assert json.loads((tmp_path / "export" / "config.json").read_text())["model_type"] == "gemma3_text"


@pytest.mark.slow
def test_a_frozen_base_stays_in_bfloat16_under_lora(command, tmp_path):
    (tmp_path / "text.txt").write_text("The cat sat on the mat.\n\n" * 50)
    settings = {"train.init_from": GOLDEN / "gemma3", "data.train": tmp_path / "text.txt", "train.steps": 1}
    settings |= {"train.lora_rank": 2, "model.dtype": "bfloat16"}
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    with mock.patch.object(TrainingLoop, "run", autospec=True, side_effect=TrainingLoop.run) as run:
        assert command("train", "--config", "finetune", "--workdir", tmp_path / "run", *overrides)[0] == 0
    state = run.call_args.args[-1]
    assert types_of(state.frozen) == ({"float32"}, {"bfloat16"})
    assert types_of(state.trainable) == (set(), {"float32"})
