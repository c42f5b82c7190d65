"""Compiles candidate kernels, compares their results with a reference, and times them."""

import collections
import dataclasses
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from transformer_jax.errors import DeviceLostError, first_line, is_out_of_memory
from transformer_jax.kernels import devices
from transformer_jax.kernels.tuning.crashes import CrashLog
from transformer_jax.kernels.tuning.threads import in_thread
from transformer_jax.places import cache_folder
from transformer_jax.timing import median_ms

XLA = "xla"
TOLERANCE = 0.02  # rounding to bfloat16 accounts for under 0.01
CHUNK = 4096  # numbers that are compared together: enough to average out rounding, too few to hide a wrong tile
LAST_COMPILATION = 0.6  # after this share of the time allowed, no compilation begins
END_OF_COMPILING = 0.8  # and after this one, none is waited for
HANG_SECONDS = 20.0  # a kernel hangs if it takes this long, and fifty times as long as the reference
NOT_REPEATABLE = ("cudnn",)  # it sums gradients with atomic additions, so two equal runs prove nothing


class Problem(NamedTuple):
    """One operation at one shape, and the kernels that could do it."""

    operation: str
    shape: str  # all else that the timings depend on, in words
    candidates: Mapping[str, Callable[..., PyTree]]  # by "implementation variant", with the best guess first
    inputs: Callable[[], Sequence[PyTree]]  # makes the arguments of every candidate
    gradients: bool = True  # whether the candidates compute them
    reference: str = XLA  # the candidate whose results count as right

    def __str__(self) -> str:
        return f"{self.operation} ({self.shape}{', with gradients' if self.gradients else ''})"


class Trial(NamedTuple):
    """The result of trying a candidate. It has a time only if its results were right."""

    ms: float | None = None
    error: float | None = None  # relative to the reference
    repeats: bool = True  # whether it gives the same bits every time
    fault: str = ""
    wrong: bool = False  # it gave other results than the reference, or it hung or crashed


OUT_OF_TIME = Trial(fault="there was no time to try it")
OUT_OF_MEMORY = Trial(fault="there was no memory to try it")
NO_COMPILATION = "it does not compile"
UNTRIED = OUT_OF_TIME, OUT_OF_MEMORY


def implementation_of(candidate: str) -> str:
    """The implementation in a candidate's name: "pallas" for "pallas 512x512"."""
    return candidate.partition(" ")[0]


def run_trials(problems: Sequence[Problem], crashes: CrashLog, seconds: float) -> list[dict[str, Trial]]:
    """Tries each problem's candidates for about `seconds` in all, and returns its trials by candidate.

    The likeliest winners go first, so the candidates that there is no time for are the least likely ones.
    """
    start = time.monotonic()
    problems = [problem._replace(inputs=functools.cache(problem.inputs)) for problem in problems]
    by_problem = [[_Candidate(problem, name) for name in problem.candidates] for problem in problems]
    with crashes.recording():
        queues = [_likeliest_first(_without_excluded(candidates, crashes)) for candidates in by_problem]
        by_rank = sorted(itertools.chain(*queues), key=lambda candidate: candidate.rank)
        _compile(by_rank, crashes, start + seconds * LAST_COMPILATION, start + seconds * END_OF_COMPILING)

        # Every problem has its best guesses run before any has its other variants.
        deadline = start + seconds
        for reference, *others in queues:
            best_guesses = [candidate for candidate in others if candidate.program and candidate.rank == 1]
            _run(reference, best_guesses, crashes, deadline)
        for reference, *others in queues:
            if variants := [candidate for candidate in others if candidate.program and candidate.rank > 1]:
                _run(reference, variants, crashes, deadline)
    return [{candidate.name: candidate.trial for candidate in candidates} for candidates in by_problem]


