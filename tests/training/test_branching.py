"""A new run that goes on from RUN@STEP."""

import json
import shutil

import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests.support import (
    FIXTURES,
    assert_refused,
    assert_same_weights,
    assert_trees_close,
    contents,
    finish,
    free_port,
    metrics,
    on_message,
    start,
    train_arguments,
)
from tests.training.test_own_parts import config_for
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.storage.native import Reordering
from transformer_jax.training.branch_order import STRETCH, in_order_of_run


@pytest.fixture(scope="module")
def parent(corpus, tmp_path_factory):
    """Six steps, with checkpoints at 2, 4 and 6."""
    from transformer_jax.cli import main

    run = tmp_path_factory.mktemp("parent") / "run"
    assert main(train_arguments(corpus, run)) == 0
    return run


def branch_arguments(source, workdir, **settings):
    overrides = (f"--config.{key.replace('_', '.', 1)}={value}" for key, value in settings.items())
    return "train", "--workdir", workdir, f"--config.train.branch_from={source}", *overrides


def test_an_unchanged_branch_is_its_parent_and_needs_it_no_longer(command, parent, tmp_path, monkeypatch):
    monkeypatch.setattr(TokenCache, "writing", lambda _, name: pytest.fail(f"{name} is prepared again"))
    copy = shutil.copytree(parent, tmp_path / "parent")
    before = contents(copy)
    assert command(*branch_arguments(f"{copy}@2", tmp_path / "branch", train_steps=4))[0] == 0
    assert contents(copy) == before
    shutil.rmtree(copy)
    assert command(*branch_arguments(f"{copy}@2", tmp_path / "branch", train_steps=6))[0] == 0
    assert metrics(tmp_path / "branch") == metrics(parent)
    assert_same_weights(tmp_path / "branch", parent)


def test_what_cannot_be_a_branch_is_refused_and_leaves_no_folder(command, parent, tmp_path):
    run = tmp_path / "branch"
    assert_refused(command(*branch_arguments(parent, run)), "RUN@STEP", "2, 4, 6")
    assert_refused(command(*branch_arguments(f"{parent}@3", run)), "2, 4, 6")
    assert_refused(command(*branch_arguments(f"{FIXTURES}/format1/export@2", run)), "not a run folder")
    for key, value in {"model_width": 32, "optimizer_name": "muon", "train_batch_tokens": 99}.items():
        result = command(*branch_arguments(f"{parent}@2", run, **{key: value}))
        assert_refused(result, "a branch cannot differ", key.replace("_", ".", 1), "train.init_from")
    assert_refused(command(*branch_arguments(f"{parent}@2", run), "--config", "big"), "a branch cannot differ")
    assert_refused(command(*branch_arguments(f"{parent}@2", run, optimizer_clip=-1)), "optimizer.clip")
    assert_refused(command(*branch_arguments(f"{parent}@2", parent)), "a different run")
    assert_refused(command("train", f"--config.train.branch_from={parent}@2"), "--workdir")
    assert not run.exists()


class Numbers:
    """Stands for batches, each of which is its seed and its step."""

    def __init__(self, seed):
        self.seed = seed

    def batch(self, step, rows=None):
        return self.seed, step


