"""The training loop, from wherever the run folder stands to its finished model."""

import contextlib
import logging
import os

import jax
import numpy as np

from transformer_jax.config.draft import ConfigDraft
from transformer_jax.data.masking import masking_for
from transformer_jax.data.stream import device_batches, step_rows
from transformer_jax.errors import InputError, memory_advice
from transformer_jax.parallel import hosts
from transformer_jax.storage.checkpoints import Checkpoints
from transformer_jax.storage.run import RunFolder
from transformer_jax.training import costs, selection
from transformer_jax.training.callback import StepCallback
from transformer_jax.training.fit import check_fit, check_state_fits
from transformer_jax.training.job import Job, prepare
from transformer_jax.training.progress import Progress, read_progress, set_aside_damaged
from transformer_jax.training.reporting import Reporter
from transformer_jax.training.step import Trainer, TrainState
from transformer_jax.training.tuning import compile_tuned

log = logging.getLogger(__name__)

MEMORY_ADVICE = (
    "These give the same model in less: a higher train.accumulate, model.remat=full, or mesh.fsdp over more devices. "
    "`transformer-jax plan` tries them."
)


def train(draft: ConfigDraft, workdir: str | os.PathLike) -> int:
    """Trains, or goes on training, in a run folder. Returns 0 when finished, or the signal that stopped it early."""
    run = RunFolder(workdir)
    with contextlib.ExitStack() as stack, memory_advice(MEMORY_ADVICE):

        def lock_and_prepare() -> Job:
            if hosts.is_leader():
                stack.enter_context(run.locked())
            return prepare(draft, run, may_begin=hosts.is_leader())

        job = hosts.leader_first(lock_and_prepare)
        progress = _agreed_progress(job, run)
        if (finish := progress.finish) and progress.is_finished(job):
            if progress.needs_new_scores() and (stopped_by := _run_steps(job, run, progress)):
                return stopped_by
            hosts.on_leader(lambda: selection.revise_finished(job, run, finish))
            return 0
        if finish and not progress.saved:
            raise InputError(f"{run.name} holds a finished model but no checkpoint to go on from: use train.init_from")

        hosts.on_leader(lambda: set_aside_damaged(run))
        progress = _agreed_progress(job, run)
        selection.check_average(job, run, progress.step, progress.step if progress.has_ended(job) else job.steps)
        if progress.has_ended(job) and not progress.unscored:
            log.info(f"{run.name} has already trained for {progress.step:,} steps.")
            hosts.on_leader(lambda: run.update(job.description))
        elif stopped_by := _run_steps(job, run, progress):
            return stopped_by
        hosts.on_leader(lambda: selection.finish_run(job, run, run.steps()[-1]))
    return 0


def _agreed_progress(job: Job, run: RunFolder) -> Progress:
    progress = read_progress(job, run)
    hosts.require_same("settings or view of the run folder", (job.config.train, dict(job.mesh.shape), progress))
    return progress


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
    stop = hosts.StopRequest(mesh)
    callback = StepCallback(job, run, reporter, checkpoints, stop, progress.saved, progress.validations)

    def state_at(step: int) -> TrainState:
        if step:
            return TrainState(*checkpoints.restore(step, *trainer.abstract_state))
        return trainer.initial_state(job.initial_params)

    hosts.on_leader(lambda: run.update(job.description))
    with stop.listening(), contextlib.closing(checkpoints), reporter.open():
        if progress.is_new_set:
            listed = ", ".join(map(str, progress.unscored))
            log.info(f"The scores start afresh on this validation set, with the checkpoints of step {listed}.")
        for step in progress.unscored:
            callback.validate(step, state_at(step), record=step == done and not progress.is_reported)
        callback.store_validations()  # only now, so that a kill does not make the run forget its earlier best

        state = state_at(done)
        steps = range(done + 1, job.steps + 1)
        for step, batch in zip(steps, device_batches(dataset, map(rows_of, steps), mesh), strict=True):
            if callback.is_out_of_patience:
                log.info(f"Stopping early at step {done}: the last {settings.patience} validation(s) were no better.")
                break
            state, metrics = update(state, batch, np.int32(step))
            is_stopping = bool(stop.poll())
            callback.after_step(step, state, metrics, is_stopping)
            done = step
            if is_stopping:
                break
    with stop.on_failure():
        checkpoints.raise_failure()
    if stopped_by := stop.final():  # which also sees a signal during the last validation or save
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