@dataclasses.dataclass
class _Candidate:
    """A candidate on its way through the trials."""

    problem: Problem
    name: str
    rank: int = 0  # 0 for the reference, 1 for each implementation's best guess, 2 for its next, and so on
    program: Any = None  # once compiled
    trial: Trial = OUT_OF_TIME

    @property
    def crash_name(self) -> str | None:
        """Its name in the crash log, at any shape. The reference has none: it is plain JAX, and is never left out."""
        return None if self.name == self.problem.reference else f"{self.problem.operation}: {self.name}"


def _without_excluded(candidates: list[_Candidate], crashes: CrashLog) -> list[_Candidate]:
    """The candidates that have not crashed before.

    Two variants that crashed probably share their fault with the rest of their implementation, so all are left out.
    """
    fault = (
        f"it hung, or the process died during its trial. To try it again, delete {cache_folder() / 'kernels'}, "
        "and in a run folder kernels.json and .kernel-crashes"
    )
    for candidate in candidates:
        if candidate.crash_name is None:
            continue
        prefix = f"{candidate.problem.operation}: {implementation_of(candidate.name)} "
        crashed_variants = sum(name.startswith(prefix) for name in crashes.excluded)
        if candidate.crash_name in crashes.excluded or crashed_variants > 1:
            candidate.trial = Trial(fault=fault, wrong=True)
    return [candidate for candidate in candidates if not candidate.trial.wrong]


def _likeliest_first(candidates: list[_Candidate]) -> list[_Candidate]:
    """Gives one problem's candidates their ranks, and sorts them by those."""
    variants_so_far: collections.Counter[str] = collections.Counter()
    for candidate in candidates:
        if candidate.name != candidate.problem.reference:
            variants_so_far[implementation_of(candidate.name)] += 1
            candidate.rank = variants_so_far[implementation_of(candidate.name)]
    return sorted(candidates, key=lambda candidate: candidate.rank)


def _compile(candidates: Sequence[_Candidate], crashes: CrashLog, last_start: float, deadline: float) -> None:
    """Compiles the candidates. Python lowers one at a time, while XLA compiles the earlier ones on other cores."""
    max_jobs = 1 if crashes.cause_is_unknown else os.cpu_count() or 1
    compiling: dict[futures.Future, _Candidate] = {}

    def compile_one(candidate: _Candidate, lowered: threading.Event) -> Any:
        with crashes.trying(candidate.crash_name):
            try:
                program = jax.jit(candidate.problem.candidates[candidate.name]).lower(*candidate.problem.inputs())
            finally:
                lowered.set()
            return program.compile(devices.compiler_options() if candidate.problem.gradients else None)

    for candidate in candidates:
        busy = [job for job in compiling if not job.done()]
        if len(busy) >= max_jobs:
            futures.wait(busy, _seconds_to(last_start), futures.FIRST_COMPLETED)
        if not _seconds_to(last_start):
            break
        lowered = threading.Event()
        compiling[in_thread(compile_one, candidate, lowered)] = candidate
        lowered.wait(_seconds_to(deadline))
    for job in futures.wait(compiling, _seconds_to(deadline)).done:
        candidate = compiling[job]
        error = job.exception()
        if error is None:
            candidate.program = job.result()
        elif candidate.rank == 0 and is_out_of_memory(error):  # without the reference, nothing can be checked
            _mark_out_of_memory([other for other in candidates if other.problem is candidate.problem])
        elif candidate.trial is OUT_OF_TIME:
            candidate.trial = Trial(fault=f"{NO_COMPILATION} ({_describe(error)})")


def _mark_out_of_memory(candidates: Sequence[_Candidate]) -> None:
    for candidate in candidates:
        if candidate.trial is OUT_OF_TIME:
            candidate.trial = OUT_OF_MEMORY


