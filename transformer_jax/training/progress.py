"""Where a run stands as a job begins, and so what the job has to do."""

import dataclasses
import logging

from transformer_jax.errors import InputError
from transformer_jax.storage import checkpoints
from transformer_jax.storage.native import Finish
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.validations import Validations
from transformer_jax.training.callback import validation_is_due
from transformer_jax.training.job import Job
from transformer_jax.training.selection import is_out_of_patience

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Progress:
    saved: list[int]  # the steps that have a checkpoint
    finish: Finish | None
    validations: Validations  # on the job's validation set
    unscored: list[int]  # the steps to validate before any more training
    is_new_set: bool  # whether the run's scores so far, if any, are on another validation set or an unknown one
    is_reported: bool  # whether metrics.jsonl has a validation of the last checkpoint

    @property
    def step(self) -> int:
        return max(self.saved, default=0)

    def has_ended(self, job: Job) -> bool:
        """Whether there is no step left to take."""
        return self.step >= job.steps or is_out_of_patience(job.config.train, self.validations)

    def is_finished(self, job: Job) -> bool:
        """Whether the folder's model comes from as much training as the job asks for."""
        if self.finish is None:
            return False
        return self.finish.step >= job.steps or (self.finish.step == self.step and self.has_ended(job))

    def needs_new_scores(self) -> bool:
        """For a finished run. One of an older format that was validated has no record of on what, and is left alone."""
        assert self.finish
        is_older_and_validated = self.finish.average is None and self.is_reported
        return self.is_new_set and self.finish.step == self.step and not is_older_and_validated


def read_progress(job: Job, run: RunFolder) -> Progress:
    saved = run.steps()
    step = max(saved, default=0)
    finish = run.last_finish()
    is_reported = step > 0 and any(record["step"] == step and "val_loss" in record for record in run.read_metrics())
    if not job.validator:
        return Progress(saved, finish, Validations(), [], False, is_reported)

    stored = run.read_validations(step) if step else Validations()
    is_comparable = stored.validation_set == job.validator.identity
    validations = stored if is_comparable else Validations(job.validator.identity, job.validator.metric)
    is_new_set = step > 0 and not is_comparable
    if is_new_set:  # the scores start afresh, but what was best or was shipped stays in the running
        candidates = {step, stored.best(among=saved), finish and finish.step}
        unscored = [saved_step for saved_step in saved if saved_step in candidates]
    else:
        was_cut_short = validation_is_due(job, step) and not (step in validations.scores and is_reported)
        unscored = [step] if was_cut_short else []
    return Progress(saved, finish, validations, unscored, is_new_set, is_reported)


def set_aside_damaged(run: RunFolder) -> None:
    """Leaves a checkpoint that opens as the run's last."""
    saved = run.steps()
    intact = next((step for step in reversed(saved) if checkpoints.opens(run.checkpoints, step)), None)
    if saved and intact is None:
        raise InputError(f"every checkpoint in {run.checkpoints} is damaged, so the run cannot go on")
    for step in saved:
        if intact and step > intact:
            aside = checkpoints.set_aside(run.checkpoints, step)
            log.warning(f"The checkpoint of step {step} is damaged, and is now {aside}. Going back to step {intact}.")
