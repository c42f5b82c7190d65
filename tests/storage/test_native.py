"""The fixtures are what each format looks like. They must never be made again."""

import json
import shutil

import pytest

import transformer_jax as tj
from tests.support import FIXTURES, assert_refused, assert_trees_close, metrics, train_arguments

FORMAT_1 = FIXTURES / "format1"
EXPECTED = json.loads((FORMAT_1 / "translations.json").read_text())


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FORMAT_1 / "run", tmp_path / "run")


@pytest.mark.parametrize("folder", ["run", "export"])
def test_format_1_still_translates(folder):
    assert tj.load(FORMAT_1 / folder).translate(list(EXPECTED)) == list(EXPECTED.values())


def test_format_2_adds_only_the_lookahead(tmp_path):
    export = shutil.copytree(FORMAT_1 / "export", tmp_path / "export")
    assert tj.load(export).decode.lookahead is None
    shutil.copy(FIXTURES / "format2" / "model.json", export)
    model = tj.load(export)
    assert model.decode.lookahead == 10 and model.translate(list(EXPECTED)) == list(EXPECTED.values())


def test_format_1_still_resumes(run, command, corpus):
    (run / "params.safetensors").unlink()
    assert_trees_close(tj.load(run).params, tj.load(FORMAT_1 / "export").params, rtol=0)
    settings = {"model_width": 32, "train_steps": 1501, "optimizer_warmup": 100}
    status, _, err = command(*train_arguments(corpus, run, data_train="demo:train", **settings))
    assert status == 0 and "resuming after step 1,500" in err
    (_, before), (step, after) = metrics(run)[-2:]
    assert step == 1501 and after == pytest.approx(before, abs=0.2)


@pytest.mark.parametrize("name", ["model.json", "params.safetensors", "sentencepiece.model"])
def test_a_damaged_file_is_named(run, command, name):
    (run / name).write_bytes((run / name).read_bytes()[:100])
    assert_refused(command("translate", run), f"{name} is damaged")


def test_missing_and_newer_folders_say_which_they_are(run, command, tmp_path):
    assert_refused(command("translate", tmp_path / "nothing"), "not a folder that exists")
    assert_refused(command("translate", tmp_path), "has no model.json")
    export = shutil.copytree(FORMAT_1 / "export", tmp_path / "export")
    (export / "sentencepiece.model").unlink()
    assert_refused(command("translate", export), "tokenizer")
    (export / "params.safetensors").unlink()
    assert_refused(command("translate", export), "params.safetensors is missing")
    (export / "model.json").write_text('{"format": 4}')
    assert_refused(command("translate", export), "newer format 4")
    (run / "params.safetensors").unlink()
    shutil.rmtree(run / "checkpoints" / "1500" / "params" / "ocdbt.process_0")
    assert_refused(command("translate", run), "1500/params is damaged")
