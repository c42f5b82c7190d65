"""A job's kernels: tuned on its own batches, and recorded in its run folder."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from transformer_jax import files
from transformer_jax.config.schema import Config
from transformer_jax.data.batches import Batch
from transformer_jax.kernels.tuning import Rows, Tuner
from transformer_jax.parallel import hosts
from transformer_jax.storage.run import RunFolder
from transformer_jax.tasks import task_class
from transformer_jax.training.job import Job
from transformer_jax.training.step import Trainer, TrainStep

CRASHES = ".kernel-crashes"


def tuner_for(config: Config, batch: Batch, most_segments: int | None = None, **options: Any) -> Tuner:
    """The tuner of a step on batches like this one. `options` go to `Tuner`."""
    source_ids, target_ids = map(np.asarray, task_class(config.model).segment_ids(batch))
    return Tuner(
        gradients=True,
        tune=config.kernels.tune,
        repeatable=config.kernels.repeatable,
        rows=Rows(target_ids, source_ids, most_segments or int(target_ids.max())),
        all_hosts=True,
        **options,
    )


def compile_tuned(trainer: Trainer, job: Job, run: RunFolder) -> TrainStep:
    """The training step, with the kernels that the run has used on this chip and JAX, or else the fastest."""
    try:
        recorded = json.loads(run.kernels.read_bytes())
    except (FileNotFoundError, ValueError):  # the kernels are then timed again
        recorded = None
    crash_folder = Path(run.path, CRASHES) if files.is_local(run.path) else None  # a bucket has no locks
    example = job.batches.batch(1)
    tuner = tuner_for(job.config, example, job.data.most_segments, recorded=recorded, crash_folder=crash_folder)
    train_step = trainer.compile(example, tuner)
    if hosts.is_leader() and tuner.decisions:
        files.write(run.kernels, json.dumps(tuner.record(), indent=2).encode() + b"\n")
    return train_step
