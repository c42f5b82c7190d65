"""The training loop: steps, reports, validation and checkpoints, from wherever the run folder stands."""

import contextlib
import dataclasses
import logging
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.config.schema import Config
from transformer_jax.data.masking import masking_for
from transformer_jax.data.stream import device_batches, step_rows
from transformer_jax.errors import InputError, memory_advice
from transformer_jax.storage.checkpoints import Checkpoints
from transformer_jax.storage.run import RunFolder
from transformer_jax.training import costs, hosts
from transformer_jax.training.job import Job, check_fit, open_corpora, prepare
from transformer_jax.training.reporting import Reporter, draw_curves, has_validation
from transformer_jax.training.step import Metrics, Trainer, TrainState
from transformer_jax.training.tuning import compile_tuned
from transformer_jax.training.validation import validate

log = logging.getLogger(__name__)

MEMORY_ADVICE = (
    "These give the same model in less: a higher train.accumulate, model.remat=full, or mesh.fsdp over more devices. "
    "`transformer-jax plan` tries them."
)


def train(config: Config, workdir: str | os.PathLike) -> int:
    """Trains, or goes on training, in a run folder. Returns 0 when finished, or the signal that stopped it early."""
    run, mesh = RunFolder(workdir), sharding.make_mesh(**dataclasses.asdict(config.mesh))
    with contextlib.ExitStack() as stack:

        def lock_and_prepare() -> Job:
            if not config.train.init_from:
                open_corpora(config, config.model.kind)  # a mistyped name leaves no folder behind
            if hosts.is_leader():
                stack.enter_context(run.locked())
            return prepare(config, run, may_begin=hosts.is_leader())

        job = hosts.leader_first(lock_and_prepare)
        done, finished = max(run.steps(), default=0), run.weights.exists()
        hosts.require_same("settings or view of the run folder", (job.config.train, job.config.mesh, done, finished))
        if finished and not done:
            raise InputError(f"{run.name} holds a finished model but no checkpoint to go on from: use train.init_from")
        if done > job.steps or (done == job.steps and finished):
            log.info(f"{run.name} has already trained for {done:,} steps. Raise train.steps to go on.")
        else:
            with memory_advice(MEMORY_ADVICE):
                if stopped_by := _run_steps(job, run, mesh, done):
                    return stopped_by
        hosts.leader_first(lambda: _finish(job, run))
    return 0


def _run_steps(job: Job, run: RunFolder, mesh: Mesh, done: int) -> int:
    dataset, settings = job.dataset, job.config.train
    check_fit(job.config, mesh, job.rows, (dataset.packing.width, dataset.packing.source_width), resuming=done > 0)
    model = job.config.model
    _describe(job, mesh, done)

    def rows_of(step: int) -> np.ndarray:
        return step_rows(settings.seed, step, job.rows, len(dataset))

    trainer = Trainer(job.config, job.steps, mesh, masking_for(model, dataset.tokenizer, settings.mask_rate))
    example, stop = dataset.batch(rows_of(1)), hosts.StopRequest(mesh)
    step_tokens = job.rows * dataset.packing.width * dataset.fill
    reporter = Reporter(run, done, job.steps, step_tokens, costs.step_flops(job.config, example), hosts.is_leader())
    checkpoints = Checkpoints(run.checkpoints, settings.keep_checkpoints, _averaged_steps(job, job.steps))
    with stop.listening(), contextlib.closing(checkpoints):
        state = (
            TrainState(*checkpoints.restore(done, *trainer.abstract_state))
            if done
            else trainer.initial_state(job.initial_params)
        )
        update, steps = compile_tuned(trainer, example, dataset, run), range(done + 1, job.steps + 1)
        chores = _Chores(job, run, mesh, reporter, checkpoints)
        cut_short = done and chores.validation_is_due(done) and not has_validation(run, done)
        hosts.require_same("metrics.jsonl", cut_short)
        with reporter.open():
            if cut_short:
                chores.validate(done, state)
            for step, batch in zip(steps, device_batches(dataset, map(rows_of, steps), mesh), strict=True):
                state, metrics = update(state, batch, np.int32(step))
                stopped_by = stop.poll()
                chores.after(step, state, metrics, stopping=bool(stopped_by))
                if stopped_by:
                    log.info(f"Stopping at step {step}, with a checkpoint. The same command goes on from there.")
                    return stopped_by
    return 0


