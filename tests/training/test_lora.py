"""Runs with `train.lora_rank`: what they train and store, and how they find their base."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import traverse_util

import transformer_jax as tj
from tests.support import (
    FIXTURES,
    MICRO,
    ROOT,
    assert_refused,
    assert_same_weights,
    assert_trees_close,
    metrics,
)
from tests.training.test_fine_tuning import begun, fine_tune
from transformer_jax.config import load_config, recipe
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.checkpoint_weights import average_params
from transformer_jax.storage.model_io import load_model, read_model
from transformer_jax.tools import synthetic
from transformer_jax.tools.benchmark.train import trainer_for

BASE = FIXTURES / "format3" / "run"
PAIRS = FIXTURES / "format3" / "pairs.tsv"
GOLDEN = ROOT / "tests" / "golden"


def lora_run(run, base=BASE, text=PAIRS, **settings):
    defaults = {"train_lora_rank": 2, "train_batch_tokens": 512, "optimizer_learning_rate": 0.003}
    if text == PAIRS:
        defaults |= {"data_header": True, "data_columns": "2,3"}
    return fine_tune(base, run, text, **defaults | settings)


def flat(params):
    return traverse_util.flatten_dict(params, sep="/")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A stored LoRA run, `lora`, beside its base, `run`. Both have moved since it was trained."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format3", tmp_path / "project"))
    return json.loads(Path("lora_expected.json").read_text(encoding="utf-8"))


def test_a_stored_run_is_its_base_plus_the_scaled_product_of_its_factors(project):
    factors = safetensors.numpy.load_file("lora/params.safetensors")
    expected = flat(read_model("run").params)
    for path in expected:
        if "/layers/" in path and path.endswith("kernel"):
            a, b = (factors.pop(path.replace("kernel", name)) for name in ("lora_a", "lora_b"))
            assert b.any()
            expected[path] = expected[path] + 2 * a @ b
    assert not factors
    assert_trees_close(flat(tj.load("lora").params), expected, atol=1e-6)


def test_a_base_that_is_missing_or_different_is_named(project, command):
    expected = tj.load("lora").params
    Path("run").rename("moved")
    assert_refused(command("export", "lora", "out"), "needs its base, /where/it/began/run", "not a folder", "--base")
    assert_refused(command("export", "lora", "out", "--base", FIXTURES / "format2" / "run"), "has other weights")
    assert_refused(command("export", "lora", "out", "--base", "lora"), "its own base")
    assert_refused(command("export", "moved", "out", "--base", "moved"), "takes no base")
    assert_refused(command("export", "moved", "out", "--format", "peft"), "train.lora_rank")
    assert command("export", "lora", "out", "--base", "moved")[0] == 0
    shutil.rmtree("moved")
    assert_trees_close(tj.load("out").params, expected, rtol=0)


@pytest.mark.slow
def test_a_stored_run_translates_and_resumes_as_it_did_and_keeps_a_moved_base(project, command):
    assert tj.load("lora").translate(list(project["translations"])) == list(project["translations"].values())
    Path("run").rename("moved")
    assert_refused(command("train", "--workdir", "lora"), "needs its base", "train.init_from=MODEL")
    other = f"--config.train.init_from={FIXTURES / 'format2' / 'run'}"
    assert_refused(command("train", "--workdir", "lora", other), "has other weights")
    assert "already trained" in command("train", "--workdir", "lora", "--config.train.init_from=moved")[2]
    assert_refused(command("train", "--workdir", "lora", "--config.train.lora_rank=3"), "train.lora_rank was 2")
    assert command("train", "--workdir", "lora", "--config.train.steps=23", "--config.train.log_every=1")[0] == 0
    assert [loss for _, loss in metrics("lora")[-3:]] == pytest.approx(project["next_losses"], rel=1e-4)


def test_the_learning_rate_is_higher_unless_the_user_sets_it():
    assert load_config("finetune", {"train.lora_rank": 8}).optimizer.learning_rate == 5e-4
    config = recipe("finetune")
    config.optimizer.learning_rate = 1e-4
    assert load_config(config, {"train.lora_rank": 8}).optimizer.learning_rate == 1e-4


def test_lora_needs_a_base(command, tmp_path):
    assert_refused(command("train", "--workdir", tmp_path / "run", "--config.train.lora_rank=2"), "train.init_from")


@pytest.mark.slow
def test_a_run_records_its_base_and_its_targets(command, tmp_path):
    run = tmp_path / "run"
    assert_refused(command(*lora_run(run, train_lora_targets="q_proj")), "train.lora_targets has 'q_proj'")
    settings = {"train_lora_targets": "encoder/layers/attention/query", "train_lora_alpha": 1}
    record = begun(command, run, *lora_run(run, f"{BASE}@1000", **settings))["run"]["lora"]
    assert record["trained"] == [f"encoder/layers/attention/query/lora_{side}" for side in "ab"]
    assert (record["scale"], record["base"]["place"]) == (0.5, f"{BASE}@1000")


@pytest.mark.slow
def test_it_learns_validates_resumes_exactly_and_averages(command, tmp_path):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    settings = {"optimizer_schedule": "constant", "optimizer_warmup": 1, "train_checkpoint_every": 4}
    settings |= {"data_val": PAIRS, "train_eval_every": 4, "train_bleu_sentences": 4}
    assert command(*lora_run(whole, train_steps=12, **settings))[0] == 0
    assert command(*lora_run(stopped, train_steps=4, **settings))[0] == 0
    assert command("train", "--workdir", stopped, "--config.train.steps=12")[0] == 0
    assert metrics(stopped) == metrics(whole)
    assert_same_weights(f"{stopped}@12", f"{whole}@12")

    losses = dict(metrics(whole, "val_loss"))
    assert losses[12] < losses[0] and len(metrics(whole, "val_chrf")) == 4
    for name, step in ((BASE, 0), (f"{whole}@12", 12)):
        assert np.log(tj.load(name).evaluate(PAIRS, columns="2,3", header=True)["perplexity"]) == pytest.approx(
            losses[step], rel=1e-4
        )

    assert command("train", "--workdir", whole, "--config.train.average=2")[0] == 0
    models = [load_model(f"{whole}@{step}").params for step in (8, 12)]
    assert_trees_close(read_model(whole).params, jax.tree.map(lambda a, b: (a + b) / 2, *models), atol=1e-6)
    assert all(path.endswith(("lora_a", "lora_b")) for path in flat(average_params(whole / "checkpoints", [12])))


@pytest.mark.slow
def test_every_way_to_compute_gives_the_same_losses(command, tmp_path):
    ways = [
        {},
        {"mesh_fsdp": 2, "mesh_tensor": 2, "mesh_context": 2},
        {"model_scan_layers": True, "model_remat": "full", "train_accumulate": 2, "mesh_tensor": 2},
        {"model_dtype": "bfloat16"},
    ]
    (tmp_path / "text.txt").write_text("the cat sat on the mat and " * 500)
    losses = []
    for number, settings in enumerate(ways):
        run = tmp_path / str(number)
        given = {"train_steps": 4, "data_max_length": 16, "data_val": 0.2, **settings}
        status, _, err = command(*lora_run(run, GOLDEN / "llama-tied", tmp_path / "text.txt", **given))
        assert status == 0, err
        losses.append([loss for _, loss in metrics(run) + metrics(run, "val_loss")])
    np.testing.assert_allclose(losses[1:3], [losses[0]] * 2, rtol=1e-4)
    np.testing.assert_allclose(losses[3], losses[0], rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "optimizer"), [("gpt2", "muon"), ("bert", "adamw")])
def test_other_tasks_and_muon_learn_and_a_run_can_be_a_base(command, tmp_path, family, optimizer):
    (tmp_path / "text.txt").write_text("the cat sat on the mat and " * 500)
    settings = {"train_steps": 15, "data_max_length": 16, "data_val": 0.2, "optimizer_name": optimizer}
    first, second = tmp_path / "first", tmp_path / "second"
    assert command(*lora_run(first, GOLDEN / family, tmp_path / "text.txt", **settings))[0] == 0
    assert command(*lora_run(second, first, tmp_path / "text.txt", **settings))[0] == 0
    (_, before), (_, between) = metrics(first, "val_loss")
    (_, again), (_, after) = metrics(second, "val_loss")
    assert after < between < before and again == pytest.approx(between, rel=1e-4)
    assert tj.load(second).config.kind == tj.load(GOLDEN / family).config.kind


class PlainFeedForward(nn.Module):
    """Our feed-forward network's parameters, in Flax's own layers."""

    config: tj.ModelConfig

    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(self.config.ff_width, name="up")(x)
        return nn.Dense(self.config.width, name="down")(nn.gelu(hidden))


@pytest.mark.slow
def test_a_users_own_layers_train_as_ours_do(tmp_path):
    def module(config):
        return tj.DecoderOnly(config, block=lambda config: tj.Block(config, feed_forward=PlainFeedForward))

    (tmp_path / "text.txt").write_text("the cat sat on the mat and " * 500)
    config = recipe("finetune")
    config.data.update(train=str(tmp_path / "text.txt"), max_length=16)
    config.model.update(dropout=0.0, attention_dropout=0.0)
    config.train.update(init_from=str(GOLDEN / "gpt2"), lora_rank=2, steps=3, log_every=1)
    with pytest.raises(tj.InputError, match="trainable="):
        tj.train(config, tmp_path / "both", trainable=lambda path: True)
    own = tj.train(config, tmp_path / "own", module=module)
    ours = tj.train(config, tmp_path / "ours")
    assert_trees_close(own.params, ours.params, atol=1e-4)


@pytest.mark.slow
def test_a_step_has_no_gradient_no_optimizer_state_and_no_copy_for_the_base():
    def compiled(**overrides):
        shape = {"model.kind": "decoder", "model.width": 256, "model.ff_width": 1024, "model.decoder_layers": 4}
        config = load_config(MICRO, shape | {"model.max_length": 8, "train.batch_tokens": 64} | overrides)
        batch = synthetic.training_batch(config)
        return trainer_for(config, batch, make_mesh(devices=jax.devices()[:1])).compile(batch)

    full, adapted = compiled(), compiled(**{"train.lora_rank": 1})
    model_bytes = full.memory_analysis().argument_size_in_bytes / 3  # Adam keeps two more of each
    assert adapted.memory_analysis().argument_size_in_bytes < 1.05 * model_bytes
    assert adapted.memory_analysis().temp_size_in_bytes < 0.5 * model_bytes
    assert adapted.cost_analysis()["flops"] < 0.68 * full.cost_analysis()["flops"]
