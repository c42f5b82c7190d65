"""The training loop, from wherever the run folder stands to its finished model."""

import contextlib
import dataclasses
import logging
import os

import jax
import numpy as np

from transformer_jax.config.request import Request
from transformer_jax.data.masking import masking_for
from transformer_jax.data.stream import device_batches, step_rows
from transformer_jax.errors import InputError, memory_advice
from transformer_jax.storage import native
from transformer_jax.storage.checkpoints import Checkpoints
from transformer_jax.storage.native import Finish
from transformer_jax.storage.run import RunFolder
from transformer_jax.storage.validations import Validations
from transformer_jax.training import costs, hosts, selection
from transformer_jax.training.callback import StepCallback, validation_is_due
from transformer_jax.training.fit import check_fit, check_state_fits
from transformer_jax.training.job import Job, prepare
from transformer_jax.training.reporting import Reporter
from transformer_jax.training.step import Trainer, TrainState
from transformer_jax.training.tuning import compile_tuned

log = logging.getLogger(__name__)

MEMORY_ADVICE = (
    "These give the same model in less: a higher train.accumulate, model.remat=full, or mesh.fsdp over more devices. "
    "`transformer-jax plan` tries them."
)


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a run stands as a job begins."""

    saved: list[int]  # the steps that have a checkpoint
    finish: Finish | None
    validations: Validations
    owes_validation: bool  # of the last checkpoint, or of step 0

    @property
    def step(self) -> int:
        return max(self.saved, default=0)


def train(request: Request, workdir: str | os.PathLike) -> int:
    """Trains, or goes on training, in a run folder. Returns 0 when finished, or the signal that stopped it early."""
    run = RunFolder(workdir)
    with contextlib.ExitStack() as stack, memory_advice(MEMORY_ADVICE):

        def lock_and_prepare() -> Job:
            if hosts.is_leader():
                stack.enter_context(run.locked())
            return prepare(request, run, may_begin=hosts.is_leader())

        job = hosts.leader_first(lock_and_prepare)
        progress = _read_progress(job, run)
        hosts.require_same("settings or view of the run folder", (job.config.train, dict(job.mesh.shape), progress))
        finish = progress.finish
        has_ended = progress.step >= job.steps or selection.is_out_of_patience(job.config.train, progress.validations)
        if finish and (finish.step >= job.steps or (finish.step == progress.step and has_ended)):
            hosts.on_leader(lambda: _revise_finished(job, run, finish))
            return 0
        if finish and not progress.saved:
            raise InputError(f"{run.name} holds a finished model but no checkpoint to go on from: use train.init_from")

        selection.check_average(job, run, progress.step, progress.step if has_ended else job.steps)
        if has_ended and not progress.owes_validation:
            log.info(f"{run.name} has already trained for {progress.step:,} steps.")
            _store_settings(job, run, progress)
        elif stopped_by := _run_steps(job, run, progress):
            return stopped_by
        hosts.on_leader(lambda: selection.finish_run(job, run, run.steps()[-1]))
    return 0


def _read_progress(job: Job, run: RunFolder) -> Progress:
    saved = run.steps()
    step = max(saved, default=0)
    is_validated = step > 0 and any(record["step"] == step and "val_loss" in record for record in run.read_metrics())
    owes_validation = validation_is_due(job, step) and not is_validated
    return Progress(saved, run.last_finish(), selection.comparable_validations(job, run, step), owes_validation)


def _revise_finished(job: Job, run: RunFolder, finish: Finish) -> None:
    """With no step left to take, new `decode` settings and another `train.average` still apply."""
    if "train.average" in job.chosen and job.config.train.average != finish.average:
        selection.check_average(job, run, finish.step, finish.step)
        selection.finish_run(job, run, finish.step)
    if job.description.decode != native.read_description(run.path).decode:
        log.info(f"{run.name} now has the new decode settings.")
    run.update(job.description)
    advice = "Raise train.steps to go on." if finish.step >= job.steps else "Raise train.patience to go on."
    log.info(f"{run.name} has already trained for {finish.step:,} steps. {advice}")


def _store_settings(job: Job, run: RunFolder, progress: Progress) -> None:
    if hosts.is_leader():
        run.update(job.description)
        if job.validator or run.validations.exists():
            run.write_validations(progress.validations)


def _run_steps(job: Job, run: RunFolder, progress: Progress) -> int:
    dataset, settings, mesh, done = job.dataset, job.config.train, job.mesh, progress.step
    check_fit(job.config, mesh, job.rows, (dataset.packing.width, dataset.packing.source_width), resuming=done > 0)
    _describe(job, done)

    def rows_of(step: int) -> np.ndarray:
        return step_rows(settings.seed, step, job.rows, len(dataset))

    trainer = Trainer(job.config, job.steps, mesh, masking_for(job.config.model, dataset.tokenizer, settings.mask_rate))
    check_state_fits(trainer.abstract_state)
    example = dataset.batch(rows_of(1))
    update = compile_tuned(trainer, example, dataset, run)
    step_tokens = job.rows * dataset.packing.width * dataset.fill
    reporter = Reporter(run, done, job.steps, step_tokens, costs.step_flops(job.config, example), hosts.is_leader())
    checkpoints = Checkpoints(run.checkpoints)
    callback = StepCallback(job, run, reporter, checkpoints, progress.saved, progress.validations)
    stop = hosts.StopRequest(mesh)
    with stop.listening(), contextlib.closing(checkpoints):
        if done:
            state = TrainState(*checkpoints.restore(done, *trainer.abstract_state))
        else:
            state = trainer.initial_state(job.initial_params)
        _store_settings(job, run, progress)
        with reporter.open():
            if progress.owes_validation:
                callback.validate(done, state)
            steps = range(done + 1, job.steps + 1)
            stopped_by = 0
            for step, batch in zip(steps, device_batches(dataset, map(rows_of, steps), mesh), strict=True):
                if callback.is_out_of_patience:
                    log.info(
                        f"Stopping early at step {done}: the last {settings.patience} validation(s) were no better."
                    )
                    break
                state, metrics = update(state, batch, np.int32(step))
                stopped_by = stop.poll()
                callback.after_step(step, state, metrics, stopping=bool(stopped_by))
                done = step
                if stopped_by:
                    break
    if stopped_by := stopped_by or stop.final():  # one may have come during the last validation or save
        log.info(f"Stopping at step {done}, with a checkpoint. The same command goes on from there.")
    return stopped_by


def _describe(job: Job, done: int) -> None:
    model = job.config.model
    axes = ", ".join(f"{axis} {size}" for axis, size in job.mesh.shape.items() if size > 1)
    log.info(
        f"Model: {model.kind}, {costs.parameter_count(model):,} parameters, {model.compute_dtype} products, "
        f"on {job.mesh.size} x {jax.devices()[0].device_kind}{axes and f' ({axes})'}."
    )
    log.info(
        f"Training for {job.steps:,} steps of {job.rows} rows ({job.steps * job.rows / len(job.dataset):.1f} epochs)"
        + (f", resuming after step {done:,}" if done else "")
        + ("." if job.validator else ", with no validation: data.val is empty.")
    )
