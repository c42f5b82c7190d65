"""An update that is not finite is skipped and counted, and three within 100 steps stop the run."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests.support import assert_refused, assert_trees_close, kept_steps, metrics, train_arguments
from transformer_jax.config.schema import OptimizerConfig
from transformer_jax.data.batches import Batch
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.training.optimizers import make_optimizer, may_overflow
from transformer_jax.training.skipping import has_diverged, proven_steps
from transformer_jax.training.step import Trainer

LARGEST = np.finfo(np.float32).max


def step_with_gradient(optimizer, gradient, may_overflow=True, weight=1.0):
    """The states before and after a step on a loss with this gradient, and whether it was skipped."""

    def loss(params, batch, seeds):
        return ((params["w"] - jax.lax.stop_gradient(params["w"])) * gradient).sum(), ()

    trainer = Trainer(
        initialise=lambda key: {"w": jnp.array([weight, 0.0])},
        augment=lambda batch, seeds: batch,
        loss=loss,
        optimizer=optax.with_extra_args_support(optimizer),
        may_overflow=may_overflow,
        learning_rate=lambda state: None,
        is_trainable=lambda path: True,
        mesh=make_mesh(devices=jax.devices()[:1]),
        seed=0,
        accumulate=1,
    )
    batch = Batch({}, np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))
    state = trainer.initial_state()
    before = jax.tree.map(np.array, state)
    after, found = trainer.compile(batch)(state, batch, np.int32(1))
    return before, after, bool(found.is_skipped)


def fourth_powers():
    """An optimizer whose state overflows while its updates stay finite."""
    return optax.GradientTransformation(
        lambda params: params, lambda gradients, state, params: (gradients, jax.tree.map(lambda x: x**4, gradients))
    )


@pytest.mark.parametrize(
    ("optimizer", "gradient"),
    [(optax.adam(0.1), np.nan), (optax.sgd(1e30), 1e10), (fourth_powers(), 1e10)],
    ids=["gradient", "weights", "optimizer"],
)
def test_a_skipped_update_leaves_the_whole_state(optimizer, gradient):
    before, after, is_skipped = step_with_gradient(optimizer, gradient)
    assert is_skipped
    assert_trees_close(after, before, rtol=0)


@pytest.mark.slow
def test_an_optimizer_may_keep_an_infinity_that_it_began_with():
    optimizer = optax.chain(optax.sgd(0.5), optax.contrib.reduce_on_plateau(accumulation_size=5))
    _, after, is_skipped = step_with_gradient(optimizer, 1.0)
    assert not is_skipped and np.isinf(after.optimizer[1].best_value)
    assert after.trainable["w"].tolist() == [0.5, -0.5]


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [0.0, 1e-30, 1e-19, -1.2e19])
@pytest.mark.parametrize("settings", [{}, {"beta2": 0.0, "learning_rate": 100.0}, {"name": "adamw", "clip": 1.0}])
def test_an_optimizer_that_goes_unchecked_is_finite_at_the_extremes(settings, gradient):
    config = OptimizerConfig(**settings)
    optimizer = make_optimizer(config, lambda step: config.learning_rate or 1.0, jnp.float32)
    _, after, is_skipped = step_with_gradient(optimizer, gradient, may_overflow(config), weight=LARGEST)
    assert not may_overflow(config) and not is_skipped
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(after))


@pytest.mark.parametrize(
    "settings",
    [{"learning_rate": 1e30}, {"epsilon": 1e-30}, {"name": "adamw", "weight_decay": 1e9}, {"beta1": 1 - 1e-12}],
)
def test_extreme_settings_get_their_updates_checked(settings):
    assert may_overflow(OptimizerConfig(**settings))


def test_three_skips_within_a_hundred_steps_are_too_many():
    assert has_diverged([1, 50, 100]) and has_diverged([1, 200, 201, 202])
    assert not has_diverged([1, 50, 101]) and not has_diverged([7, 8])


def test_no_checkpoint_is_advised_whose_weights_gave_only_skipped_updates():
    assert proven_steps([2, 4, 6], [5, 6, 7], present_step=7) == [2]
    assert proven_steps([2, 4, 6], [2, 4, 8], present_step=8) == [2, 4, 6]


@pytest.fixture
def spoil(monkeypatch):
    """Makes the loss of some steps NaN, through their batches."""

    def spoil(*steps):
        def compile_spoiled(*arguments, compile_step=Trainer.compile):
            update = compile_step(*arguments)

            def spoiled(state, batch, step):
                return update(state, batch._replace(weights=batch.weights * (np.nan if step in steps else 1)), step)

            return spoiled

        monkeypatch.setattr(Trainer, "compile", compile_spoiled)

    return spoil


def test_skips_are_counted_across_a_resume_until_the_third_stops_the_run(command, corpus, tmp_path, spoil):
    spoil(2, 4, 6)
    status, _, err = command(*train_arguments(corpus, tmp_path, train_steps=5, train_log_every=2))
    assert status == 0 and "step 4 is not finite, and is skipped (2 so far)" in err
    assert metrics(tmp_path, "skipped_updates") == [(3, 1), (5, 2)]  # the next step is logged in place of each
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()

    result = command("train", "--workdir", tmp_path, "--config.train.steps=9")
    assert_refused(result, "steps 2, 4, 6 are not finite", f"train.branch_from={tmp_path}@4")
    assert kept_steps(tmp_path) == [2, 4, 5]


@pytest.mark.slow
def test_a_run_that_diverges_in_its_last_two_steps_makes_no_model(command, corpus, tmp_path):
    arguments = train_arguments(corpus, tmp_path, train_steps=3, optimizer_learning_rate=1e30)
    for _ in "trained", "asked again":
        assert_refused(command(*arguments), "the last step, 3, is not finite")
    assert kept_steps(tmp_path) == [2, 3] and not (tmp_path / "params.safetensors").exists()


@pytest.mark.slow
def test_a_skipped_step_whose_validation_is_not_finite_either_stops_the_run(command, corpus, tmp_path):
    settings = {"train_steps": 2, "optimizer_learning_rate": 1e30, "train_bleu_sentences": 0}
    assert_refused(command(*train_arguments(corpus, tmp_path, validate=True, **settings)), "nor its validation loss")
    assert not metrics(tmp_path, "val_loss")


@pytest.mark.slow
def test_a_bad_last_batch_loses_no_work(command, corpus, tmp_path, spoil):
    spoil(1)
    assert_refused(command(*train_arguments(corpus, tmp_path / "a", train_steps=1)), "train.steps=2 goes on")
    assert command(*train_arguments(corpus, tmp_path / "a", train_steps=2))[0] == 0
    validated = train_arguments(corpus, tmp_path / "b", validate=True, train_steps=1, train_bleu_sentences=0)
    assert command(*validated)[0] == 0
    assert not metrics(tmp_path / "b") and (tmp_path / "b" / "params.safetensors").exists()


@pytest.mark.slow
def test_a_skipped_step_holds_the_schedule_back_and_its_checkpoint_replaces_no_other(command, corpus, tmp_path, spoil):
    spoil(2, 4, 5)
    settings = {"train_checkpoint_every": 1, "train_keep_checkpoints": 1, "optimizer_warmup": 10}
    assert_refused(command(*train_arguments(corpus, tmp_path, **settings)), "steps 2, 4, 5")
    assert kept_steps(tmp_path) == [3, 4]
    assert_trees_close(tj.load(f"{tmp_path}@4").params, tj.load(f"{tmp_path}@3").params, rtol=0)
    assert dict(metrics(tmp_path, "learning_rate")) == pytest.approx({1: 0.001, 3: 0.002})
    assert json.loads((tmp_path / "skipped.json").read_text()) == [2, 4, 5]
