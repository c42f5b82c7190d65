"""The training loop: steps, and between them reports, validation and checkpoints."""

import contextlib
import functools
import logging
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from transformer_jax import cancelling
from transformer_jax.config.draft import flatten
from transformer_jax.data.batches import device_batches
from transformer_jax.errors import InputError
from transformer_jax.parallel import hosts
from transformer_jax.storage import checkpoints
from transformer_jax.storage.run import RunFolder
from transformer_jax.training import costs, selection, skipping
from transformer_jax.training.callbacks import Event, UserCallbacks
from transformer_jax.training.host_memory import release_freed_memory
from transformer_jax.training.job import Job
from transformer_jax.training.profiling import Profiler
from transformer_jax.training.reporting import Console, MetricsFile, TensorBoard
from transformer_jax.training.speed import FinishedStep, Speedometer, StepQueue
from transformer_jax.training.status import RunStatus
from transformer_jax.training.step import TrainState, TrainStep
from transformer_jax.training.stopping import StopRequest, TrainingInterrupted

log = logging.getLogger(__name__)


class TrainingLoop:
    """Takes a job's remaining steps. Every host has one, and all come to the same decisions."""

    def __init__(self, job: Job, run: RunFolder, status: RunStatus, callbacks: UserCallbacks) -> None:
        self._job = job
        self._settings = job.config.train
        self._run = run
        self._status = status
        self._step = status.step  # the last one that was taken
        self._saved = status.saved  # the steps that have a checkpoint, or soon will
        self._validations = status.validations
        self._skipped = list(status.skipped)
        self._is_log_due = False  # a skipped step has nothing to log, so the next one takes its turn
        self._checkpoints = checkpoints.CheckpointWriter(run.checkpoints)
        self._stop = StopRequest(job.mesh)

        self._reporters = [MetricsFile(run), TensorBoard(run)] if hosts.is_leader() else []
        self._callbacks = callbacks
        self._console = Console(job.steps)
        self._unreported = StepQueue()
        self._speedometer = Speedometer()
        self._profiler = Profiler(run)
        self._is_profiling = False  # on the first host, though all of them know
        # The formula describes our own models and loss, with no `trainable=`.
        self._step_flops = costs.step_flops(job.config, job.batches.batch(1)) if job.has_standard_step else None

    def run(self, train_step: TrainStep, state: TrainState) -> None:
        """Trains from `state` to the last step, or until patience runs out. A signal raises TrainingInterrupted."""
        with (
            self._stop.listening(),
            contextlib.closing(self._checkpoints),
            self._run.reports.in_background(),
            contextlib.closing(self._unreported),
            contextlib.closing(self._profiler),
            self._console.open(self._step, show_bar=hosts.is_leader()),
        ):
            self._announce_start()
            self._store_skipped()
            with contextlib.suppress(cancelling.CancelledError):  # a resume makes up the validation that was cut short
                self._make_up_validations(state)
                self._take_steps(train_step, state)
            self._set_profiling(False)
            self._checkpoints.wait()
            self._announce_checkpoints()
            with self._stop.on_failure():
                self._run.reports.flush()
        if signal := self._stop.wait():  # which also sees a signal during the last validation or save
            interruption = TrainingInterrupted(signal, self._step)
            log.info(f"Stopping {interruption.place}. The same command goes on from there.")
            raise interruption

    def _take_steps(self, train_step: TrainStep, state: TrainState) -> None:
        steps = range(self._step + 1, self._job.steps + 1)
        batches = device_batches(self._job.batches, steps, self._job.mesh)
        profiled_steps = self._settings.profiled_steps
        jax.block_until_ready(state)
        release_freed_memory()
        self._speedometer.mark(self._step, time.perf_counter())
        for step, batch in zip(steps, batches, strict=True):
            if self._is_out_of_patience():
                patience = self._settings.patience
                log.info(f"Stopping early at step {self._step}: the last {patience} validation(s) were no better.")
                return
            self._set_profiling(step in profiled_steps)
            with self._profiler.annotation(step):
                state, metrics = train_step(state, batch, np.int32(step))
            self._step = step
            self._unreported.put(step, metrics)
            is_stopping = self._stop.poll()
            self._after_step(step, state, is_stopping)
            if is_stopping:
                return

    def _set_profiling(self, is_wanted: bool) -> None:
        if is_wanted == self._is_profiling:
            return
        for finished in self._unreported.take(leave=0):  # so that the trace holds whole steps, and no others
            self._report(finished)
        with self._speedometer.paused():
            hosts.on_leader(self._profiler.start if is_wanted else self._profiler.close)
        self._is_profiling = is_wanted

    def _after_step(self, step: int, state: TrainState, is_stopping: bool) -> None:
        saves = is_stopping or step == self._job.steps or step % self._settings.checkpoint_every == 0
        validates = not is_stopping and self._job.validates_at(step)
        # Reports run one step behind, so that the devices always have work, unless this step must be known to be sound.
        for finished in self._unreported.take(leave=0 if saves or validates else 1):
            self._report(finished)
        if saves or validates:
            # A user's optimizer may hold an infinity on purpose, as a plateau schedule's best value is at first.
            optimizer_state = state.optimizer if self._job.parts.optimizer is None else None
            if not _all_finite((state.trainable, optimizer_state)):
                raise self._diverged(f"the parameters are not finite at step {step}", step)
        self._announce_checkpoints()

        if saves:  # first, as validation takes long
            self._save(step, state)
        if validates:
            try:
                self._validate(step, self._job.module_params(self._job.stored_params(state), state))
            except cancelling.CancelledError:
                self._save(step, state)
                raise
            self._store_validations()
            is_best = self._validations.best(among=[*self._saved, step]) == step
            if is_best or self._is_out_of_patience():
                self._save(step, state)

    def _report(self, finished: FinishedStep) -> None:
        step = finished.step
        self._is_log_due |= step % self._settings.log_every == 0 or step == self._job.steps
        if finished.is_skipped:
            self._count_skipped(step)
            return
        steps_per_second = self._speedometer.steps_per_second(finished)
        metrics = finished.metrics | {"tokens_per_second": round(steps_per_second * self._job.tokens_per_step)}
        if self._step_flops and (utilisation := costs.utilisation(steps_per_second * self._step_flops)):
            metrics["utilisation"] = utilisation
        if self._skipped:
            metrics["skipped_updates"] = len(self._skipped)

        is_logged = self._is_log_due
        if is_logged:
            self._is_log_due = False
            self._notify(lambda callback: callback.on_step(step, dict(metrics)))
            self._speedometer.mark(step, finished.finished_at)
        with self._stop.on_failure():
            self._console.show_step(step, metrics, steps_per_second, is_logged)

    def _count_skipped(self, step: int) -> None:
        self._skipped.append(step)
        self._store_skipped()
        if skipping.has_diverged(self._skipped):
            steps = ", ".join(map(str, self._skipped[-skipping.MOST_SKIPS :]))
            raise self._diverged(f"the updates of steps {steps} are not finite", step)
        log.warning(f"The update of step {step} is not finite, and is skipped ({len(self._skipped)} so far).")

    def _store_skipped(self) -> None:
        if hosts.is_leader():
            with self._stop.on_failure():
                skipping.write_skipped(self._run, self._skipped)

    def _save(self, step: int, state: TrainState) -> None:
        if step in self._saved:
            return
        self._checkpoints.wait()
        self._announce_checkpoints()  # before this save can delete them
        hosts.on_leader(self._run.lock.check)
        with self._stop.on_failure():
            self._run.reports.flush()  # so that a kill leaves no checkpoint without the reports of its steps
        self._saved = [*self._saved, step]
        if step not in self._skipped:  # whose weights may be too large to train on, though they are finite
            self._saved = selection.steps_to_keep(self._settings, self._saved, self._validations)
        self._checkpoints.save(step, self._job.stored_params(state), state.optimizer, keep=self._saved)

    def _validate(self, step: int, params: PyTree, is_logged: bool = True) -> None:
        job = self._job
        assert job.validator
        release_freed_memory()
        microbatch_slots = job.rows // self._settings.accumulate * job.data.row_length
        with self._speedometer.paused():
            with cancelling.when(self._stop.is_requested):
                scores = job.validator.scores(params, job.mesh, microbatch_slots)
            if step in self._skipped and not math.isfinite(scores["val_loss"]):  # so its batch was not the cause
                raise self._diverged(f"neither the update of step {step} nor its validation loss is finite", step)
            self._validations.scores[step] = scores[self._validations.metric]
            if is_logged:
                self._notify(lambda callback: callback.on_validation(step, dict(scores)))
            with self._stop.on_failure():
                self._console.show_validation(step, scores)

    def _make_up_validations(self, state: TrainState) -> None:
        """Scores the steps that `RunStatus.unscored` lists. `state` is that of the present step."""
        status = self._status
        params = self._job.stored_params(state)
        if status.has_new_validation_set:
            listed = ", ".join(map(str, status.unscored))
            log.info(f"The scores start afresh on this validation set, with the checkpoints of step {listed}.")
        for step in status.unscored:
            if step == self._step:
                self._validate(step, self._job.module_params(params, state), is_logged=not status.is_validation_logged)
            else:
                read = functools.partial(checkpoints.restore, self._run.checkpoints, step, "params", like=params)
                earlier = hosts.on_all(read)
                self._validate(step, self._job.module_params(earlier, state), is_logged=False)
        self._store_validations()  # only now, so that a kill does not make the run forget its earlier best

    def _store_validations(self) -> None:
        if hosts.is_leader() and (self._job.validator or self._run.validations.exists()):
            with self._stop.on_failure():
                self._run.write_validations(self._validations)

    def _is_out_of_patience(self) -> bool:
        return selection.is_out_of_patience(self._settings, self._validations)

    def _announce_start(self) -> None:
        replaced = self._job.parts.replaced_settings
        settings = {key: value for key, value in flatten(self._job.config).items() if key not in replaced}
        self._notify(lambda callback: callback.on_start(self._step, self._job.steps, dict(settings)))
        self._stop.wait()  # a failure this early needs no step and no checkpoint

    def _announce_checkpoints(self) -> None:
        with self._stop.on_failure():
            if step := self._checkpoints.take_completed():
                self._notify(lambda callback: callback.on_checkpoint(step))

    def _notify(self, event: Event) -> None:
        with self._stop.on_failure():
            for reporter in self._reporters:
                event(reporter)
        self._callbacks.notify(event)
        if self._callbacks.failure:
            self._stop.fail(self._callbacks.failure)

    def _diverged(self, sign: str, step: int) -> InputError:
        proven = skipping.proven_steps(self._saved, self._skipped, step)
        return InputError(f"{sign}, so training stopped. {skipping.advice(self._job, self._run, proven)}")


@jax.jit
def _all_finite(arrays: PyTree) -> jax.Array:
    return jnp.isfinite(sum((x * 0.0).sum() for x in jax.tree.leaves(arrays)))  # 0 * infinity is NaN
