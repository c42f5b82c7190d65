"""`tj.train` with a user's module, loss, optimizer, trainable subset and callbacks."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import json
import shutil
import signal
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import traverse_util

import transformer_jax as tj
from tests.support import (
    FIXTURES,
    MICRO,
    ROOT,
    assert_refused,
    assert_trees_close,
    contents,
    finish,
    free_port,
    kept_steps,
    metrics,
)
from transformer_jax import api
from transformer_jax.config import default_config, load_config, recipe
from transformer_jax.kernels.attention import interpret
from transformer_jax.storage import model_io, modules
from transformer_jax.training import causality, costs
from transformer_jax.training.part_checks import record_parts
from transformer_jax.training.parts import Parts
from transformer_jax.training.per_layer import per_layer

slow = pytest.mark.slow


class Bigram(nn.Module):
    """The smallest language model: the next token depends on this one alone."""

    config: tj.ModelConfig
    width: int = 8

    @nn.compact
    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        x = nn.Embed(self.config.vocab_size, self.width, name="table")(tokens)
        x = nn.Dropout(0.1, deterministic=dropout_seeds is None)(x)
        return nn.Dense(self.config.vocab_size, name="logits")(x) * self.param("sharpness", nn.initializers.ones, ())


def cross_entropy(module, params, batch, seeds):
    logits = module.apply({"params": params}, **batch.inputs)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return (losses * batch.weights).sum()


def config_for(corpus, **settings):
    """A language model's. Settings are written as train_steps=3."""
    config = default_config()
    config.model.update(kind="decoder", vocab_size=400, max_length=16, width=16, heads=2, ff_width=32, decoder_layers=1)
    config.data.train = str(corpus / "train.de")
    config.train.update(steps=4, batch_tokens=256, log_every=1, checkpoint_every=2)
    for key, value in settings.items():
        section, name = key.split("_", 1)
        config[section][name] = value
    return config


class Recorder(tj.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, step, steps, settings):
        self.settings = settings
        self.events.append(("start", step, steps))

    def on_step(self, step, metrics):
        self.events.append(("report", {"step": step, **metrics}))

    on_validation = on_step

    def on_checkpoint(self, step):
        self.events.append(("checkpoint", step))

    def on_end(self, finished):
        self.events.append(("end", finished))


class AtStep(tj.Callback):
    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step(self, step, metrics):
        if step == self.step:
            self.action()


PARTS = {
    "module": Bigram,
    "loss": cross_entropy,
    "optimizer": optax.adam(0.1),
    "trainable": lambda path: path != "table/embedding",
}


@pytest.fixture(scope="module")
def own(corpus, tmp_path_factory):
    """A finished run in which every part is the user's: its folder, its model and what a callback heard."""
    run = tmp_path_factory.mktemp("own") / "run"
    recorder = Recorder()
    model = tj.train(config_for(corpus, data_val=str(corpus / "val.de")), run, callbacks=[recorder], **PARTS)
    return run, model, recorder


def test_it_trains_only_the_chosen_parameters_and_validates_the_module(own, corpus):
    run, model, _ = own
    assert isinstance(model.module, Bigram)
    first = tj.load(f"{run}@2", module=Bigram).params
    np.testing.assert_array_equal(model.params["table"]["embedding"], first["table"]["embedding"])
    assert model.params["sharpness"].shape == () and model.params["sharpness"] != first["sharpness"]
    assert metrics(run)[-1][1] < metrics(run)[0][1] - 0.3
    perplexity = model.evaluate(corpus / "val.de")["perplexity"]
    assert np.log(perplexity) == pytest.approx(metrics(run, "val_loss")[0][1], rel=1e-5)
    optimizer_layout = (run / "checkpoints" / "4" / "optimizer" / "_METADATA").read_text()
    assert "sharpness" in optimizer_layout and "embedding" not in optimizer_layout


