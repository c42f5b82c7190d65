"""The count of updates that were skipped because they were not finite, and when there have been too many."""

import json
from collections.abc import Sequence

from transformer_jax.errors import InputError
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.saved import reading
from transformer_jax.training.job import Job

MOST_SKIPS = 3  # this many within WINDOW steps stop a run
WINDOW = 100


def has_diverged(skipped: Sequence[int]) -> bool:
    """Whether the last of these steps, which are in order, is one too many."""
    return len(skipped) >= MOST_SKIPS and skipped[-1] - skipped[-MOST_SKIPS] < WINDOW


def proven_steps(saved: Sequence[int], skipped: Sequence[int], present_step: int) -> list[int]:
    """The `saved` steps after which there was a finite update. Later weights may be why updates are not finite."""
    last_finite = present_step
    while last_finite in skipped:
        last_finite -= 1
    return [step for step in saved if step < last_finite]


def advice(job: Job, run: RunFolder, proven: Sequence[int]) -> str:
    """What to do about a run that has diverged. `proven` is the result of `proven_steps`."""
    remedies = "A lower optimizer.learning_rate, a longer optimizer.warmup or optimizer.clip=1"
    if job.parts.optimizer is not None:
        remedies = "A lower learning rate, a warm-up or optax.clip_by_global_norm"
    branch = f", with train.branch_from={run.name}@{proven[-1]} to go on from that checkpoint" if proven else ""
    return f"{remedies} may help, in a new --workdir{branch}."


def check_last_step(job: Job, run: RunFolder) -> None:
    """Refuses to finish a run on a skipped step, unless its weights have passed a validation."""
    saved = run.steps()
    step = saved[-1]
    skipped = read_skipped(run, step)
    if step in skipped and not run.has_logged_validation(step):
        raise InputError(
            f"the update of the last step, {step}, is not finite, so the run may have diverged, and is not finished. "
            f"If its batch was the cause, train.steps={step + 1} goes on. "
            + advice(job, run, proven_steps(saved, skipped, step))
        )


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
