"""`train.min_steps`: fine-tuning on a few hundred pairs goes on until validation stops it."""

import json

import pytest

from tests.support import FIXTURES, metrics
from transformer_jax.config import load_config
from transformer_jax.training.corpora import open_corpora
from transformer_jax.training.small_corpora import run_length, share_to_hold_out

MIN_STEPS = load_config("finetune").train.min_steps


@pytest.mark.parametrize(
    ("settings", "epoch_rows", "steps", "eval_every"),
    [
        ({}, 100, MIN_STEPS, MIN_STEPS // 20),
        ({"train.eval_every": 70}, 100, MIN_STEPS, 70),
        ({}, 32_000, 1000, 500),
        ({"train.epochs": 2}, 100, 7, 500),
        ({"train.steps": 5}, 100, 5, 500),
        ({"data.val": ""}, 100, 4, 500),
        ({"data.val": "", "train.min_steps": 40}, 100, 40, 2),
    ],
)
def test_only_a_short_run_of_no_chosen_length_is_lengthened(settings, epoch_rows, steps, eval_every):
    settings = {"data.val": 0.1} | settings
    config, found = run_length(load_config("finetune", settings), epoch_rows, 32, settings)
    assert (found, config.train.eval_every) == (steps, eval_every)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.1),
        ({"train.batch_tokens": 64}, 0.03),  # three batches of about a hundred
        ({"train.batch_tokens": 8}, None),  # an epoch is long enough
        ({"data.val": ""}, None),
        ({"data.val": "val.en,val.de"}, None),
        ({"train.steps": 50}, None),
        ({"train.epochs": 3}, None),
    ],
)
def test_only_a_small_corpus_with_no_validation_has_a_share_held_out(corpus, monkeypatch, settings, share):
    monkeypatch.chdir(corpus)
    config = load_config("finetune", {"data.train": "train.en,train.de"} | settings)
    assert share_to_hold_out(config, open_corpora(config), settings) == share


@pytest.mark.parametrize("rows", ["The dog.\tDer Hund.\nThe cat.\tDie Katze.\n", "The dog.\tDer Hund.\n" * 200])
def test_a_corpus_with_nothing_to_spare_is_not_split(tmp_path, rows):
    (tmp_path / "one.tsv").write_text(f"en\tde\n{rows}")
    config = load_config("finetune", {"data.train": str(tmp_path / "one.tsv")})
    assert share_to_hold_out(config, open_corpora(config), ()) is None


@pytest.mark.slow
def test_fine_tuning_stops_on_the_share_that_it_held_out_and_the_same_command_finds_the_run(command, corpus, tmp_path):
    settings = {
        "train.init_from": FIXTURES / "format2" / "run",
        "data.train": f"{corpus}/train.en,{corpus}/train.de",
        "optimizer.learning_rate": 1e-30,  # so that no validation is better
        "decode.beams": 1,
    }
    train = "train", "--config", "finetune", "--workdir", tmp_path, *(f"--config.{k}={v}" for k, v in settings.items())
    status, _, log = command(*train)
    assert status == 0 and "10% of it is held out" in log and "Stopping early" in log
    assert [step for step, _ in metrics(tmp_path, "val_chrf")] == [n * MIN_STEPS // 20 for n in range(11)]
    assert json.loads((tmp_path / "model.json").read_text())["run"]["settings"]["data.val"] == 0.1
    for again in train, ("train", "--workdir", tmp_path):
        status, _, log = command(*again)
        assert status == 0 and "Raise train.patience" in log