def test_a_callback_hears_what_the_run_writes_in_plain_numbers(own):
    run, _, recorder = own
    reports = [event[1] for event in recorder.events if event[0] == "report"]
    assert reports == [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert {type(value) for report in reports for value in report.values()} == {int, float}
    assert reports[0].keys() == {"step", "loss", "gradient_norm", "tokens_per_second"}
    others = [event for event in recorder.events if event[0] != "report"]
    assert others == [("start", 0, 4), ("checkpoint", 2), ("checkpoint", 4), ("end", True)]
    assert recorder.settings["train.steps"] == 4
    assert not {"optimizer.learning_rate", "train.label_smoothing"} & recorder.settings.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": None}, "its own module, Bigram, which is not given"),
        ({"module": functools.partial(Bigram, width=4)}, r"logits/kernel is stored as \[8, \d+\] and needed as \[4,"),
        ({"loss": None}, "loss= was cross_entropy and is now the task's own"),
        ({"loss": lambda *_: 0}, "loss= was cross_entropy and is now <lambda>"),
        ({"optimizer": None}, "its own optimizer=, which is not given"),
        ({"optimizer": optax.sgd(0.1, momentum=0.9)}, "a state of another structure"),
        ({"optimizer": optax.adam(0.03)}, "steps of another size"),
        ({"trainable": None}, "left table/embedding frozen"),
    ],
)
def test_a_run_never_resumes_with_other_parts(own, corpus, change, message):
    run = own[0]
    before = contents(run)
    with pytest.raises(tj.InputError, match=f"holds a different run.*{message}"):
        tj.train(config_for(corpus, train_steps=8), run, **PARTS | change)
    assert contents(run) == before


def test_a_model_with_its_own_module_says_what_to_pass(own, command, tmp_path):
    run, model, _ = own
    assert command("export", run, tmp_path / "export", "--average", 2)[0] == 0
    for name in run, f"{run}@2", tmp_path / "export":
        assert_refused(command("generate", name, "--prompt", "Das"), "own module, Bigram", "module=")
        with pytest.raises(tj.InputError, match=r"do not fit the module DecoderOnly.*trained with, Bigram"):
            tj.load(name, module=tj.DecoderOnly)
    assert_refused(command("train", "--workdir", run), "own module, Bigram", "tj.train")
    assert_refused(command("export", run, tmp_path / "hf", "--format", "huggingface"), "Bigram", "--format native")
    assert not (tmp_path / "hf").exists()
    mean = jax.tree.map(lambda a, b: (a + b) / 2, model.params, tj.load(f"{run}@2", module=Bigram).params)
    assert_trees_close(tj.load(tmp_path / "export", module=Bigram).params, mean, atol=1e-6)


def test_our_own_model_loads_into_a_module_only_if_it_fits():
    class Subclass(tj.EncoderDecoder):
        pass

    export = FIXTURES / "format1" / "export"
    assert isinstance(tj.load(export, module=Subclass).module, Subclass)
    with pytest.raises(tj.InputError, match=r"do not fit the module EncoderDecoder.*Leave module= out"):
        tj.load(export, module=lambda config: tj.EncoderDecoder(dataclasses.replace(config, ff_width=8)))


def test_another_module_with_the_same_parameters_is_noticed(own, corpus, tmp_path):
    class Renamed(Bigram):
        pass

    def warnings_from(action):
        with mock.patch.object(model_io.log, "warning") as warning:
            action()
        return [call.args[0].removeprefix(str(run)) for call in warning.call_args_list]

    run = shutil.copytree(own[0], tmp_path / "run")
    assert warnings_from(lambda: tj.load(run, module=Bigram)) == []
    assert warnings_from(lambda: tj.load(run, module=Renamed)) == [
        " was trained with its own module, Bigram, and is opened with Renamed."
    ]
    assert modules.describe(Bigram(own[1].config, width=4)) == "Bigram(width=4)"
    longer = config_for(corpus, train_steps=5)
    assert warnings_from(lambda: tj.train(longer, run, **PARTS | {"module": Renamed})) == []


