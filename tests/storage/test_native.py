"""The fixtures are what each format looks like. They must never be made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.support import (
    FIXTURES,
    assert_refused,
    assert_trees_close,
    contents,
    metrics,
    tokenizer,
    train_arguments,
)
from transformer_jax.config.draft import flatten
from transformer_jax.config.recipes import load_config, read_draft
from transformer_jax.config.schema import SETTING_TYPES
from transformer_jax.data import demo
from transformer_jax.storage import upgrade
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.stored_settings import for_resume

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


@pytest.mark.parametrize("number", [2, 3])
def test_a_stored_run_translates_as_it_did(number):
    """Format 2 takes a no-break space and a line of two sentences as they are. Format 3 cleans and splits."""
    folder = FIXTURES / f"format{number}"
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["translations"]
    assert tj.load(folder / "run").translate(list(expected)) == list(expected.values())


def test_format_2_resumes_with_its_own_settings_columns_and_batches(command, tmp_path, monkeypatch):
    """Its width, seed and columns were overrides, and it trained on a header row and on no-break spaces."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format2", tmp_path / "project"))
    expected = json.loads(Path("expected.json").read_text(encoding="utf-8"))
    before = contents(Path("run"))
    for incomplete in [], ["--config.data.train=pairs.tsv"], ["--config.train.steps=1003"]:
        result = command("train", "--workdir", "run", *incomplete)
        assert_refused(result, "older format", "--config.data.train=CORPUS")
        assert "delete" not in result[2]
    assert contents(Path("run")).items() >= before.items()

    given = "--config.data.train=pairs.tsv", "--config.train.log_every=1"
    assert command("train", "--workdir", "run", *given, "--config.train.steps=1001")[0] == 0
    assert command("train", "--workdir", "run", "--config.train.steps=1003")[0] == 0  # it has stored the rest now
    assert [loss for _, loss in metrics("run")[-3:]] == pytest.approx(expected["next_losses"], rel=1e-4)
    model = tj.load("run")
    assert (model.decode.beams, model.decode.lookahead, model.decode.split_sentences) == (2, 10, False)