def test_another_seed_gives_the_parents_remaining_batches_once_each():
    steps = range(8, 8 + 2 * STRETCH)
    child = in_order_of_run(Numbers, 1, [Reordering(7, seed_before=0)])
    taken = [child.batch(step) for step in steps]
    assert sorted(taken) == [(0, step) for step in steps]
    assert all(abs(number - step) >= STRETCH // 4 for (_, number), step in zip(taken, steps, strict=True))

    grandchild = in_order_of_run(Numbers, 2, [Reordering(7, seed_before=0), Reordering(50, seed_before=1)])
    assert [grandchild.batch(step) for step in range(1, 51)] == [child.batch(step) for step in range(1, 51)]
    later = range(51, 51 + STRETCH)
    assert sorted(map(grandchild.batch, later)) == sorted(map(child.batch, later))


@pytest.mark.slow
def test_half_the_rate_takes_half_the_step_that_the_parents_moments_give(command, parent, tmp_path):
    for name, rate in {"same": 0.01, "half": 0.005}.items():
        arguments = branch_arguments(f"{parent}@2", tmp_path / name, optimizer_learning_rate=rate, train_steps=3)
        assert command(*arguments)[0] == 0
    before, same, half = (tj.load(name).params for name in (f"{parent}@2", tmp_path / "same", tmp_path / "half"))
    assert_trees_close(half, optax.incremental_update(same, before, 0.5), atol=1e-6)
    assert not np.allclose(half["embedding"]["tokens"], same["embedding"]["tokens"], atol=1e-4)


@pytest.mark.slow
def test_a_clip_and_a_decay_come_and_go_with_muons_state_intact(command, corpus, tmp_path):
    parent = tmp_path / "parent"
    assert command(*train_arguments(corpus, parent, optimizer_name="muon"))[0] == 0
    idle = {"optimizer_clip": 1e9, "optimizer_weight_decay": 1e-30}
    assert command(*branch_arguments(f"{parent}@2", tmp_path / "with", **idle))[0] == 0
    off = {"optimizer_clip": "none", "optimizer_weight_decay": 0}
    assert command(*branch_arguments(f"{tmp_path}/with@4", tmp_path / "without", **off))[0] == 0
    np.testing.assert_allclose(metrics(tmp_path / "without"), metrics(parent), rtol=1e-6)
    assert command(*branch_arguments(f"{parent}@2", tmp_path / "tight", optimizer_clip=0.01))[0] == 0
    assert metrics(tmp_path / "tight")[:3] == metrics(parent)[:3]
    assert metrics(tmp_path / "tight")[3] != metrics(parent)[3]


@pytest.mark.slow
@pytest.mark.parametrize("stopped_at", ["Data:", "Branching from", "step 5/"])
def test_a_reordered_branch_resumes_by_its_folder_alone(command, corpus, tmp_path, stopped_at):
    def crash():
        raise OSError("the disk is gone")

    parent, whole, stopped = tmp_path / "parent", tmp_path / "whole", tmp_path / "stopped"
    assert command(*train_arguments(corpus, parent, validate=True, model_dropout=0, train_bleu_sentences=0))[0] == 0
    assert command(*branch_arguments(f"{parent}@2", whole, train_seed=1))[0] == 0
    assert metrics(whole)[:2] == metrics(parent)[:2] and metrics(whole)[2] != metrics(parent)[2]
    with on_message(stopped_at, crash):
        assert command(*branch_arguments(f"{parent}@2", stopped, train_seed=1))[0] == 1
    assert command("train", "--workdir", stopped)[0] == 0
    assert metrics(stopped) == metrics(whole) and metrics(stopped, "val_loss") == metrics(whole, "val_loss")


@pytest.mark.slow
def test_a_branch_from_the_last_step_needs_more_steps(command, parent, tmp_path):
    assert_refused(command(*branch_arguments(f"{parent}@6", tmp_path)), "raise train.steps")
    assert command(*branch_arguments(f"{parent}@6", tmp_path, train_steps=7))[0] == 0
    assert [step for step, _ in metrics(tmp_path)] == list(range(1, 8))


@pytest.mark.slow
def test_two_hosts_branch_onto_another_mesh(parent, tmp_path):
    cluster = "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--process-id"
    arguments = branch_arguments(f"{parent}@2", tmp_path, mesh_fsdp=2, mesh_tensor=2)
    for process in [start(*arguments, *cluster, i, devices=2) for i in range(2)]:
        finish(process)
    np.testing.assert_allclose(metrics(tmp_path), metrics(parent), rtol=1e-5)


@pytest.mark.slow
def test_a_branch_of_format_2_has_its_recorded_losses(command, tmp_path):
    old = shutil.copytree(FIXTURES / "format2", tmp_path / "old")
    before = contents(old)
    given = {"data_train": old / "pairs.tsv", "train_steps": 1003, "train_log_every": 1}
    assert command(*branch_arguments(f"{old}/run@1000", tmp_path / "branch", **given))[0] == 0
    expected = json.loads((old / "expected.json").read_text())["next_losses"]
    assert [loss for _, loss in metrics(tmp_path / "branch")[-3:]] == pytest.approx(expected, rel=1e-5)
    assert contents(old) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "run", "step", "given"),
    [("format1", "run", 1500, {"data_train": "demo:train"}), ("format3", "lora", 20, {})],
)
def test_a_branch_goes_on_as_a_resume_would(command, tmp_path, monkeypatch, fixture, run, step, given):
    monkeypatch.chdir(shutil.copytree(FIXTURES / fixture, tmp_path / "old"))
    arguments = branch_arguments(f"{run}@{step}", "branch", train_steps=step + 2, train_log_every=1, **given)
    assert command(*arguments)[0] == 0
    assert command("train", "--workdir", run, *arguments[4:])[0] == 0
    assert metrics("branch") == metrics(run)
    assert_same_weights("branch", run)


@pytest.mark.slow
def test_python_branches_with_its_own_optimizer(corpus, tmp_path):
    def adam(rate):
        return optax.inject_hyperparams(optax.adam)(rate)

    tj.train(config_for(corpus), tmp_path / "parent", optimizer=adam(0.01))
    config = {"train": {"branch_from": f"{tmp_path}/parent@2"}}
    clipped = optax.chain(optax.clip_by_global_norm(1e9), adam(0.01))
    for _ in "begun", "resumed":
        tj.train(config, tmp_path / "clipped", optimizer=clipped)
    np.testing.assert_allclose(metrics(tmp_path / "clipped"), metrics(tmp_path / "parent"), rtol=1e-6)

    tj.train(config, tmp_path / "slower", optimizer=adam(0.001))
    assert [rate for _, rate in metrics(tmp_path / "slower", "learning_rate")] == pytest.approx(
        [0.01] * 2 + [0.001] * 2
    )
    with pytest.raises(tj.InputError, match="keeps another state"):
        tj.train(config, tmp_path / "sgd", optimizer=optax.sgd(0.1))
    with pytest.raises(tj.InputError, match=r"cannot differ.*its own optimizer="):
        tj.train(config, tmp_path / "none")