def test_the_returned_model_computes_as_the_config_says(own, corpus):
    config = config_for(corpus, model_dtype="bfloat16", kernels_tune=False)
    with mock.patch.object(api, "Model", wraps=api.Model) as make_model:
        assert tj.train(config, own[0], **PARTS).config.dtype == "bfloat16"
    _, _, tune, *_ = make_model.call_args.args
    assert tune is False


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"optimizer_clip": 1.0}, {"optimizer": optax.sgd(1)}, "optimizer.clip=1.0 would have no effect: optimizer="),
        ({"train_label_smoothing": 0.1}, {"loss": cross_entropy}, "label_smoothing=0.1 would have no effect: loss="),
        ({}, {"loss": lambda params, batch: 0}, r"function of \(module, params, batch, seeds\)"),
        ({}, {"callbacks": [Recorder]}, "instances of tj.Callback"),
        ({}, {"callbacks": Recorder()}, "a list of instances"),
        ({}, {"trainable": "decoder/.*"}, "a function of a parameter's path"),
        pytest.param({}, {"trainable": lambda path: False}, "no parameter.*logits/bias", marks=slow),
        pytest.param({}, {"optimizer": "adam"}, "an Optax transformation", marks=slow),
        pytest.param({}, {"optimizer": optax.adam}, r"optax\.adam itself", marks=slow),
        pytest.param({}, {"loss": lambda _, __, batch, ___: batch.weights}, "one number", marks=slow),
        pytest.param({"optimizer_name": "muon"}, {}, "muon would have no effect", marks=slow),
        pytest.param(
            {"optimizer_embedding_rate": 0.5},
            {"trainable": lambda path: path.startswith("logits/")},
            "embedding_rate=0.5 would have no effect",
            marks=slow,
        ),
    ],
)
def test_a_wrong_argument_is_refused(corpus, tmp_path, settings, arguments, message):
    with pytest.raises(tj.InputError, match=message):
        tj.train(config_for(corpus, **settings), tmp_path / "run", module=Bigram, **arguments)


def test_a_callbacks_error_and_a_signal_both_lose_nothing(own, corpus, tmp_path):
    config = config_for(corpus, train_checkpoint_every=100)
    recorder = Recorder()
    with pytest.raises(ZeroDivisionError):
        tj.train(config, tmp_path, callbacks=[AtStep(1, lambda: 1 / 0), recorder], **PARTS)
    assert kept_steps(tmp_path) == [3] and recorder.events[-2:] == [("checkpoint", 3), ("end", False)]

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(tj.TrainingInterrupted, match="SIGTERM stopped training at step 4") as stopped:
        tj.train(config, tmp_path, callbacks=[AtStep(4, lambda: signal.raise_signal(signal.SIGTERM))], **PARTS)
    assert (stopped.value.signal, stopped.value.step) == (signal.SIGTERM, 4)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert_trees_close(tj.train(config, tmp_path, **PARTS).params, own[1].params, rtol=0)
    assert metrics(tmp_path) == metrics(own[0])


@slow
def test_a_mean_loss_is_right_on_a_mesh_with_unequal_and_empty_microbatches():
    from tests.training.test_step import gradients, make_config, setup
    from transformer_jax.tools.synthetic import NumberTokenizer
    from transformer_jax.training.parts import Parts, make_trainer, training_task

    def self_normalising(module, params, batch, seeds):
        return cross_entropy(module, params, batch, seeds) / batch.weights.sum()

    def result(loss, mesh, accumulate):
        settings = {"kind": "decoder", "dropout": 0.0, "attention_dropout": 0.0}
        settings["train"] = {"accumulate": accumulate, "label_smoothing": 0.0}
        ours, batch = setup(mesh, **settings)
        batch = batch._replace(weights=batch.weights.at[1::4].set(0))
        config = make_config(**settings)
        task = training_task(config, NumberTokenizer(config.model.vocab_size))
        return gradients(make_trainer(config, task, 10, ours.mesh, Parts(loss=loss)), batch)

    expected = result(None, {}, 1)
    for loss in cross_entropy, self_normalising:
        assert_trees_close(result(loss, {"fsdp": 2, "tensor": 2}, 4), expected, atol=1e-5)


@slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_line_search_gets_the_true_gradient_through_a_kernel(accumulate):
    from tests.training.test_step import params_for, setup

    def update(gradients, state, params, *, value, value_fn, **_):
        return gradients, {"given": (value, gradients), "searched": jax.value_and_grad(value_fn)(params)}

    def init(params):
        return dict.fromkeys(("given", "searched"), (jnp.zeros(()), params))

    trainer, batch = setup(attention="pallas", train={"accumulate": accumulate})
    trainer = dataclasses.replace(trainer, optimizer=optax.GradientTransformationExtraArgs(init, update))
    with interpret("tpu"):
        state, _ = trainer.compile(batch)(trainer.initial_state(params_for(trainer)), batch, np.int32(1))
    assert_trees_close(state.optimizer["searched"], state.optimizer["given"], atol=1e-5)


class Convolution(nn.Module):
    config: tj.ModelConfig
    padding: str = "CAUSAL"

    @nn.compact
    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        x = nn.Embed(self.config.vocab_size, 8)(tokens)
        x = nn.Dropout(0.1, deterministic=dropout_seeds is None)(x)
        self.sow("losses", "constant", 100.0)
        x += nn.Conv(8, (3,), padding=self.padding, kernel_init=nn.initializers.zeros)(x)
        return nn.Dense(self.config.vocab_size)(x)


@slow
def test_a_module_that_sees_ahead_and_a_loss_that_drops_a_term_are_refused(corpus, tmp_path):
    def whole_loss(module, params, batch, seeds):
        logits, auxiliary_loss = tj.forward(module, params, batch, seeds)
        return auxiliary_loss + 0 * logits.sum()

    class WrongNames(nn.Module):
        def __call__(self, x):
            return x

    config = config_for(corpus, train_steps=1)
    with pytest.raises(tj.InputError, match=r"must have __call__\(self, tokens, segment_ids, dropout_seeds=None"):
        tj.train(config, tmp_path, module=lambda _: WrongNames())
    with pytest.raises(tj.InputError, match=r"Convolution\(padding='SAME'\) is not causal"):
        tj.train(config, tmp_path, module=functools.partial(Convolution, padding="SAME"))
    with pytest.raises(tj.InputError, match=r"auxiliary losses, which loss= drops"):
        tj.train(config, tmp_path, module=Convolution, loss=cross_entropy)
    with mock.patch.object(causality.log, "warning") as warning:
        tj.train(config, tmp_path, module=Convolution, loss=whole_loss)
    assert "see the one before it" in warning.call_args.args[0]
    assert metrics(tmp_path) == [(1, pytest.approx(100))]


def test_a_users_optimizer_sees_each_layer_alone():
    layers = {"kernel": np.arange(12.0).reshape(2, 2, 3), "bias": np.ones((2, 3))}
    params = {"decoder": {"layers": layers}, "layers": {"kernel": np.ones((3, 3))}}
    by_tensor = optax.stateless(lambda updates, _: jax.tree.map(lambda x: x / x.max() * (x.ndim > 1), updates))
    optimizer = per_layer(optax.with_extra_args_support(by_tensor))
    updates, _ = optimizer.update(params, optimizer.init(params), params, value=0, grad=params, value_fn=None)
    expected = {"kernel": layers["kernel"] / np.array([5, 11])[:, None, None], "bias": np.zeros((2, 3))}
    assert_trees_close(updates, params | {"decoder": {"layers": expected}}, rtol=1e-6)


