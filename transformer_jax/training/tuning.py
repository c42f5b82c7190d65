"""A job's kernels: tuned on its own batches, and recorded in its run folder."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from transformer_jax import files
from transformer_jax.config.schema import Config
from transformer_jax.data.dataset import Batch, Dataset
from transformer_jax.kernels.tuning import Rows, Tuner
from transformer_jax.parallel import hosts
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.step import Trainer, Update

CRASHES = ".kernel-crashes"


def tuner_for(config: Config, batch: Batch, most_segments: int | None = None, **options: Any) -> Tuner:
    """The tuner of a step on batches like this one. `options` go to `Tuner`."""
    targets = np.asarray(batch.inputs["target_segment_ids" if "source" in batch.inputs else "segment_ids"])
    sources = np.asarray(batch.inputs.get("source_segment_ids", targets))
    return Tuner(
        gradients=True,
        tune=config.kernels.tune,
        repeatable=config.kernels.repeatable,
        rows=Rows(targets, sources, most_segments or int(targets.max())),
        all_hosts=True,
        **options,
    )


def compile_tuned(trainer: Trainer, example: Batch, dataset: Dataset, run: RunFolder) -> Update:
    """The update, with the kernels that the run has used on this chip and JAX, or else the fastest."""
    path, recorded = run.kernels, None
    with contextlib.suppress(FileNotFoundError, ValueError):  # without a record, the kernels are timed again
        recorded = json.loads(path.read_bytes())
    most_segments = int(np.diff(dataset.packing.row_starts).max())
    crash_folder = Path(run.path, CRASHES) if files.is_local(run.path) else None  # a bucket has no locks
    tuner = tuner_for(trainer.config, example, most_segments, recorded=recorded, crash_folder=crash_folder)
    update = trainer.compile(example, tuner)
    if hosts.is_leader() and tuner.decisions:
        files.write(path, json.dumps(tuner.record(), indent=2).encode() + b"\n")
    return update