def _run(reference: _Candidate, others: Sequence[_Candidate], crashes: CrashLog, deadline: float) -> None:
    """Runs the reference and some other compiled candidates of one problem, and gives each its trial."""
    if reference.program is None or not _seconds_to(deadline):
        return
    try:
        inputs = in_thread(lambda: jax.device_put(reference.problem.inputs())).result()
        expected, reference.trial = in_thread(_measure, reference, inputs, None).result()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _mark_out_of_memory([reference, *others])
        return
    reference_seconds = (reference.trial.ms or 0) / 1e3
    timeout = None if devices.interpreting.value else max(HANG_SECONDS, 50 * reference_seconds)
    for candidate in others:
        if _seconds_to(deadline):
            with crashes.trying(candidate.crash_name):
                job = in_thread(_measure, candidate, inputs, expected)
                candidate.trial = _await_trial(candidate, job, timeout, crashes)


def _await_trial(candidate: _Candidate, job: futures.Future, timeout: float | None, crashes: CrashLog) -> Trial:
    """Waits for a job's trial. If the kernel left the device stuck or broken, only a new process can go on."""
    if not futures.wait([job], timeout).done:
        failure = "hung"
    elif (error := job.exception()) is None:
        return job.result()[1]
    elif is_out_of_memory(error):
        return OUT_OF_MEMORY
    elif _device_works():
        return Trial(fault=f"it failed ({_describe(error)})", wrong=True)
    else:
        failure = f"broke the device ({_describe(error)})"
    crashes.exclude(str(candidate.crash_name))
    kernel = f"the {candidate.problem.operation} kernel '{candidate.name}'"
    raise DeviceLostError(f"{kernel} {failure} in its trial. Start again, and it is left out.")


def _device_works() -> bool:
    job = in_thread(lambda: jnp.ones(8).sum().item())
    return bool(futures.wait([job], HANG_SECONDS).done) and job.exception() is None


def _measure(candidate: _Candidate, inputs: Sequence[PyTree], expected: PyTree | None) -> tuple[PyTree, Trial]:
    """A candidate's results and its trial. Without `expected`, it is the reference."""
    run = functools.partial(candidate.program, *inputs)
    results = jax.block_until_ready(run())
    start = time.perf_counter()
    again = jax.block_until_ready(run())
    ms = 1e3 * (time.perf_counter() - start)
    error = relative_error(jax.tree.leaves(results), jax.tree.leaves(results if expected is None else expected))
    change = relative_error(jax.tree.leaves(again), jax.tree.leaves(results))  # a race may show in only one run
    if not (error < TOLERANCE and change < TOLERANCE):
        error = change if error < TOLERANCE else error
        fault = f"its results are wrong (relative error {error:.2g})"
        return results, Trial(error=error if math.isfinite(error) else None, fault=fault, wrong=True)
    may_repeat = not candidate.problem.gradients or implementation_of(candidate.name) not in NOT_REPEATABLE
    if ms <= 100:  # too short for one run to time it well
        ms = median_ms(run, repeats=3, sample_seconds=0.01)
    return results, Trial(ms, error, repeats=may_repeat and change == 0)


def relative_error(got: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
    """The largest |got - expected| in any chunk of any array, over that chunk's or a typical chunk's |expected|.

    It is infinite if any value is not finite.
    """
    return float(_relative_error(list(got), list(expected)))


@jax.jit
def _relative_error(got: list[Array], expected: list[Array]) -> Array:
    def chunk_norms(x: Array) -> Array:
        return jnp.linalg.norm(jnp.pad(x.ravel(), (0, -x.size % CHUNK)).reshape(-1, CHUNK), axis=1)

    def error(a: Array, b: Array) -> Array:
        sizes = chunk_norms(b)
        errors = chunk_norms(a - b) / jnp.maximum(sizes, jnp.sqrt(jnp.square(sizes).mean()) + 1e-30)
        return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()  # not every back end's maximum keeps a NaN

    pairs = zip(got, expected, strict=True)
    return jnp.stack([error(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in pairs]).max()


def _seconds_to(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
