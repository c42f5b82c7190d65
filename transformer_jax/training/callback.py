"""What happens between training steps: reports, validation and checkpoints."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from transformer_jax.errors import InputError
from transformer_jax.parallel import hosts
from transformer_jax.storage.checkpoints import Checkpoints
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.validations import Validations
from transformer_jax.training.job import Job
from transformer_jax.training.reporting import Reporter
from transformer_jax.training.selection import is_out_of_patience, steps_to_keep
from transformer_jax.training.step import Metrics, TrainState


def validation_is_due(job: Job, step: int) -> bool:
    """Step 0 is worth validating only where it is a trained model, in fine-tuning."""
    settings = job.config.train
    is_due = step == job.steps or step % settings.eval_every == 0 if step else bool(settings.init_from)
    return is_due and job.validator is not None


@dataclasses.dataclass
class StepCallback:
    """Every host has one, and all come to the same decisions."""

    job: Job
    run: RunFolder
    reporter: Reporter
    checkpoints: Checkpoints
    stop: hosts.StopRequest
    saved: list[int]  # the steps that have a checkpoint, or soon will
    validations: Validations
    unread: list[tuple[int, Metrics]] = dataclasses.field(default_factory=list)

    @property
    def is_out_of_patience(self) -> bool:
        return is_out_of_patience(self.job.config.train, self.validations)

    def after_step(self, step: int, state: TrainState, metrics: Metrics, stopping: bool) -> None:
        saves = stopping or step == self.job.steps or step % self.job.config.train.checkpoint_every == 0
        validates = not stopping and validation_is_due(self.job, step)
        self.unread.append((step, metrics))
        self._read_metrics(leave=0 if saves or validates else 1)  # one step behind, so the devices never wait
        if (saves or validates) and not _all_finite(state):
            raise _diverged("parameters are", step)
        with self.stop.on_failure():
            self.checkpoints.raise_failure()
        if saves:  # first, as validation takes long
            self.save(step, state)
        if validates:
            self.validate(step, state)
            self.store_validations()
            if self.is_out_of_patience or self.validations.best(among=[*self.saved, step]) == step:
                self.save(step, state)

    def save(self, step: int, state: TrainState) -> None:
        if step not in self.saved:
            self.saved = steps_to_keep(self.job.config.train, [*self.saved, step], self.validations)
            self.checkpoints.save(step, *state, keep=self.saved)

    def validate(self, step: int, state: TrainState, record: bool = True) -> None:
        job = self.job
        assert job.validator
        microbatch_tokens = job.rows // job.config.train.accumulate * job.dataset.packing.width
        with self.reporter.paused():
            scores = job.validator.scores(state.params, job.config, job.mesh, microbatch_tokens)
            self.validations.scores[step] = scores[self.validations.metric]
            with self.stop.on_failure():
                self.reporter.validation(step, scores, record)

    def store_validations(self) -> None:
        if hosts.is_leader() and (self.job.validator or self.run.validations.exists()):
            with self.stop.on_failure():
                self.run.write_validations(self.validations)

    def _read_metrics(self, leave: int) -> None:
        while len(self.unread) > leave:
            step, metrics = jax.device_get(self.unread.pop(0))
            if not math.isfinite(metrics.loss + metrics.gradient_norm):
                raise _diverged("loss or its gradient is", step)
            record = step % self.job.config.train.log_every == 0 or step == self.job.steps
            with self.stop.on_failure():
                self.reporter.step(step, metrics, record=record)


@jax.jit
def _all_finite(state: TrainState) -> jax.Array:
    return jnp.isfinite(sum((x * 0.0).sum() for x in jax.tree.leaves(state)))


def _diverged(what: str, step: int) -> InputError:
    return InputError(
        f"the {what} not finite at step {step}, so training stopped; the checkpoints are from before it. "
        "A lower optimizer.learning_rate, a longer optimizer.warmup or optimizer.clip=1 may help, in a new --workdir."
    )
