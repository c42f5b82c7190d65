"""The time of the very step that `train` runs."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from transformer_jax.config.schema import Config
from transformer_jax.data.batches import Batch
from transformer_jax.errors import memory_advice
from transformer_jax.parallel import hosts, sharding
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.timing import median_ms
from transformer_jax.tools import synthetic
from transformer_jax.training import costs
from transformer_jax.training.fit import MEMORY_ADVICE, check_fit, device_bytes, with_scan_where_needed
from transformer_jax.training.parts import Parts, make_trainer, training_task
from transformer_jax.training.step import Trainer
from transformer_jax.training.tuning import tuner_for

SCHEDULE_STEPS = 10_000  # the schedule's length for a config that counts epochs
SAMPLE_MS = 1000
MOST_STEPS_PER_SAMPLE = 20
PROFILED_STEPS = 3


def trainer_for(config: Config, batch: Batch, mesh: Mesh) -> Trainer:
    """Returns the trainer that `train` would build for this config, with no corpus and no real tokenizer."""
    check_fit(config, mesh, len(batch.labels), (config.max_length, 0))
    task = training_task(config, synthetic.NumberTokenizer(config.model.vocab_size))
    return make_trainer(config, task, config.train.steps or SCHEDULE_STEPS, mesh, Parts())


def run(
    config: Config, sentence_tokens: int = synthetic.SENTENCE_TOKENS, profile: str | None = None
) -> list[dict[str, Any]]:
    """Returns one row of figures. `sentence_tokens` is a sentence's mean length, and `profile` a folder for a trace."""
    mesh = make_mesh(**dataclasses.asdict(config.mesh))
    config = with_scan_where_needed(config, mesh, device_bytes())
    host_batch = synthetic.training_batch(config, sentence_tokens)
    trainer = trainer_for(config, host_batch, mesh)
    tuner = tuner_for(config, host_batch)
    batch = sharding.put(host_batch, jax.tree.map(lambda _: NamedSharding(mesh, sharding.ROWS), host_batch))

    with memory_advice(MEMORY_ADVICE):
        began = time.perf_counter()
        update = trainer.compile(batch, tuner)
        compile_seconds = time.perf_counter() - began
        state, first = update(trainer.initial_state(), batch, np.int32(1))

        def take_steps(count: int) -> None:
            nonlocal state
            for step in range(1, count + 1):
                state, _ = update(state, batch, np.int32(step))
            jax.block_until_ready(state)

        ms = _step_ms(take_steps)
        if profile:
            with jax.profiler.trace(profile):
                take_steps(PROFILED_STEPS)

    return [
        {
            "device": f"{mesh.size} x {jax.devices()[0].device_kind}",
            "dtype": str(config.model.compute_dtype),
            "attention": ", ".join(tuner.kernels("attention")) or "xla",
            "row_kernels": "pallas" in (*tuner.kernels("norm"), *tuner.kernels("loss")),
            "batch": "{} x {}".format(*host_batch.labels.shape),
            "first_loss": float(first.loss),
            "first_gradient_norm": float(first.gradient_norm),
            "compile_s": compile_seconds,
            "step_ms": ms,
            "tokens_per_second": round(host_batch.labels.size / ms * 1e3),
            "utilisation": costs.utilisation(costs.step_flops(config, host_batch) / ms * 1e3),
            "peak_memory_mib": costs.peak_memory() >> 20,
        }
    ]


def _step_ms(take_steps: Callable[[int], None]) -> float:
    """Times samples of several steps. Every host must take as many, so they agree on the count first."""
    trial_ms = median_ms(lambda: take_steps(1), repeats=1, sample_seconds=0)
    mean_trial_ms = hosts.total(np.array(trial_ms)) / jax.process_count()
    count = int(np.clip(SAMPLE_MS / mean_trial_ms, 1, MOST_STEPS_PER_SAMPLE))
    return median_ms(lambda: take_steps(count), sample_seconds=0) / count
