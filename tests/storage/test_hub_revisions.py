"""hf:NAME@REVISION, through huggingface_hub itself, offline, on a cache that the tests fill."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, utils

import transformer_jax as tj
from tests import support
from transformer_jax.config import recipe
from transformer_jax.errors import InputError
from transformer_jax.storage.model_io import read_model

GOLDEN = support.ROOT / "tests" / "golden"
FIRST = "1" * 40  # all digits, like the step in RUN@STEP
SECOND = "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a golden model a commit of some/model, which a reference points at. Returns the commit's folder."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--some--model"

    def add(golden, commit, reference):
        (repository / "refs" / reference).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / reference).write_text(commit)
        return shutil.copytree(GOLDEN / golden, repository / "snapshots" / commit)

    return add


def test_weights_that_are_only_in_a_pull_request(publish):
    (publish("marian", SECOND, "main") / "model.safetensors").unlink()
    publish("marian", FIRST, "refs/pr/4")
    with pytest.raises(InputError, match=r"has no model\.safetensors.* hf:some/model@refs/pr/NUMBER"):
        read_model("hf:some/model")
    for revision in "refs/pr/4", FIRST:
        assert read_model(f"hf:some/model@{revision}").place == f"hf:some/model@{FIRST}"


def test_the_index_says_which_shards_to_download(publish, monkeypatch):
    folder = publish("gpt2", FIRST, "main")
    shard = "weights[1].safetensors"
    names = safetensors.numpy.load_file((folder / "model.safetensors").rename(folder / shard))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, shard)}))
    downloaded = {}
    snapshot_download = huggingface_hub.snapshot_download

    def record(name, revision, allow_patterns):
        files = utils.filter_repo_objects([shard, "other.safetensors"], allow_patterns=allow_patterns)
        downloaded.update(dict.fromkeys(files, revision))
        return snapshot_download(name, revision=revision, allow_patterns=allow_patterns)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", record)
    support.assert_same_weights("hf:some/model", GOLDEN / "gpt2")
    assert downloaded == {shard: FIRST}


def fine_tuning(folder, init_from, **settings):
    config = recipe("finetune")
    config.train.update(init_from=init_from, steps=2, batch_tokens=512, **settings)
    (folder / "pairs.tsv").write_text("The book.\tDas Buch.\nThe lamp.\tDie Lampe.\n")
    config.data.train = str(folder / "pairs.tsv")
    return config


class Killed(tj.Callback):
    def on_start(self, step, steps, settings):
        raise ZeroDivisionError


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_run_keeps_its_commit_when_the_reference_moves(publish, tmp_path, lora_rank):
    publish("marian", FIRST, "refs/pr/4")
    config = fine_tuning(tmp_path, "hf:some/model@refs/pr/4", lora_rank=lora_rank)
    tj.train(config, tmp_path / "undisturbed")
    with pytest.raises(ZeroDivisionError):
        tj.train(config, tmp_path / "run", callbacks=[Killed()])
    if lora_rank:
        tj.train(config, tmp_path / "run")
        config.train.steps = 3
        tj.train(config, tmp_path / "undisturbed")
    else:
        (tmp_path / "run" / "metrics.jsonl").write_text('{"step": 1, "loss": 5.0}\n')  # but no checkpoint yet

    publish("gpt2", SECOND, "refs/pr/4")
    tj.train(config, tmp_path / "run")
    support.assert_same_weights(tmp_path / "run", tmp_path / "undisturbed")


@pytest.mark.slow
@pytest.mark.parametrize("start_value", [0.0, 0.5])
def test_fine_tuning_leaves_marians_start_row_at_zero_if_it_is(command, tmp_path, start_value):
    folder = shutil.copytree(GOLDEN / "marian", tmp_path / "marian")
    before = safetensors.numpy.load_file(folder / "model.safetensors")
    before["model.shared.weight"][-1] = start_value
    safetensors.numpy.save_file(before, folder / "model.safetensors")
    tj.train(fine_tuning(tmp_path, str(folder)), tmp_path / "run")
    assert command("export", tmp_path / "run", tmp_path / "out", "--format", "huggingface")[0] == 0
    after = safetensors.numpy.load_file(tmp_path / "out" / "model.safetensors")
    has_moved = np.any(after["model.shared.weight"] != before["model.shared.weight"], axis=-1)
    assert has_moved[:-1].all() and has_moved[-1] == bool(start_value)
