"""Where a run stands as a job begins, and so what the job has to do."""

import dataclasses

from transformer_jax.storage.native import Finish
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.validations import Validations
from transformer_jax.training.job import Job
from transformer_jax.training.selection import is_out_of_patience
from transformer_jax.training.skipping import read_skipped


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunStatus:
    """What a run folder holds, as it concerns one job."""

    saved: list[int]  # the steps that have a checkpoint
    finish: Finish | None  # how the folder's model was made, if it has one
    is_validation_logged: bool  # whether metrics.jsonl has a validation of the last checkpoint
    skipped: list[int]  # the steps up to the last checkpoint whose updates were not finite
    validations: Validations = dataclasses.field(default_factory=Validations)  # on the job's validation set
    unscored: list[int] = dataclasses.field(default_factory=list)  # the steps to validate before any more training
    has_new_validation_set: bool = False  # whether the run so far was scored on another one, or on none

    @property
    def step(self) -> int:
        """That of the last checkpoint, or 0."""
        return max(self.saved, default=0)

    def has_ended(self, job: Job) -> bool:
        """Whether there is no step left to take."""
        return self.step >= job.steps or is_out_of_patience(job.config.train, self.validations)

    def has_work_left(self, job: Job) -> bool:
        """Whether there is a step to take or a validation to make up."""
        return not self.has_ended(job) or bool(self.unscored)

    def last_step(self, job: Job) -> int:
        """The step at which the run will end, unless its patience runs out before."""
        return self.step if self.has_ended(job) else job.steps

    def is_finished(self, job: Job) -> bool:
        """Whether the folder's model comes from as much training as the job asks for."""
        if self.finish is None:
            return False
        if self.finish.step >= job.steps:
            return True
        return self.finish.step == self.step and self.has_ended(job)

    def needs_new_scores(self) -> bool:
        """Whether a finished run must be validated again, to choose its model on the job's validation set."""
        assert self.finish
        is_older_format = self.finish.average is None
        if is_older_format and self.is_validation_logged:  # it did not record its set, which may well be this one
            return False
        return self.has_new_validation_set and self.finish.step == self.step


def read_status(job: Job, run: RunFolder) -> RunStatus:
    saved = run.steps()
    step = max(saved, default=0)
    finish = run.last_finish()
    is_logged = step > 0 and run.has_logged_validation(step)
    status = RunStatus(saved=saved, finish=finish, is_validation_logged=is_logged, skipped=read_skipped(run, step))
    if not job.validator:
        return status

    no_scores = Validations(job.validator.identity, job.validator.metric)
    stored = run.read_validations(step) if step else no_scores
    if stored.validation_set == job.validator.identity:
        is_missing = job.validates_at(step) and not (step in stored.scores and is_logged)
        return dataclasses.replace(status, validations=stored, unscored=[step] if is_missing else [])

    # The scores start afresh. The best checkpoint so far and that of the finished model can still be chosen.
    candidates = {step, stored.best(among=saved), finish.step if finish else None}
    unscored = [saved_step for saved_step in saved if saved_step in candidates]
    return dataclasses.replace(status, validations=no_scores, unscored=unscored, has_new_validation_set=True)