@dataclasses.dataclass
class _Chores:
    """What happens between steps: reports, checkpoints and validation."""

    job: Job
    run: RunFolder
    mesh: Mesh
    reporter: Reporter
    checkpoints: Checkpoints
    unread: list[tuple[int, Metrics]] = dataclasses.field(default_factory=list)

    def after(self, step: int, state: TrainState, metrics: Metrics, stopping: bool) -> None:
        saves = stopping or step == self.job.steps or step % self.job.config.train.checkpoint_every == 0
        validates = not stopping and self.validation_is_due(step)
        self.unread.append((step, metrics))
        self._read_metrics(leave=0 if saves or validates else 1)  # one step behind, so the devices never wait
        if (saves or validates) and not _all_finite(state):
            raise _diverged("parameters are", step)
        if saves:
            if hosts.is_leader():
                self.run.weights.unlink(missing_ok=True)  # those of an earlier, shorter run
            self.checkpoints.save(step, *state)
        if validates:
            self.validate(step, state)

    def validation_is_due(self, step: int) -> bool:
        job = self.job
        return job.validation is not None and (step == job.steps or step % job.config.train.eval_every == 0)

    def validate(self, step: int, state: TrainState) -> None:
        with self.reporter.paused():
            self.reporter.validation(step, validate(self.job, state.params, self.mesh))

    def _read_metrics(self, leave: int) -> None:
        while len(self.unread) > leave:
            step, metrics = jax.device_get(self.unread.pop(0))
            if not math.isfinite(metrics.loss + metrics.gradient_norm):
                raise _diverged("loss or its gradient is", step)
            record = step % self.job.config.train.log_every == 0 or step == self.job.steps
            self.reporter.step(step, metrics, record=record)


@jax.jit
def _all_finite(state: TrainState) -> jax.Array:
    return jnp.isfinite(sum((x * 0.0).sum() for x in jax.tree.leaves(state)))


def _diverged(what: str, step: int) -> InputError:
    return InputError(
        f"the {what} not finite at step {step}, so training stopped; the checkpoints are from before it. "
        "A lower optimizer.learning_rate, a longer optimizer.warmup or optimizer.clip=1 may help, in a new --workdir."
    )


def _averaged_steps(job: Job, last: int) -> list[int]:
    """The last regular checkpoints, so that a preemption does not change the finished model."""
    settings = job.config.train
    return [*range(settings.checkpoint_every, last, settings.checkpoint_every)[-settings.average :], last][
        -settings.average :
    ]


def _finish(job: Job, run: RunFolder) -> None:
    if hosts.is_leader() and not run.weights.exists():
        saved = run.steps()
        averaged = [step for step in _averaged_steps(job, saved[-1]) if step in saved]
        draw_curves(run, saved[-1])
        run.finish(averaged, job.config.decode)
        log.info(
            f"The model is in {run.name}" + (f": the mean of {len(averaged)} checkpoints." if averaged[1:] else ".")
        )


def _describe(job: Job, mesh: Mesh, done: int) -> None:
    model, axes = job.config.model, ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
    log.info(
        f"Model: {model.kind}, {costs.parameter_count(model):,} parameters, {model.compute_dtype} products, "
        f"on {mesh.size} x {jax.devices()[0].device_kind}{axes and f' ({axes})'}."
    )
    log.info(
        f"Training for {job.steps:,} steps of {job.rows} rows ({job.steps * job.rows / len(job.dataset):.1f} epochs)"
        + (f", resuming after step {done:,}" if done else "")
        + ("." if job.validation else ", with no validation: data.val is empty.")
    )
