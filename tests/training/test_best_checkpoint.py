"""Which checkpoint a run keeps and ships, and when it stops."""

import json
import math
import shutil
import signal

import jax
import pytest
from matplotlib.figure import Figure

import transformer_jax as tj
from tests.support import (
    assert_refused,
    assert_same_weights,
    assert_trees_close,
    contents,
    kept_steps,
    metrics,
    on_message,
    train_arguments,
    write_foreign,
)
from transformer_jax.cli import main


def overfitting(corpus, run, **settings):
    """Its validation text is in another script, so the loss rises from the first validation on."""
    every = {"train_steps": 12, "train_eval_every": 3, "train_checkpoint_every": 4, "train_keep_checkpoints": 2}
    validation = {"data_val": write_foreign(corpus), "train_bleu_sentences": 0, "optimizer_learning_rate": 0.05}
    return train_arguments(corpus, run, **every | validation | settings)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def overfitted(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("thesis [2027]") / "run[1]*?"
    assert main(overfitting(corpus, run)) == 0
    return run


@pytest.fixture
def run(overfitted, tmp_path):
    return shutil.copytree(overfitted, tmp_path / "copy [2]")


def test_the_best_checkpoint_is_kept_and_shipped_under_any_folder_name(overfitted):
    assert min(metrics(overfitted, "val_loss"), key=lambda point: point[1])[0] == 3
    assert kept_steps(overfitted) == [3, 8, 12]
    assert_same_weights(overfitted, f"{overfitted}@3")


def test_run_at_step_is_a_model(overfitted, command, tmp_path):
    first, second = (tj.load(f"{overfitted}@{step}").params for step in (8, 12))
    assert (first["embedding"]["tokens"] != second["embedding"]["tokens"]).any()
    export = tmp_path / "mean [3]@7"
    assert "steps 8, 12" in command("export", f"{overfitted}@12", export, "--average", 2)[2]
    assert_refused(command("export", overfitted, tmp_path / "with the best", "--average", 3), "2 checkpoint(s)")
    assert_trees_close(tj.load(export).params, jax.tree.map(lambda a, b: (a + b) / 2, first, second), atol=1e-6)
    assert_refused(command("translate", f"{overfitted}@4"), "no checkpoint of step 4", "keeps 3, 8, 12")
    assert_refused(command("translate", f"{export}@3"), "not a run folder")


def test_a_finished_run_takes_new_decode_settings_and_another_average(run, command):
    assert command("train", "--workdir", run, "--config.decode.beams=7")[0] == 0
    assert tj.load(run).decode.beams == 7
    assert_same_weights(run, f"{run}@3")

    status, _, err = command("train", "--workdir", run, "--config.train.average=2")
    assert status == 0 and "the mean of 2 checkpoints, steps 8 to 12" in err and "worse than chance" in err
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *(tj.load(f"{run}@{step}").params for step in (8, 12)))
    assert_trees_close(tj.load(run).params, mean, atol=1e-6)
    assert tj.load(run).decode.beams == 7

    before = contents(run)
    assert_refused(command("train", "--workdir", run, "--config.train.average=3"), "train.average=3", "has 2")
    assert contents(run) == before
    assert "step 3, the best in validation" in command("train", "--workdir", run, "--config.train.average=1")[2]


def test_using_an_unfinished_run_says_so(run, command, tmp_path):
    assert "not finished" not in command("export", run, tmp_path / "finished")[2]
    (run / "params.safetensors").unlink()
    err = command("export", run, tmp_path / "unfinished")[2]
    assert "has not finished training" in err and "step 12" in err and f"{run}@3" in err
    assert_same_weights(tmp_path / "unfinished", f"{run}@12")


