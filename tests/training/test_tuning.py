"""Training and translating through the kernels' interpreters, from the commands."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import FIXTURES, assert_refused, metrics, train_arguments
from tests.training.test_step import make_config, needs_gpu_interpreter, setup
from transformer_jax.kernels.attention import interpret, splash, tpu
from transformer_jax.kernels.tuning import tuner
from transformer_jax.training.tuning import tuner_for

LM = {"model_kind": "decoder", "train_steps": 2}


@pytest.fixture(autouse=True)
def empty_cache_and_no_hurry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "BUDGET_SECONDS", 600)


def test_a_run_times_its_kernels_records_them_and_keeps_them(command, corpus, tmp_path, monkeypatch):
    assert command(*train_arguments(corpus, tmp_path / "plain", **LM))[0] == 0
    assert not (tmp_path / "plain" / "kernels.json").exists()

    monkeypatch.setenv("TRANSFORMER_JAX_INTERPRET", "tpu")
    status, _, err = command(*train_arguments(corpus, tmp_path / "run", **LM))
    assert status == 0 and "timed now" in err
    record = json.loads((tmp_path / "run" / "kernels.json").read_text())
    ((problem, choice),) = record["choices"].items()
    assert (record["chip"], record["jax"]) == ("tpu interpreter", jax.__version__)
    assert "2 heads of 8, causal, segments of about" in problem
    assert {name.split()[0] for name in choice["trials"]} == {"pallas", "splash", "xla"}
    assert max(trial["error"] for trial in choice["trials"].values()) < 1e-4
    assert choice["winner"] == min(choice["trials"], key=lambda name: choice["trials"][name]["ms"])
    np.testing.assert_allclose(metrics(tmp_path / "run"), metrics(tmp_path / "plain"), rtol=1e-5)

    choice["winner"] = next(name for name in choice["trials"] if name not in ("xla", choice["winner"]))
    (tmp_path / "run" / "kernels.json").write_text(json.dumps(record))
    err = command(*train_arguments(corpus, tmp_path / "run", **LM | {"train_steps": 3}))[2]
    assert f"as recorded in the run: {choice['winner']}." in err


def test_a_loaded_model_tries_its_kernels_at_the_first_call_and_drops_a_wrong_one(command, tmp_path, monkeypatch):
    source, expected = next(iter(json.loads((FIXTURES / "format1" / "translations.json").read_text()).items()))
    (tmp_path / "input").write_text(source + "\n")
    translate = "translate", FIXTURES / "format1" / "export", "--input", tmp_path / "input"
    monkeypatch.setenv("TRANSFORMER_JAX_INTERPRET", "tpu")
    monkeypatch.setattr(tpu, "attend", lambda q, k, v, *_, **__: v)
    monkeypatch.setattr(splash, "unsupported", lambda call: "not in this test")
    try:
        _, out, err = command(*translate)
        assert out == expected + "\n" and "timed now: xla." in err and "its results are wrong" in err
        _, out, err = command(*translate, "--no-tune")
        assert out != expected + "\n" and "Kernel for" not in err
    finally:
        jax.clear_caches()  # which hold the wrong kernel


def test_an_unknown_interpreter_is_refused(command, monkeypatch):
    monkeypatch.setenv("TRANSFORMER_JAX_INTERPRET", "cuda")
    assert_refused(
        command("translate", FIXTURES / "format1" / "export"), "TRANSFORMER_JAX_INTERPRET=cuda", "gpu or tpu"
    )


def problems_of(kernels, config, trainer, batch):
    """What tracing a step asks of the tuner."""
    chooser = tuner_for(config, batch)
    asked = {}
    chooser.choose = lambda problem, *_: asked.setdefault(str(problem), problem) and "xla"
    with interpret(kernels), jax.set_mesh(trainer.mesh):
        chooser.traced(lambda: jax.eval_shape(trainer.gradients, trainer.abstract_state.params, batch, 1))
    return asked


def test_the_trials_have_one_devices_shapes_and_the_jobs_own_masks():
    trainer, batch = setup({"data": 2, "tensor": 2}, window=4, window_pattern="wf", decoder_layers=2)
    problems = problems_of("tpu", make_config(), trainer, batch)
    assert all("4 rows of 16 x 16, 2 heads of 4, 1 key heads" in name for name in problems)
    masks = [name.partition("key heads, ")[2].partition(", segments")[0] for name in problems]
    assert masks == ["window 4", "causal, window 4", "cross", "causal"]
    _, ranges, seeds = list(problems.values())[-1].inputs()
    np.testing.assert_array_equal(ranges.segment_ids, np.asarray(batch.inputs["target_segment_ids"])[:4])
    assert ranges.keys.hi[0].tolist() == list(range(1, 17)) and seeds.shape == (4,)


def forgets_the_gradient(logits, labels, weights, **_):
    return weights, weights, jnp.zeros_like(logits)


@needs_gpu_interpreter
@pytest.mark.parametrize("operation", ["loss", pytest.param("norm", marks=pytest.mark.slow)])
def test_the_row_kernels_stand_trial_too(operation, monkeypatch):
    monkeypatch.setattr("transformer_jax.kernels.rows.softmax_loss.losses_and_gradient", forgets_the_gradient)
    fields = {"kind": "decoder", "width": 128, "dtype": "bfloat16", "attention": "xla", "max_length": 4}
    config = make_config(**fields)
    trainer, batch = setup(**fields)
    problems = {problem.operation: problem for problem in problems_of("gpu", config, trainer, batch).values()}
    assert list(problems) == ["norm", "loss"]
    chooser = tuner_for(config, batch)
    with interpret("gpu"):
        assert chooser.choose(problems[operation]) == "xla"  # an interpreter is slow
    (decision,) = chooser.decisions.values()
    assert decision.trials["pallas"].wrong == (operation == "loss")
    assert (decision.trials["pallas"].ms is None) == (operation == "loss")
    assert not problems_of("gpu", config, *setup(**fields, row_kernels=False))