OPTIMIZERS = {
    "no state": optax.sgd(0.5),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 3),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "a random key": optax.chain(optax.add_noise(1e-6, 0.5, 0), optax.adam(0.1)),
    "the loss": optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=1)),
    "a line search": optax.lbfgs(),
    "a partition": optax.contrib.muon(0.1),
}


@slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_resumes_bitwise_on_a_mesh(corpus, tmp_path, name):
    def train(folder, steps):
        config = config_for(corpus, train_steps=steps, mesh_fsdp=2, mesh_tensor=2)
        return tj.train(config, tmp_path / folder, module=Bigram, optimizer=OPTIMIZERS[name])

    train("resumed", 2)
    assert_trees_close(train("resumed", 6).params, train("whole", 6).params, rtol=0)
    assert metrics(tmp_path / "resumed") == metrics(tmp_path / "whole")
    assert not metrics(tmp_path / "whole", "learning_rate")


@slow
def test_a_schedule_gets_the_runs_length_and_an_injected_rate_is_logged(corpus, tmp_path):
    def optimizer(steps):
        return optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, steps))

    for steps in 2, 4:
        tj.train(config_for(corpus, train_steps=steps), tmp_path, module=Bigram, optimizer=optimizer)
    assert [rate for _, rate in metrics(tmp_path, "learning_rate")] == pytest.approx([0.1, 0.05, 0.05, 0.025])


@slow
def test_our_parameters_under_other_maths_are_not_taken_for_ours(corpus, tmp_path, command, monkeypatch):
    def with_gelu(config):
        return tj.DecoderOnly(dataclasses.replace(config, activation="gelu"))

    monkeypatch.setattr(costs, "utilisation", lambda flops_per_second: 0.5)
    base = tj.train(config_for(corpus), tmp_path / "base", module=tj.DecoderOnly)
    assert metrics(tmp_path / "base", "utilisation")
    assert command("generate", tmp_path / "base", "--prompt", "Das", "--max-tokens", 2)[0] == 0

    config = config_for(corpus, train_init_from=str(tmp_path / "base"))
    tuned = tj.train(config, tmp_path / "tuned", module=with_gelu, trainable=lambda path: "feed_forward" in path)
    assert not metrics(tmp_path / "tuned", "utilisation")
    before, after = (traverse_util.flatten_dict(model.params, sep="/") for model in (base, tuned))
    assert all(np.array_equal(before[path], after[path]) != ("feed_forward" in path) for path in before)
    assert_refused(command("generate", tmp_path / "tuned", "--prompt", "Das"), "own module")
    with pytest.raises(tj.InputError, match="it began with no module="):
        tj.train(config_for(corpus, train_steps=8), tmp_path / "base", module=with_gelu)
    with pytest.raises(tj.InputError, match="own module"):
        tj.train(config_for(corpus, train_init_from=str(tmp_path / "tuned")), tmp_path / "next")


@slow
def test_damage_is_still_called_damage(own, tmp_path):
    run = shutil.copytree(own[0], tmp_path / "run")
    shutil.copy(FIXTURES / "format1" / "export" / "params.safetensors", run)
    with pytest.raises(tj.InputError, match=r"params\.safetensors is damaged"):
        tj.load(run, module=Bigram)


@slow
def test_it_trains_in_a_thread_and_inside_a_notebooks_event_loop_and_mesh(own, corpus, tmp_path):
    async def cell():
        with jax.set_mesh(jax.make_mesh((2,), ("mine",))):
            return tj.train(config_for(corpus), tmp_path, **PARTS)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(tj.train, config_for(corpus, train_steps=2), tmp_path, **PARTS).result()
    assert_trees_close(asyncio.run(cell()).params, own[1].params, rtol=0)