def test_the_curves_keep_the_two_losses_apart(run, command, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    (run / "params.safetensors").unlink()
    assert command("train", "--workdir", run)[0] == 0
    drawn = {axes.get_title(): [len(line.get_xdata()) for line in axes.lines] for axes in figures[0].axes}
    assert drawn == {"training loss, with label smoothing": [12], "validation loss, unsmoothed": [4]}


def test_the_finished_model_stays_until_a_new_one_replaces_it(run, overfitted, command, corpus, tmp_path):
    with on_message("step 14/", press_ctrl_c):
        assert command(*overfitting(corpus, run, train_steps=40, data_val="", train_eval_every=2000))[0] == 130
    assert kept_steps(run)[-1] > 12
    assert "from when it finished at step 12" in command("export", run, tmp_path / "export")[2]
    assert command(*overfitting(corpus, run))[0] == 0
    assert_same_weights(run, overfitted)


@pytest.mark.slow
def test_the_best_is_remembered_when_a_run_goes_on(run, overfitted, command):
    assert command("train", "--workdir", run, "--config.train.steps=24")[0] == 0
    assert kept_steps(run) == [3, 20, 24]
    assert_same_weights(run, overfitted)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [12, 21])
def test_another_validation_set_starts_afresh(run, command, corpus, tmp_path, steps):
    """The earlier best is scored again: it wins on an edit of its set, and loses on text like the training text."""
    (tmp_path / "edited.tsv").write_text(f"{write_foreign(tmp_path).read_text()}The cup.\t{'Ж' * 20}\n")
    edited = shutil.copytree(run, tmp_path / "edited")
    err = command(*overfitting(corpus, edited, train_steps=steps, data_val=tmp_path / "edited.tsv"))[2]
    assert "start afresh on this validation set, with the checkpoints of step 3, 12" in err
    assert_same_weights(edited, run)
    err = command(*overfitting(corpus, run, train_steps=steps, data_val="demo:val"))[2]
    assert f"step {steps}, the best" in err
    assert_same_weights(run, f"{run}@{steps}")


@pytest.mark.slow
def test_chrf_under_other_decode_settings_is_not_compared(command, corpus, tmp_path):
    assert command(*train_arguments(corpus, tmp_path, validate=True, train_steps=2))[0] == 0
    assert "afresh" not in command("train", "--workdir", tmp_path, "--config.train.steps=3")[2]
    assert "afresh" in command("train", "--workdir", tmp_path, "--config.train.steps=4", "--config.decode.beams=1")[2]


@pytest.mark.slow
def test_an_average_that_patience_cut_short_is_not_refused_later(command, corpus, tmp_path):
    arguments = overfitting(corpus, tmp_path, train_steps=100, train_patience=1, train_average=5)
    assert "the mean of 2" in command(*arguments)[2]
    (tmp_path / "params.safetensors").unlink()
    assert "the mean of 2" in command(*arguments)[2]


