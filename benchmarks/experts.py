"""A mixture of 8 experts with 2 active, beside the dense model of equal active size: a step's time, or their losses.

    python benchmarks/experts.py time                    # whole training steps at width 512, on random tokens
    python benchmarks/experts.py train TRAIN VAL         # `lm_tiny` on equal tokens of a text

Further settings go to both models: `--set optimizer.name=muon --set train.steps=300`.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import transformer_jax as tj
from transformer_jax.config import load_config, recipe
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tools import synthetic
from transformer_jax.tools.benchmark.train import trainer_for
from transformer_jax.training.costs import parameter_count

EXPERTS = 8
ACTIVE = 2
# The `llama` recipe at width 512. The small vocabulary leaves most of the work to the layers.
TIMED = {
    "model.width": 512,
    "model.heads": 8,
    "model.ff_width": 2048,
    "model.decoder_layers": 4,
    "model.vocab_size": 8192,
    "model.max_length": 512,
    "train.batch_tokens": 8192,
}


def both_models(name, settings):
    """The settings of the dense model, and of the mixture whose active experts together have its `ff_width`."""
    ff_width = load_config(name, settings).model.ff_width
    mixture = {"model.experts": EXPERTS, "model.experts_per_token": ACTIVE, "model.ff_width": ff_width // ACTIVE}
    return {"dense": settings, "experts": settings | mixture}


class Stepper:
    """One model's compiled step, with the times that it has taken."""

    def __init__(self, config):
        self.parameters = parameter_count(config.model)
        self.seconds = []
        self.cpu_seconds = []
        self._batch = synthetic.training_batch(config)
        trainer = trainer_for(config, self._batch, make_mesh(devices=jax.devices()[:1]))
        self._update = trainer.compile(self._batch)
        self._state = trainer.initial_state()

    def step(self, number):
        began = time.perf_counter()
        cpu_began = time.process_time()
        self._state, _ = jax.block_until_ready(self._update(self._state, self._batch, np.int32(number)))
        self.seconds.append(time.perf_counter() - began)
        self.cpu_seconds.append(time.process_time() - cpu_began)


def time_steps(settings, steps):
    models = both_models("llama", TIMED | settings)
    steppers = {name: Stepper(load_config("llama", own)) for name, own in models.items()}
    for number in range(1, steps + 2):  # in turn, so that both meet the same load. The first step warms up.
        for stepper in steppers.values():
            stepper.step(number)

    medians = {}
    for name, stepper in steppers.items():
        medians[name] = np.array([statistics.median(stepper.seconds[1:]), statistics.median(stepper.cpu_seconds[1:])])
        seconds, cpu_seconds = medians[name]
        print(f"{name:8}{stepper.parameters / 1e6:6.1f} M parameters {seconds:7.2f} s ({cpu_seconds:.2f} s of CPU)")
    print("experts / dense: {:.2f}x ({:.2f}x of CPU)".format(*medians["experts"] / medians["dense"]))


def train_both(settings):
    for name, own in both_models("lm_tiny", settings).items():
        config = recipe("lm_tiny")
        with config.ignore_type():
            config.update_from_flattened_dict(own)
        with tempfile.TemporaryDirectory() as folder:
            model = tj.train(config, folder)
            last = {}
            for line in (Path(folder) / "metrics.jsonl").read_text().splitlines():
                last |= json.loads(line)
        report = f"{name:8}{parameter_count(model.config) / 1e6:6.2f} M parameters  step {last['step']}"
        report += f"  validation loss {last['val_loss']:.3f}"
        if "expert_load_max" in last:
            report += f"  load {last['expert_load_min']:.2f} to {last['expert_load_max']:.2f}"
        print(report)


def setting(text):
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("time")
    timing.add_argument("--steps", type=int, default=5)
    training = commands.add_parser("train")
    training.add_argument("train")
    training.add_argument("val", help="a corpus, or the share of TRAIN that is held out")
    for command in timing, training:
        command.add_argument("--set", type=setting, action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.command == "time":
        time_steps(dict(arguments.set), arguments.steps)
    else:
        train_both(dict([("data.train", arguments.train), setting(f"data.val={arguments.val}"), *arguments.set]))


if __name__ == "__main__":
    main()
