"""The time of the very step that `train` runs."""

import dataclasses
import time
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
from transformer_jax.training.fit import MEMORY_ADVICE, check_fit
from transformer_jax.training.parts import Parts, make_trainer, training_task
from transformer_jax.training.step import Trainer
from transformer_jax.training.tuning import tuner_for

SCHEDULE_STEPS = 10_000


def trainer_for(config: Config, batch: Batch, mesh: Mesh) -> Trainer:
    check_fit(config, mesh, len(batch.labels), (config.max_length, 0))
    task = training_task(config, synthetic.NumberTokenizer(config.model.vocab_size))
    return make_trainer(config, task, config.train.steps or SCHEDULE_STEPS, mesh, Parts())


def run(
    config: Config, sentence_tokens: int = synthetic.SENTENCE_TOKENS, profile: str | None = None
) -> list[dict[str, Any]]:
    mesh = make_mesh(**dataclasses.asdict(config.mesh))
    on_host = synthetic.training_batch(config, sentence_tokens)
    model, trainer, tuner = config.model, trainer_for(config, on_host, mesh), tuner_for(config, on_host)
    batch = sharding.put(on_host, jax.tree.map(lambda _: NamedSharding(mesh, sharding.ROWS), on_host))
    with memory_advice(MEMORY_ADVICE):
        began = time.perf_counter()
        update = trainer.compile(batch, tuner)
        compile_seconds, state = time.perf_counter() - began, trainer.initial_state()
        state, first = update(state, batch, np.int32(1))

        def steps(count: int) -> None:
            nonlocal state
            for step in range(1, count + 1):
                state, _ = update(state, batch, np.int32(step))
            jax.block_until_ready(state)

        # Every host must take the same number of steps.
        trial_ms = hosts.total(np.array(median_ms(lambda: steps(1), repeats=1, sample_seconds=0))) / jax.process_count()
        count = int(np.clip(1000 / trial_ms, 1, 20))
        ms = median_ms(lambda: steps(count), sample_seconds=0) / count
        if profile:
            with jax.profiler.trace(profile):
                steps(3)
    share = costs.utilisation(costs.step_flops(config, on_host) / ms * 1e3)
    return [
        {
            "device": f"{mesh.size} x {jax.devices()[0].device_kind}",
            "dtype": str(model.compute_dtype),
            "attention": ", ".join(tuner.kernels("attention")) or "xla",
            "row_kernels": "pallas" in (*tuner.kernels("norm"), *tuner.kernels("loss")),
            "batch": "{} x {}".format(*on_host.labels.shape),
            "first_loss": float(first.loss),
            "first_gradient_norm": float(first.gradient_norm),
            "compile_s": compile_seconds,
            "step_ms": ms,
            "tokens_per_second": round(on_host.labels.size / ms * 1e3),
            "utilisation": share,
            "peak_memory_mib": costs.peak_memory() >> 20,
        }
    ]
