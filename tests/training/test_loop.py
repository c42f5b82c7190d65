import json
import shutil
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

import transformer_jax as tj
from tests.support import assert_refused, assert_trees_close, contents, metrics, train_arguments
from transformer_jax.engine import Engine
from transformer_jax.errors import memory_advice
from transformer_jax.kernels.attention import interpret, tpu
from transformer_jax.storage import checkpoint_weights, checkpoints
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.fit import MEMORY_ADVICE
from transformer_jax.training.step import Trainer


def stored(run, step):
    reader = checkpoints.ocp.PyTreeCheckpointHandler()
    paths = [epath.Path(run) / "checkpoints" / str(step) / item for item in checkpoints.ITEMS]
    return [jax.device_get(reader.restore(path)) for path in paths]


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """Twenty steps, which is into the second epoch."""
    from transformer_jax.cli import main

    run = tmp_path_factory.mktemp("runs") / "whole"
    assert main(train_arguments(corpus, run, validate=True, train_steps=20, train_average=3)) == 0
    return run


def test_a_run_folder_has_what_the_manual_says(finished):
    losses = metrics(finished)
    assert [step for step, _ in losses] == list(range(1, 21)) and losses[-1][1] < losses[0][1] - 1
    assert metrics(finished, "val_sentences") == [(20, 5)]
    assert len(metrics(finished, "val_bleu")) == len(metrics(finished, "val_chrf")) == 1
    assert RunFolder(finished).steps() == [16, 18, 20]
    assert (finished / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert b"val_bleu" in next((finished / "tensorboard").iterdir()).read_bytes()
    mean = jax.tree.map(lambda *x: sum(x) / 3, *(stored(finished, step)[0] for step in (16, 18, 20)))
    assert_trees_close(tj.load(finished).params, mean, atol=1e-6)


def test_resuming_is_bitwise_across_an_epochs_end_and_a_move(finished, command, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command(*train_arguments(corpus, "./run", train_steps=4))[0] == 0
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 9}\n{"step": 6, "lo')
    (tmp_path / "run" / "checkpoints" / "6.orbax-checkpoint-tmp").mkdir()
    (tmp_path / "run").rename("moved")
    status, _, err = command(*train_arguments(shutil.copytree(corpus, tmp_path / "text"), "moved", train_steps=20))
    assert status == 0 and "(1.5 epochs), resuming after step 4" in err
    assert metrics("moved") == metrics(finished)
    assert_trees_close(stored(tmp_path / "moved", 20), stored(finished, 20), rtol=0)


def test_a_finished_run_trains_nothing(finished, command, corpus):
    before = contents(finished)
    status, _, err = command(*train_arguments(corpus, finished, train_steps=20))
    assert status == 0 and "already trained for 20 steps" in err and contents(finished) == before


def test_a_different_run_never_overwrites_it(finished, command, corpus):
    before = contents(finished)
    for settings, words in [
        ({"model_width": 32}, "model.width was 16 and is now 32"),
        ({"train_seed": 1}, "train.seed"),
        ({"data_train": f"{corpus}/val.en,{corpus}/val.de"}, "data.train has other text"),
    ]:
        assert_refused(command(*train_arguments(corpus, finished, **settings)), "a different run", words)
    with RunFolder(finished).locked():
        assert_refused(command(*train_arguments(corpus, finished, train_steps=30)), "another job is training")
    assert contents(finished) == before


def test_a_folder_with_other_things_in_it_is_left_alone(finished, command, corpus, tmp_path):
    (tmp_path / "tokens").mkdir()
    assert_refused(command(*train_arguments(corpus, tmp_path)), "not a run folder")
    assert command("export", finished, tmp_path / "export")[0] == 0
    assert_refused(command(*train_arguments(corpus, tmp_path / "export")), "exported model")


def test_bad_input_stops_before_training(command, corpus, tmp_path):
    run = tmp_path / "run"
    assert_refused(command(*train_arguments(corpus, run, train_step=3)), "train.step;", "train.steps")
    assert_refused(command(*train_arguments(corpus, run, data_val="missing.tsv")), "missing.tsv: no such file")
    assert not run.exists()
    unequal = f"{corpus}/train.en,{corpus}/val.de"
    assert_refused(command(*train_arguments(corpus, run, data_train=unequal)), "train.en has 500", "val.de has 5")
    assert_refused(command(*train_arguments(corpus, run, train_accumulate=3)), "Try train.batch_tokens=1536")
    # Nothing was trained, so the folder takes the corrected command.
    assert command(*train_arguments(corpus, run, train_steps=1, train_seed=5))[0] == 0


def test_parameters_that_are_not_finite_are_never_saved(command, corpus, tmp_path, monkeypatch):
    compile_update = Trainer.compile

    def compile_spoiled(*arguments):
        update = compile_update(*arguments)

        def spoil(state, batch, step):
            state, found = update(state, batch, step)
            if step >= 4:
                state = state._replace(trainable=jax.tree.map(lambda x: x * jnp.nan, state.params))
            return state, found

        return spoil

    monkeypatch.setattr(Trainer, "compile", compile_spoiled)
    result = command(*train_arguments(corpus, tmp_path, train_keep_checkpoints=1))
    assert_refused(result, "parameters are not finite at step 4")
    assert RunFolder(tmp_path).steps() == [2]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(tj.load(tmp_path).params))


def test_running_out_of_memory_names_what_helps():
    with (
        pytest.raises(tj.InputError, match=r"train\.accumulate, model\.remat=full, or mesh\.fsdp"),
        memory_advice(MEMORY_ADVICE),
    ):
        jnp.zeros(2**46, jnp.uint8).block_until_ready()


def test_export_averages_and_refuses_to_overwrite(finished, command, tmp_path):
    assert command("export", finished, tmp_path / "two", "--average", 2)[0] == 0
    mean = jax.tree.map(lambda a, b: (a + b) / 2, stored(finished, 18)[0], stored(finished, 20)[0])
    assert_trees_close(tj.load(tmp_path / "two").params, mean, atol=1e-6)
    assert_refused(command("export", finished, tmp_path / "two"), "already exists")
    assert_refused(command("export", finished, tmp_path / "many", "--average", 9), "3 checkpoint(s)")


def test_averaging_is_in_high_precision():
    arrays = (np.array([value], jnp.bfloat16) for value in (256, 1, 1, 1, 1))
    assert checkpoint_weights.mean(arrays) == 52


def test_fine_tuning_starts_from_the_other_models_weights(finished, command, corpus, tmp_path):
    assert command(*train_arguments(corpus, tmp_path, train_init_from=finished, train_steps=1))[0] == 0
    assert metrics(tmp_path)[0][1] == pytest.approx(metrics(finished)[-1][1], abs=0.3)


@pytest.mark.parametrize(("kind", "keys"), [("decoder", {"perplexity", "bits_per_byte"}), ("encoder", {"perplexity"})])
def test_language_models_train_on_running_text(command, corpus, tmp_path, kind, keys):
    text = {"data_train": corpus / "train.de", "data_val": corpus / "val.de"}
    assert (
        command(*train_arguments(corpus, tmp_path, model_kind=kind, train_steps=30, train_checkpoint_every=30, **text))[
            0
        ]
        == 0
    )
    scores = json.loads(command("evaluate", tmp_path, corpus / "val.de", "--json")[1])
    assert scores.keys() == keys and scores["perplexity"] < tj.load(tmp_path).config.vocab_size / 2
    assert np.log(scores["perplexity"]) == pytest.approx(metrics(tmp_path, "val_loss")[0][1], rel=1e-4)


@pytest.mark.slow
def test_a_whole_run_with_validation_on_a_kernel(finished, command, corpus, tmp_path):
    settings = {"train_steps": 2, "model_attention": "pallas", "kernels_tune": False}
    with interpret("tpu"), mock.patch.object(tpu, "attend", wraps=tpu.attend) as kernel:
        assert command(*train_arguments(corpus, tmp_path, validate=True, **settings))[0] == 0
    assert kernel.called and len(metrics(tmp_path, "val_bleu")) == 1
    np.testing.assert_allclose(metrics(tmp_path), metrics(finished)[:2], rtol=1e-5)


def test_a_validation_that_was_cut_short_is_made_up(finished, command, corpus, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "params.safetensors").unlink()
    (run / "metrics.jsonl").write_text("".join((run / "metrics.jsonl").read_text().splitlines(True)[:-1]))
    assert command(*train_arguments(corpus, run, validate=True, train_steps=20, train_average=3))[0] == 0
    for name in "metrics.jsonl", "params.safetensors":
        assert (run / name).read_bytes() == (finished / name).read_bytes()


@pytest.mark.slow
def test_a_signal_cuts_a_validation_short_and_the_resume_makes_it_up(command, corpus, tmp_path, monkeypatch):
    def signalled(engine, *arguments, submit=Engine.submit):
        signal.raise_signal(signal.SIGUSR1)
        return submit(engine, *arguments)

    arguments = train_arguments(corpus, tmp_path, validate=True, train_eval_every=3)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "submit", signalled)
        patch.setattr(Engine, "step", None)  # nothing is translated any more
        assert command(*arguments)[0] == 128 + signal.SIGUSR1
    assert RunFolder(tmp_path).steps() == [2, 3] and not metrics(tmp_path, "val_loss")
    assert command(*arguments)[0] == 0
    assert [step for step, _ in metrics(tmp_path, "val_bleu")] == [3, 6]