def test_a_damaged_last_checkpoint_is_set_aside(run, overfitted, command):
    (run / "params.safetensors").unlink()
    largest = max((run / "checkpoints" / "12").glob("optimizer/ocdbt*/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    status, _, err = command("train", "--workdir", run)
    assert status == 0 and "step 12 is damaged" in err and "resuming after step 8" in err
    assert (run / "checkpoints" / "12.damaged").is_dir() and metrics(run) == metrics(overfitted)


@pytest.mark.slow
def test_a_translator_is_judged_by_chrf_and_not_by_its_loss(command, corpus, tmp_path):
    pairs = zip(*((corpus / f"val.{side}").read_text().splitlines() for side in ("en", "de")), strict=True)
    (tmp_path / "val.tsv").write_text("".join(f"{en}\t{de} {'Ж' * 15}\n" for en, de in pairs), encoding="utf-8")
    settings = {
        "data_val": tmp_path / "val.tsv",
        "train_steps": 400,
        "train_eval_every": 80,
        "train_checkpoint_every": 400,
    }
    status, _, err = command(*train_arguments(corpus, tmp_path / "run", **settings))
    losses, chrf = (dict(metrics(tmp_path / "run", key)) for key in ("val_loss", "val_chrf"))
    best = max(chrf, key=chrf.get)
    assert status == 0 and best != min(losses, key=losses.get) and f"step {best}, the best in validation (chrF" in err
    assert_same_weights(tmp_path / "run", f"{tmp_path}/run@{best}")
    scores = json.loads(command("evaluate", tmp_path / "run", tmp_path / "val.tsv", "--json")[1])
    assert scores["chrf"] == pytest.approx(chrf[best])


@pytest.mark.slow
def test_a_tie_goes_to_the_later_step(command, corpus, tmp_path):
    err = command(*overfitting(corpus, tmp_path, optimizer_learning_rate=1e-30))[2]
    assert len({loss for _, loss in metrics(tmp_path, "val_loss")}) == 1 and "step 12, the best" in err


@pytest.mark.slow
def test_patience_stops_a_run_until_it_is_raised(command, corpus, tmp_path):
    status, _, err = command(*overfitting(corpus, tmp_path, train_steps=100, train_patience=2))
    assert status == 0 and "Stopping early at step 9" in err and "step 3, the best" in err
    before = contents(tmp_path)
    assert "Raise train.patience" in command("train", "--workdir", tmp_path)[2] and contents(tmp_path) == before
    assert "Stopping early at step 15" in command("train", "--workdir", tmp_path, "--config.train.patience=4")[2]
    assert [step for step, _ in metrics(tmp_path)] == list(range(1, 16))


@pytest.mark.slow
@pytest.mark.parametrize("message", ["step 2/", "step 3/100  validation", "step 6/100  loss", "step 9/100  validation"])
@pytest.mark.parametrize("stop", ["ctrl-c", "crash"])
def test_the_outcome_is_the_same_wherever_a_run_was_stopped(overfitted, command, corpus, tmp_path, message, stop):
    def crash():
        raise OSError("the disk is gone")

    with on_message(message, press_ctrl_c if stop == "ctrl-c" else crash):
        assert command(*overfitting(corpus, tmp_path, train_steps=100, train_patience=2))[0] != 0
    assert command("train", "--workdir", tmp_path)[0] == 0
    assert metrics(tmp_path, "val_loss") == metrics(overfitted, "val_loss")[:3] and kept_steps(tmp_path)[-1] == 9
    assert_same_weights(tmp_path, overfitted)


@pytest.mark.slow
def test_a_share_of_the_corpus_is_held_out(command, corpus, tmp_path):
    pairs = zip(*((corpus / f"train.{side}").read_text().splitlines() for side in ("en", "de")), strict=True)
    too_long = [f"{'word ' * 70}{number}\tWort\n" for number in range(100)]
    (tmp_path / "all.tsv").write_text("".join([*(f"{en}\t{de}\n" for en, de in pairs), *too_long]))
    arguments = train_arguments(corpus, tmp_path / "run", data_train=tmp_path / "all.tsv", data_val=0.1)
    status, _, err = command(*arguments)
    [(_, held_out)] = metrics(tmp_path / "run", "val_sentences")
    assert status == 0 and 40 <= held_out <= 60 and f"Data: {500 - held_out} pairs" in err
    for other in 0.2, "", "demo:val":
        assert_refused(command(*arguments, f"--config.data.val={other}"), "a different run", "held out 0.1")
    assert "resuming after step 6" in command("train", "--workdir", tmp_path / "run", "--config.train.steps=7")[2]


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "is_worse"), [(0.01, False), (5, True)])
def test_a_run_that_ends_worse_than_chance_says_so(command, corpus, tmp_path, rate, is_worse):
    status, _, err = command(*train_arguments(corpus, tmp_path, optimizer_learning_rate=rate, train_steps=12))
    assert (metrics(tmp_path)[-1][1] > math.log(tj.load(tmp_path).config.vocab_size)) == is_worse
    assert status == 0 and ("worse than chance" in err) == is_worse