def run_script(lines, *arguments):
    prelude = "import logging, pathlib, signal, sys, jax\njax.config.update('jax_num_cpu_devices', 2)\n"
    command = [sys.executable, "-c", prelude + lines, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


@slow
def test_it_leaves_the_process_as_it_was(corpus, tmp_path):
    script = """
import transformer_jax as tj
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    loggers = [(list(log.handlers), log.level) for log in (logging.root, logging.getLogger("transformer_jax"))]
    return {"signals": handlers, "loggers": loggers} | {key: jax.config.values[key] for key in keys}
keys = list(jax.config.values)
before = state()
from tests.training.test_own_parts import PARTS, config_for
tj.train(config_for(pathlib.Path(sys.argv[1])), sys.argv[2], **PARTS)
changed = {key: (before[key], value) for key, value in state().items() if value != before[key]}
assert not changed, changed
"""
    assert finish(run_script(script, corpus, tmp_path)) == ("", "")


@slow
def test_two_hosts_train_together_and_only_the_first_has_callbacks(own, corpus, tmp_path):
    script = """
jax.distributed.initialize(sys.argv[3], 2, int(sys.argv[4]), cluster_detection_method="deactivate")
import transformer_jax as tj
from tests.training.test_own_parts import PARTS, AtStep, Recorder, config_for
config = config_for(pathlib.Path(sys.argv[1]), mesh_fsdp=2, train_steps=8)
try:
    tj.train(config, sys.argv[2], callbacks=[AtStep(1, lambda: 1 / 0)], **PARTS)
except Exception as error:
    print("RESULT", type(error).__name__)
recorder = Recorder()
model = tj.train(config, sys.argv[2], callbacks=[recorder], **PARTS)
print("RESULT", bool(recorder.events), model.params["sharpness"].item())
"""
    address = f"127.0.0.1:{free_port()}"
    both = [run_script(script, corpus, tmp_path, address, host) for host in range(2)]
    try:
        outputs = [finish(process)[0].splitlines() for process in both]
    finally:
        for process in both:
            process.kill()
    first, second = ([line.split()[1:] for line in lines if line.startswith("RESULT")] for lines in outputs)
    sharpness = str(tj.load(tmp_path, module=Bigram).params["sharpness"].item())
    assert first == [["ZeroDivisionError"], ["True", sharpness]]
    assert second == [["InputError"], ["False", sharpness]]
    assert [step for step, _ in metrics(tmp_path)] == list(range(1, 9))


class BagOfWords(nn.Module):
    """A translator that sees the mean of its source sentence, and the last token of its output."""

    config: tj.ModelConfig

    @nn.compact
    def __call__(self, source, target, source_segment_ids, target_segment_ids, dropout_seeds=None):
        table = nn.Embed(self.config.vocab_size, 8)
        paired = target_segment_ids[:, :, None] == source_segment_ids[:, None, :]
        context = paired @ table(source) / jnp.maximum(paired.sum(-1, keepdims=True), 1)
        return table.attend(table(jnp.maximum(target, 0)) + context)


@slow
def test_a_users_translator_is_validated_by_its_own_translations(corpus, tmp_path):
    config = recipe(str(MICRO))
    val = f"{corpus}/val.en,{corpus}/val.de"
    config.data.update(train=f"{corpus}/train.en,{corpus}/train.de", val=val)
    scores = tj.train(config, tmp_path, module=BagOfWords).evaluate(val)
    assert metrics(tmp_path, "val_chrf") == [(6, pytest.approx(scores["chrf"]))] and scores["chrf"] > 0


def test_a_subset_of_the_layers_is_refused_and_an_optimizer_sees_each_one():
    config = load_config("lm_tiny")
    with pytest.raises(tj.InputError, match="picks single layers"):
        record_parts(Parts(trainable=lambda path: "layers_1" in path or "embedding" in path), config)
    stacked = {"layers": {"gate": np.ones(2), "up": {"kernel": np.ones((2, 3, 4))}}}
    assert jax.tree.map(np.shape, per_layer(optax.with_extra_args_support(optax.trace(0.9))).init(stacked).trace) == {
        f"layers_{layer}": {"gate": (), "up": {"kernel": (3, 4)}} for layer in range(2)
    }
