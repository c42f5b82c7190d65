"""The profile of the steps that `train.profile` names."""

import contextlib
import logging
import tempfile
from pathlib import Path

import jax

from transformer_jax import files
from transformer_jax.errors import InputError, first_line
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.job import Job

log = logging.getLogger(__name__)


def check_profiled_steps(job: Job, present_step: int) -> None:
    """Refuses a `train.profile` that the user has just given, if the job will not take all its steps."""
    steps = job.config.train.profiled_steps
    if steps and "train.profile" in job.changed and not present_step < steps[0] <= steps[-1] <= job.steps:
        left = f"steps {present_step + 1} to {job.steps}" if present_step < job.steps else "no steps"
        raise InputError(f"train.profile={job.config.train.profile} is out of reach: this run has {left} left")


class Profiler:
    """Traces one host and its devices, into the run's TensorBoard folder. No step may be under way at either end."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._scratch: tempfile.TemporaryDirectory | None = None  # while it traces, as the run may be in a bucket

    def start(self) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing every Python call would slow the steps that are measured
        scratch = tempfile.TemporaryDirectory(prefix="transformer-jax-profile-")
        try:
            jax.profiler.start_trace(scratch.name, profiler_options=options)
        except RuntimeError as error:  # the caller is tracing already
            raise InputError(f"train.profile cannot start: {first_line(error)}") from None
        self._scratch = scratch

    def annotation(self, step: int) -> contextlib.AbstractContextManager:
        """Marks a step in the trace, if there is one."""
        return jax.profiler.StepTraceAnnotation("train", step_num=step) if self._scratch else contextlib.nullcontext()

    def close(self) -> None:
        """Ends the trace, if there is one, and stores it."""
        if not self._scratch:
            return
        scratch, self._scratch = self._scratch, None
        with scratch as folder:
            jax.profiler.stop_trace()
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                files.copy(files.absolute(path), self._run.tensorboard / path.relative_to(folder).as_posix())
        log.info(f"The profile is in {self._run.name}/tensorboard/plugins/profile.")
