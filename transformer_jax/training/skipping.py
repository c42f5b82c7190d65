"""The count of updates that were skipped because they were not finite, and when there have been too many."""

import json
from collections.abc import Sequence

from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.saved import reading

MOST_SKIPS = 3  # this many within WINDOW steps stop a run
WINDOW = 100


def has_diverged(skipped: Sequence[int]) -> bool:
    """Whether the last of these steps, which are in order, is one too many."""
    return len(skipped) >= MOST_SKIPS and skipped[-1] - skipped[-MOST_SKIPS] < WINDOW


def read_skipped(run: RunFolder, up_to: int) -> list[int]:
    """The skipped steps up to a checkpoint's. A killed job's later steps will be taken again."""
    if not run.skipped.exists():
        return []
    with reading(run.skipped):
        return [step for step in json.loads(run.skipped.read_bytes()) if step <= up_to]


def write_skipped(run: RunFolder, skipped: Sequence[int]) -> None:
    """Stores the skipped steps. A run that never had one has no such file."""
    if skipped:
        run.reports.write(run.skipped, json.dumps(list(skipped)).encode() + b"\n")
    elif run.skipped.exists():
        run.skipped.unlink()