@pytest.mark.slow
def test_format_3_resumes_by_its_folder_alone_after_a_move(command, tmp_path, monkeypatch):
    """It holds out a share of its corpus, so that split must stay as it is too."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format3", tmp_path / "project"))
    expected = json.loads(Path("expected.json").read_text(encoding="utf-8"))
    assert "already trained for 1,000 steps" in command("train", "--workdir", "run")[2]
    assert command("train", "--workdir", "run", "--config.train.steps=1003", "--config.train.log_every=1")[0] == 0
    assert [loss for _, loss in metrics("run")[-3:]] == pytest.approx(expected["next_losses"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "rate", "epochs", "shape"),
    [
        ("tiny", 0.007, 7, {"ff_width": 256, "decoder_layers": 2, "vocab_size": 4000, "dropout": 0.05}),
        ("quick", 0.007, 8, {}),
        ("small", 0.01, 30, {}),
    ],
)
def test_format_2_resumes_with_its_recipe_as_that_was_then(tmp_path, name, rate, epochs, shape):
    changed = {f"model.{key}": value for key, value in shape.items()}
    changed |= {"optimizer.schedule": "trapezoid", "optimizer.learning_rate": rate}
    began = flatten(load_config(name, changed))
    record = json.loads((FIXTURES / "format2" / "run" / "model.json").read_text())
    record["model"] = {key: began[f"model.{key}"] for key in record["model"]}
    settings = record["run"]["settings"]
    settings |= {key: began[key] for key in settings if key != "data.train"}
    (tmp_path / "model.json").write_text(json.dumps(record))
    run = RunFolder(tmp_path)

    resumed = flatten(for_resume(read_draft(name), run.description(), run))
    expected = changed | {"optimizer.embedding_rate": 1, "train.epochs": epochs, "model.dtype": "auto"}
    assert {key: resumed[key] for key in expected} == expected
    with pytest.raises(tj.InputError, match="schedule was 'trapezoid' and is now 'linear'"):
        for_resume(read_draft(name, {"optimizer.schedule": "linear"}), run.description(), run)


def test_a_fine_tuning_of_format_2_resumes_without_early_stopping(tmp_path):
    began = flatten(load_config("finetune"))
    record = json.loads((FIXTURES / "format2" / "run" / "model.json").read_text())
    settings = record["run"]["settings"]
    settings |= {key: began[key] for key in settings if key != "data.train"}
    settings["train.init_from"] = "base"
    (tmp_path / "model.json").write_text(json.dumps(record))
    run = RunFolder(tmp_path)

    given = {"train.init_from": "base", "data.val": "demo:val"}
    resumed = for_resume(read_draft("finetune", given), run.description(), run).train
    assert (resumed.patience, resumed.min_steps) == (None, 0)


def test_a_finished_older_run_is_left_as_it_is(run, command, corpus):
    before = contents(run)
    assert_refused(command("train", "--workdir", run, "--config", "base"), "model.width was 32 and is now 512")
    began = {"data_train": "demo:train", "model_width": 32, "optimizer_warmup": 100, "train_steps": 1500}
    for average in 1, 5:
        assert "already trained" in command(*train_arguments(corpus, run, train_average=average, **began))[2]
    assert contents(run).items() >= before.items()


@pytest.mark.slow
def test_an_older_runs_model_is_not_replaced_by_a_worse_one(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format2", tmp_path / "project"))
    sources, targets = zip(*demo.pairs("val"), strict=True)  # mismatched, so that learning raises the loss
    rows = [f"s1\t{source}\t{target}\n" for source, target in zip(sources, reversed(targets), strict=True)]
    Path("val.tsv").write_text("".join(rows), encoding="utf-8")
    given = "data.train=pairs.tsv", "data.val=val.tsv", "train.steps=2000", "train.bleu_sentences=0"
    given += ("train.eval_every=1000",)
    err = command("train", "--workdir", "run", *(f"--config.{setting}" for setting in given))[2]
    assert "step 1000, the best" in err
    assert_trees_close(tj.load("run").params, tj.load(FIXTURES / "format2" / "run").params, rtol=0)


def test_a_setting_that_a_run_did_not_store_is_still_compared(run, command, corpus):
    record = json.loads((run / "model.json").read_text())
    del record["run"]["settings"]["train.rdrop"]
    (run / "model.json").write_text(json.dumps(record))
    result = command("train", "--workdir", run, "--config.train.rdrop=1")
    assert_refused(result, "train.rdrop was 0.0 and is now 1.0")
    record["run"]["settings"]["train.r_drop"] = 0.0
    (run / "model.json").write_text(json.dumps(record))
    assert_refused(command("train", "--workdir", run), "model.json is damaged", "no setting train.r_drop")


@pytest.mark.slow
def test_a_run_opens_and_resumes_after_every_setting_is_renamed(command, corpus, tmp_path, monkeypatch):
    present, older = tmp_path / "present", tmp_path / "older"
    arguments = train_arguments(corpus, present, validate=True, train_steps=2, train_bleu_sentences=0)
    assert command(*arguments)[0] == 0
    shutil.copytree(present, older)

    text = (older / "model.json").read_text()
    for key in SETTING_TYPES:  # wherever it stands, so that a new place for settings cannot be forgotten
        text = text.replace(f'"{key}"', f'"{key}_old"')
    record = json.loads(text)
    for section in "model", "decode":
        record[section] = {f"{name}_old": value for name, value in record[section].items()}
    (older / "model.json").write_text(json.dumps(record))
    assert_refused(command("translate", older), "model.json is damaged")

    monkeypatch.setattr(upgrade, "RENAMED_SETTINGS", {f"{key}_old": key for key in SETTING_TYPES})
    for step in "", "@2":
        assert tj.load(f"{older}{step}").config == tj.load(present).config
    assert_refused(command("train", "--workdir", older, "--config.train.seed=7"), "train.seed was 0 and is now 7")
    for run in present, older:
        assert command("train", "--workdir", run, "--config.train.steps=3")[0] == 0
    assert metrics(older) == metrics(present) and metrics(older)[-1][0] == 3
    assert (older / "model.json").read_text() == (present / "model.json").read_text()


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_weight_that_is_not_finite_is_named(run, command, tmp_path, value, word):
    weights = safetensors.numpy.load_file(run / "params.safetensors")
    weights["decoder/layers/attention/key/kernel"][0, 3, 5] = value
    safetensors.numpy.save_file(weights, run / "params.safetensors")
    for arguments in ["evaluate", run, "demo:val", "--json"], ["export", run, tmp_path / "out"]:
        assert_refused(command(*arguments), "decoder/layers/attention/key/kernel", word)


def test_another_runs_tokenizer_is_named(run, command, tmp_path):
    assert command("export", run, tmp_path / "new")[0] == 0
    for folder in run, tmp_path / "new":
        (folder / "sentencepiece.model").write_bytes(tokenizer().model)  # of the same size
        assert_refused(command("translate", folder), "sentencepiece.model is not the tokenizer")
    old = shutil.copytree(FORMAT_1 / "export", tmp_path / "old")
    shutil.copy(FIXTURES / "format2" / "run" / "sentencepiece.model", old)
    assert_refused(command("translate", old), "sentencepiece.model is not the tokenizer", "500 pieces")
