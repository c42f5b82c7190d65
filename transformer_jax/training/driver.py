"""A whole run, from wherever its folder stands to its finished model. `tj.train` and the command both call `train`."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterable

import jax

from transformer_jax.config.draft import ConfigDraft
from transformer_jax.errors import InputError, memory_advice
from transformer_jax.parallel import hosts
from transformer_jax.storage import checkpoints
from transformer_jax.storage.export_formats import export_formats
from transformer_jax.storage.run import RunFolder
from transformer_jax.training import branch_state, finishing, fit, part_checks, profiling, skipping
from transformer_jax.training.callbacks import Callback, UserCallbacks
from transformer_jax.training.causality import check_causal
from transformer_jax.training.dataset_copies import send_datasets
from transformer_jax.training.embedding_init import starting_from_corpus
from transformer_jax.training.job import Job, open_run, prepare
from transformer_jax.training.loop import TrainingLoop
from transformer_jax.training.opening import OpenRun
from transformer_jax.training.parts import Parts, make_trainer
from transformer_jax.training.status import RunStatus, read_status
from transformer_jax.training.step import Trainer, TrainState, TrainStep, split
from transformer_jax.training.tuning import compile_tuned

log = logging.getLogger(__name__)


def train(
    draft: ConfigDraft, workdir: str | os.PathLike, parts: Parts | None = None, callbacks: Iterable[Callback] = ()
) -> None:
    """Trains, or goes on training, until the folder holds a finished model. A signal raises TrainingInterrupted."""
    run = RunFolder(workdir)
    parts = parts or Parts()
    user_callbacks = UserCallbacks(callbacks, is_active=hosts.is_leader())
    is_finished = False
    try:
        with contextlib.ExitStack() as lock, memory_advice(fit.MEMORY_ADVICE):

            def lock_and_open() -> tuple[OpenRun, list[str]]:
                if hosts.is_leader():
                    lock.enter_context(run.locked())
                return open_run(draft, run, parts, may_begin=hosts.is_leader())

            opened = hosts.leader_first(lock_and_open, between=_send_datasets)
            job = hosts.on_all(functools.partial(prepare, draft, run, parts, *opened))
            _complete(job, run, user_callbacks)
        is_finished = True
    finally:
        if user_callbacks.has_started:
            user_callbacks.notify(lambda callback: callback.on_end(is_finished))
    if user_callbacks.failure:
        raise user_callbacks.failure


def _send_datasets(on_leader: tuple[OpenRun, list[str]] | None) -> None:
    send_datasets(on_leader[0].corpora.absolute_names.values() if on_leader else ())


def _complete(job: Job, run: RunFolder, callbacks: UserCallbacks) -> None:
    """Does whatever the run still lacks: steps, validations, or only its finished model."""
    trainer = make_trainer(job.config, job.task, job.steps, job.mesh, job.parts)
    status = _agreed_status(job, run)
    finish = status.finish
    if job.config.train.branch_from and not (status.saved or finish):
        branch_state.inherit(job, trainer, run)
        status = _agreed_status(job, run)
    profiling.check_profiled_steps(job, status.step)
    if finish and status.is_finished(job):
        if status.needs_new_scores():
            train_step = _compile(job, trainer, run, status)
            _run_loop(job, run, status, train_step, _restore(job, trainer, run, status.step), callbacks)
        hosts.on_leader(lambda: finishing.revise_finished(job, run, finish))
        return
    if finish and not status.saved:
        raise InputError(f"{run.name} holds a finished model but no checkpoint to go on from: use train.init_from")
    _take_remaining_steps(job, trainer, run, status, callbacks)
    hosts.on_leader(lambda: skipping.check_last_step(job, run))
    hosts.on_leader(lambda: finishing.finish_run(job, run, run.steps()[-1]))


def _take_remaining_steps(
    job: Job, trainer: Trainer, run: RunFolder, status: RunStatus, callbacks: UserCallbacks
) -> None:
    """Trains from the last intact checkpoint, or else from the start, and makes up any missing validation."""
    finishing.check_average(job, run, status.step, status.last_step(job))
    # Trials of kernels need the devices' memory, so they come before the state.
    train_step = _compile(job, trainer, run, status) if status.has_work_left(job) else None
    if status.saved:
        state = _restore_last_intact(job, trainer, run, status.saved)
        status = _agreed_status(job, run)
    else:
        check_causal(job)
        state = _initial_state(job, trainer)
    if status.has_work_left(job):
        _run_loop(job, run, status, train_step or _compile(job, trainer, run, status), state, callbacks)
    else:
        log.info(f"{run.name} has already trained for {status.step:,} steps.")
        hosts.on_leader(lambda: run.update(job.description))


def _initial_state(job: Job, trainer: Trainer) -> TrainState:
    if job.lora_base:
        return job.lora_base.initial_state(trainer)
    return starting_from_corpus(trainer, job).initial_state(job.initial_params)


def _agreed_status(job: Job, run: RunFolder) -> RunStatus:
    status = read_status(job, run)
    base_digest = job.description.lora.base.digest if job.description.lora else None
    view = job.config.model, job.config.train, dict(job.mesh.shape), job.description.module, base_digest, status
    hosts.require_same("settings or view of the run folder", view, "give all the same command and one shared --workdir")
    # With equal settings, this still depends on each host's processor.
    hosts.require_same("precision", job.config.model.compute_dtype, "set model.dtype to float32 or bfloat16")
    return status


def _compile(job: Job, trainer: Trainer, run: RunFolder, status: RunStatus) -> TrainStep:
    """The training step, if the job suits its devices."""
    row_lengths = job.data.row_length, job.data.source_length
    fit.check_fit(job.config, job.mesh, job.rows, row_lengths, resuming=status.step > 0)
    if job.parts.optimizer is None:
        part_checks.check_muon(job.config, job.chosen, trainer.state_shapes.trainable)
        if not job.lora_base:  # under LoRA, the rules of `config.relevance` have judged it
            part_checks.check_embedding_rate(job.chosen, trainer.state_shapes.trainable)
    _describe_model(job, trainer.state_shapes)
    _describe_exports(job)
    fit.check_state_fits(trainer.abstract_state)
    return compile_tuned(trainer, job, run)


def _run_loop(
    job: Job, run: RunFolder, status: RunStatus, train_step: TrainStep, state: TrainState, callbacks: UserCallbacks
) -> None:
    hosts.on_leader(lambda: run.update(job.description))
    _describe_plan(job, status.step)
    TrainingLoop(job, run, status, callbacks).run(train_step, state)


def _restore(job: Job, trainer: Trainer, run: RunFolder, step: int) -> TrainState:
    """The state in a checkpoint. If any host cannot read its part, all raise InputError."""
    abstract = trainer.abstract_state
    fit.check_state_fits(abstract)

    def read() -> TrainState:
        params = checkpoints.restore(run.checkpoints, step, "params", like=job.stored_params(abstract))
        optimizer = checkpoints.restore(run.checkpoints, step, "optimizer", like=abstract.optimizer)
        if job.lora_base:
            return TrainState(params, job.lora_base.frozen(trainer), optimizer)
        return TrainState(*split(params, trainer.is_trainable), optimizer)

    return hosts.on_all(read)


def _restore_last_intact(job: Job, trainer: Trainer, run: RunFolder, saved: list[int]) -> TrainState:
    """The state in the last checkpoint that is not damaged. The later ones are set aside."""
    for step in reversed(saved):
        try:
            state = _restore(job, trainer, run, step)
        except InputError:
            if hosts.ask_leader(functools.partial(checkpoints.opens, run.checkpoints, step)):
                raise  # the files are sound, so the fault lies elsewhere
        else:
            hosts.on_leader(functools.partial(_set_aside_after, run, step))
            return state
    raise InputError(f"every checkpoint in {run.checkpoints} is damaged, so the run cannot go on")


def _set_aside_after(run: RunFolder, intact: int) -> None:
    for step in run.steps():
        if step > intact:
            aside = checkpoints.set_aside(run.checkpoints, step)
            log.warning(f"The checkpoint of step {step} is damaged, and is now {aside}. Going back to step {intact}.")


def _describe_model(job: Job, state: TrainState) -> None:
    model = job.config.model
    module = job.description.module
    parameters = f"{sum(x.size for x in jax.tree.leaves(state.params)):,} parameters"
    if state.frozen:
        parameters += f" ({sum(x.size for x in jax.tree.leaves(state.trainable)):,} trainable)"
    devices = f"{job.mesh.size} x {jax.devices()[0].device_kind}"
    if axes := [f"{axis} {size}" for axis, size in job.mesh.shape.items() if size > 1]:
        devices += f" ({', '.join(axes)})"
    if module:
        log.info(f"Model: {module.name}, {parameters}, on {devices}.")
    else:
        log.info(f"Model: {model.kind}, {parameters}, {model.compute_dtype} products, on {devices}.")


def _describe_exports(job: Job) -> None:
    *others, last = export_formats(job.description, job.task.tokenizer)
    formats = f"{', '.join(others)} or {last}" if others else f"{last} only"
    log.info(f"It will export with --format {formats}.")


def _describe_plan(job: Job, step: int) -> None:
    epochs = job.steps * job.rows / len(job.data)
    length = f"{epochs:.1f} epochs" if epochs >= 0.1 else f"{epochs:.2%} of an epoch"
    plan = f"Training for {job.steps:,} steps of {job.rows} rows ({length})"
    if step:
        plan += f", resuming after step {step:,}"
    if not job.validator:
        plan += ", with no validation: data.val is empty"
    log.info(f"{plan}.")
