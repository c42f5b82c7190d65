"""What a model keeps when it is fine-tuned."""

import json

import pytest

import transformer_jax as tj
from tests.support import (
    FIXTURES,
    ROOT,
    assert_refused,
    assert_same_weights,
    config_file,
    metrics,
    on_message,
    write_foreign,
)
from transformer_jax.config.recipes import read_draft
from transformer_jax.training import resolve

TRANSLATOR = FIXTURES / "format2" / "run"  # dropout 0.1; 2 beams, extra_length 8 and lookahead 10
LLAMA = ROOT / "tests" / "golden" / "llama-tied"  # no dropout


def fine_tune(base, run, text, config="finetune", **settings):
    values = {"train_init_from": base, "data_train": text, "train_steps": 2, "train_log_every": 1} | settings
    overrides = [f"--config.{key.replace('_', '.', 1)}={value}" for key, value in values.items()]
    return "train", "--config", config, "--workdir", run, *overrides


def begun(command, run, *arguments):
    """The description of a run that is refused at its last check, so that nothing is compiled."""
    assert_refused(command(*arguments, "--config.train.accumulate=7"), "do not divide")
    return json.loads((run / "model.json").read_text())


@pytest.mark.slow
def test_a_model_without_dropout_gets_none(command, tmp_path):
    """At a rate that changes nothing, the training loss on a batch of one text is its validation loss."""
    (tmp_path / "text.jsonl").write_text('{"prompt": "the cat", "completion": " sat on the mat"}\n' * 50)
    settings = {"data_val": tmp_path / "text.jsonl", "optimizer_learning_rate": 1e-9}
    assert command(*fine_tune(LLAMA, tmp_path / "run", tmp_path / "text.jsonl", **settings))[0] == 0
    (first, start), (last, _) = metrics(tmp_path / "run", "val_loss")
    assert (first, last) == (0, 2) and metrics(tmp_path / "run")[0][1] == pytest.approx(start, rel=1e-4)


def test_a_narrow_model_gets_a_higher_rate_unless_the_user_sets_one(command, tmp_path):
    def rate(**given):
        record = begun(command, tmp_path / "run", *fine_tune(TRANSLATOR, tmp_path / "run", "demo:val", **given))
        return record["run"]["settings"]["optimizer.learning_rate"]

    assert rate() == pytest.approx(1e-3)
    assert rate(optimizer_learning_rate=1e-4) == 1e-4


@pytest.mark.parametrize(("width", "rate"), [(128, 3e-4), (384, 1e-4), (1024, 1e-4)])
def test_the_rate_rises_as_the_width_falls_below_the_usual(width, rate):
    base = tj.ModelConfig(width=width)
    assert resolve._fine_tuning_rate(read_draft("finetune"), base) == pytest.approx(rate)


def test_dropout_and_decode_settings_are_the_models_own_unless_the_user_sets_them(command, tmp_path):
    def settings(base, text, *config, **given):
        record = begun(command, tmp_path / "run", *fine_tune(base, tmp_path / "run", text, *config, **given))
        return record["model"]["dropout"], record["decode"]["beams"], record["decode"]["lookahead"]

    assert settings(TRANSLATOR, "demo:val") == settings(TRANSLATOR, "demo:val", "small") == (0.1, 2, 10)
    assert settings(TRANSLATOR, "demo:val", model_dropout=0.3, decode_beams=4) == (0.3, 4, 10)
    # In a file, even the value that its recipe already has is the user's choice.
    mine = config_file(tmp_path, "finetune", "config.decode.beams = 4")
    assert settings(TRANSLATOR, "demo:val", mine) == (0.1, 4, 10)
    (tmp_path / "text.txt").write_text("the cat sat on the mat\n" * 20)
    assert settings(LLAMA, tmp_path / "text.txt")[0] == 0
    lines = "import copy", "config.model.update(dropout=0.1)", "config = copy.deepcopy(config)"
    assert settings(LLAMA, tmp_path / "text.txt", config_file(tmp_path, "finetune", *lines))[0] == 0.1


@pytest.mark.parametrize("line", ["rope_base = 5e5", "window = 8", "max_length = 1024", "vocab_size = 9000"])
def test_a_config_file_cannot_reshape_the_model(command, tmp_path, line):
    config = config_file(tmp_path, "finetune", f"config.model.{line}")
    result = command(*fine_tune(TRANSLATOR, tmp_path / "run", "demo:val", config))
    assert_refused(result, f"model.{line.split()[0]}=", "comes from train.init_from")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_when_step_0_wins_the_log_says_so_and_patience_ends_the_run(command, tmp_path):
    settings = {"data_val": "demo:val", "train_bleu_sentences": 0, "train_eval_every": 2, "train_steps": 100}
    text = write_foreign(tmp_path)
    status, _, err = command(*fine_tune(TRANSLATOR, tmp_path / "run", text, optimizer_learning_rate=0.05, **settings))
    losses = dict(metrics(tmp_path / "run", "val_loss"))
    assert status == 0 and list(losses) == list(range(0, 21, 2)) and min(losses, key=losses.get) == 0
    best = min(list(losses)[1:], key=losses.get)
    assert "Fine-tuning did not help: step 0" in err and f"step {best}, the best" in err
    assert_same_weights(tmp_path / "run", f"{tmp_path}/run@{best}")
    assert tj.load(tmp_path / "run").decode.lookahead == 10


@pytest.mark.slow
@pytest.mark.parametrize("stopped_at", ["Data:", "step 2/"])
def test_a_fine_tuning_with_no_checkpoint_restarts_as_it_was_asked_for(command, tmp_path, monkeypatch, stopped_at):
    def crash():
        raise OSError("the disk is gone")

    monkeypatch.chdir(TRANSLATOR.parent)
    with on_message(stopped_at, crash):
        assert command(*fine_tune("run", tmp_path / "tuned", "demo:val", model_dropout=0.3, decode_beams=3))[0] == 1
    monkeypatch.chdir(tmp_path)
    assert command("train", "--workdir", "tuned")[0] == 0
    model = tj.load("tuned")
    assert (model.config.dropout, model.decode.beams) == (0.3, 3)
    settings = json.loads((tmp_path / "tuned" / "model.json").read_text())["run"]["settings"]
    assert settings["optimizer.learning_rate"] == pytest.approx(1e-3)


def test_t5_still_leaves_sentence_splitting_to_the_prefix(command, tmp_path):
    (tmp_path / "pairs.tsv").write_text("the cat sat\ton the mat\n" * 20)
    record = begun(
        command, tmp_path / "run", *fine_tune(LLAMA.with_name("t5"), tmp_path / "run", tmp_path / "pairs.tsv")
    )
    assert record["decode"]["split_sentences"] is None


@pytest.mark.parametrize(
    ("header", "given", "read"),
    [
        ("alemán,inglés", "", "inglés,alemán"),
        ("alemán,inglés", "alemán,inglés", "alemán,inglés"),
        ("fr,it", "", "fr,it"),
    ],
)
def test_a_table_is_read_in_the_direction_that_the_model_learned(command, tmp_path, header, given, read):
    (tmp_path / "pairs.csv").write_text(f"{header}\n" + "Das Buch ist alt.,The book is old.\n" * 20, encoding="utf-8")
    arguments = fine_tune(FIXTURES / "format3" / "run", tmp_path / "run", tmp_path / "pairs.csv", data_columns=given)
    assert begun(command, tmp_path / "run", *arguments, "--config.data.header=true")["columns"].startswith(read)
