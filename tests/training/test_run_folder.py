"""What a run folder protects, and how a run is taken up again."""

import shutil

import pytest

import transformer_jax as tj
from tests.support import (
    MICRO,
    assert_refused,
    assert_same_weights,
    config_file,
    contents,
    kept_steps,
    metrics,
    on_message,
    train_arguments,
)
from transformer_jax.config import recipes


@pytest.mark.parametrize("others", [["checkpoints"], [".lock"], ["kernels.json"]])
def test_a_refused_folder_is_untouched(command, corpus, tmp_path, others):
    for name in ".notes.partial", ".model.json.1.partial", *others:
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    assert_refused(command(*train_arguments(corpus, tmp_path)), "not a run folder")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_only_the_runs_own_partial_files_are_cleared(command, corpus, tmp_path):
    (tmp_path / ".notes.partial").write_text("mine")
    assert command(*train_arguments(corpus, tmp_path, train_steps=1))[0] == 0
    (tmp_path / ".notes.12.partial").write_text("mine")
    (tmp_path / ".params.safetensors.12.partial").write_text("a killed job's")
    assert command("train", "--workdir", tmp_path)[0] == 0
    assert sorted(path.name for path in tmp_path.glob(".*.partial")) == [".notes.12.partial", ".notes.partial"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a[b]/c", "[!x]", "50% #1 ?x=y|z", "../up", "é 我 {0} $x:y", "run@2", "-1.orbax"])
def test_any_folder_name_trains_goes_on_and_exports(command, corpus, tmp_path, monkeypatch, name):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    run = f"./{name}"
    assert command(*train_arguments(corpus, run, train_steps=2, train_keep_checkpoints=1))[0] == 0
    assert "resuming after step 2" in command("train", "--workdir", run, "--config.train.steps=4")[2]
    assert kept_steps(run) == [4]
    assert command("export", f"{run}@4", f"{run} exported")[0] == 0
    assert_same_weights(f"{run} exported", run)


@pytest.mark.slow
def test_no_checkpoint_is_deleted_for_one_that_does_not_open(command, corpus, tmp_path, monkeypatch):
    async def lose_the_index(*_, **__):
        pass

    assert command(*train_arguments(corpus, tmp_path, train_steps=2, train_keep_checkpoints=1))[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr("orbax.checkpoint._src.serialization.ocdbt_utils.merge_ocdbt_per_process_files", lose_the_index)
        assert_refused(command("train", "--workdir", tmp_path, "--config.train.steps=8"), "the earlier ones are intact")
    assert kept_steps(tmp_path) == [2]
    assert "resuming after step 2" in command("train", "--workdir", tmp_path)[2]


@pytest.mark.slow
@pytest.mark.parametrize("stopped_at", ["Data:", "step 1/", "step 5/"])
def test_the_workdir_alone_resumes_from_anywhere(command, corpus, tmp_path, monkeypatch, stopped_at):
    def crash():
        raise OSError("the disk is gone")

    settings = {"model_width": 24, "train_seed": 3, "mesh_fsdp": 2, "train_bleu_sentences": 0, "decode_beams": 3}
    assert command(*train_arguments(corpus, tmp_path / "whole", validate=True, **settings))[0] == 0
    monkeypatch.chdir(shutil.copytree(corpus, tmp_path / "text"))
    with on_message(stopped_at, crash):
        assert command(*train_arguments(".", "../run", validate=True, **settings))[0] == 1
    monkeypatch.chdir(tmp_path)
    status, _, err = command("train", "--workdir", "run")
    assert status == 0 and "fsdp 2" in err and tj.load("run").decode.beams == 3
    assert (metrics("run"), metrics("run", "val_loss")) == (metrics("whole"), metrics("whole", "val_loss"))

    (tmp_path / "text").rename("moved")
    assert_refused(command("train", "--workdir", "run"), "train.en", "--config.data.train=CORPUS")
    moved = "--config.data.train=moved/train.en,moved/train.de", "--config.data.val=moved/val.en,moved/val.de"
    assert command("train", "--workdir", "run", *moved)[0] == 0


@pytest.mark.slow
def test_a_run_outlives_a_change_to_its_recipe_but_not_the_users(command, corpus, tmp_path, monkeypatch):
    built_in = tmp_path / "recipes"
    built_in.mkdir()
    monkeypatch.setattr(recipes, "RECIPES", built_in)
    config_file(built_in, MICRO)

    def train(run, config, steps):
        return command(*train_arguments(corpus, tmp_path / run, train_steps=steps), "--config", config)

    assert train("whole", "mine", 6)[0] == train("run", "mine", 3)[0] == 0
    changes = "config.model.width = 32", "config.train.update(seed=9, batch_tokens=1024)", "config.decode.beams = 9"
    changes += ("config.model.dtype = 'bfloat16'",)
    shutil.copy(config_file(built_in, MICRO, *changes), built_in / "other.py")
    assert_refused(train("run", "other", 6), "model.width was 16 and is now 32")
    assert_refused(train("run", config_file(tmp_path, "mine", "config.train.seed = 9"), 6), "train.seed was 0")
    status, _, err = train("run", "mine", 6)
    assert status == 0 and "keeps its own model.width=16" in err
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole") and tj.load(tmp_path / "run").decode.beams == 2


@pytest.mark.slow
@pytest.mark.parametrize(("sentences", "given", "splits"), [(1, "none", True), (2, "none", False), (2, "true", True)])
def test_sentence_splitting_follows_the_sources(command, corpus, tmp_path, sentences, given, splits):
    pairs = zip(*((corpus / f"train.{side}").read_text().splitlines() for side in ("en", "de")), strict=True)
    (tmp_path / "all.tsv").write_text("".join(f"{' '.join([en] * sentences)}\t{de}\n" for en, de in pairs))
    settings = {"data_train": tmp_path / "all.tsv", "train_steps": 1, "decode_split_sentences": given}
    status, _, err = command(*train_arguments(corpus, tmp_path / "run", **settings))
    assert status == 0 and ("of the sources are single sentences" in err) == (given == "none")
    assert tj.load(tmp_path / "run").decode.split_sentences is splits


@pytest.mark.slow
def test_huge_values_end_in_a_message(command, corpus, tmp_path):
    assert_refused(command(*train_arguments(corpus, tmp_path / "a", optimizer_learning_rate=1e30)), "not finite")
    too_large = {"model_positions": "learned", "model_max_length": 2**24, "model_width": 2**16, "model_head_dim": 8}
    assert_refused(command(*train_arguments(corpus, tmp_path / "c", **too_large)), "out of memory")
    arguments = train_arguments(corpus, tmp_path / "b", train_steps="none", train_epochs=1e30)
    assert_refused(command(*arguments), "train.epochs=1e+30", "limit")


@pytest.mark.slow
def test_a_config_file_resumes_what_the_command_line_made_of_it(command, corpus, tmp_path):
    """The file's decode settings mean nothing to a decoder."""
    assert command(*train_arguments(corpus, tmp_path, model_kind="decoder", train_steps=1))[0] == 0
    assert "resuming after step 1" in command(*train_arguments(corpus, tmp_path, model_kind="decoder"))[2]
    assert_refused(command("train", "--workdir", tmp_path, "--config.decode.beams=3"), "for a translator")


@pytest.mark.slow
def test_leaving_out_an_override_is_another_experiment(command, corpus, tmp_path):
    settings = {"train_label_smoothing": 0.5, "data_val": 0.1, "data_train": "demo:val", "data_columns": "de,en"}
    assert command(*train_arguments(corpus, tmp_path, train_steps=1, train_bleu_sentences=0, **settings))[0] == 0
    for left_out in "train_label_smoothing", "data_val", "data_columns":
        rest = {key: value for key, value in settings.items() if key != left_out}
        assert_refused(command(*train_arguments(corpus, tmp_path, **rest)), "a different run")


def test_a_backslash_is_refused_before_anything_is_written(command, corpus, tmp_path):
    assert_refused(command(*train_arguments(corpus, tmp_path / "back\\slash")), "backslash")
    assert not any(tmp_path.iterdir())
