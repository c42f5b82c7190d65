"""Compiles candidate kernels, compares their results with a reference, and times them.

Whatever touches JAX here runs in a thread of its own. That frees it from the trace and the mesh that the caller is in,
and lets the caller stop waiting for a kernel that hangs.
"""

import collections
import dataclasses
import functools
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
from transformer_jax.kernels.tuning.cache import CrashLog
from transformer_jax.timing import median_ms

XLA = "xla"
TOLERANCE = 0.02  # rounding to bfloat16 accounts for under 0.01
CHUNK = 4096  # numbers that are compared together: enough to average out rounding, too few to hide a wrong tile
COMPILING_SHARE = 0.75  # of the time allowed; the rest is for running
HANG_SECONDS = 20.0  # a kernel hangs if it takes this long, and ten times as long as the reference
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
    """How a candidate did. It has a time only if its results were right."""

    ms: float | None = None
    error: float | None = None  # relative to the reference
    repeats: bool = True  # whether it gives the same bits every time
    fault: str = ""
    wrong: bool = False  # it gave other results than the reference, or it hung or crashed


OUT_OF_TIME = Trial(fault="there was no time to try it")
OUT_OF_MEMORY = Trial(fault="there was no memory to try it")
UNTRIED = OUT_OF_TIME, OUT_OF_MEMORY


def implementation_of(candidate: str) -> str:
    return candidate.partition(" ")[0]


def run_trials(problems: Sequence[Problem], crashes: CrashLog, seconds: float) -> list[dict[str, Trial]]:
    """Each problem's trials by candidate. The candidates that `seconds` leave no time for are the least likely ones."""
    start = time.monotonic()
    problems = [problem._replace(inputs=functools.cache(problem.inputs)) for problem in problems]
    entries = [[_Entry(problem, name) for name in problem.candidates] for problem in problems]
    with crashes.watching():
        for entry in (entry for group in entries for entry in group):
            if entry.crash_name in crashes.culprits:
                entry.trial = Trial(fault=f"it hung or crashed before: see {crashes.folder}", wrong=True)
        ready = [_likeliest_first([entry for entry in group if entry.trial is OUT_OF_TIME]) for group in entries]
        in_turn = sorted((entry for group in ready for entry in group), key=lambda entry: entry.round)
        _compile(in_turn, crashes, deadline=start + seconds * COMPILING_SHARE)
        for group in ready:
            _run(group, crashes, deadline=start + seconds)
    return [{entry.name: entry.trial for entry in group} for group in entries]


@dataclasses.dataclass
class _Entry:
    """A candidate on its way through the trials."""

    problem: Problem
    name: str
    round: int = 0  # the reference is in round 0, each implementation's best guess in 1, and so on
    program: Any = None  # once compiled
    trial: Trial = OUT_OF_TIME

    @property
    def crash_name(self) -> str | None:
        """What a crash is blamed on, at any shape. The reference is plain JAX, and is never left out."""
        return None if self.name == self.problem.reference else f"{self.problem.operation}: {self.name}"


def _likeliest_first(entries: list[_Entry]) -> list[_Entry]:
    seen: collections.Counter[str] = collections.Counter()
    for entry in entries:
        if entry.name != entry.problem.reference:
            seen[implementation_of(entry.name)] += 1
            entry.round = seen[implementation_of(entry.name)]
    return sorted(entries, key=lambda entry: entry.round)


def _compile(entries: Sequence[_Entry], crashes: CrashLog, deadline: float) -> None:
    """Lowers the entries in turn, as Python must, while the compiler works on the earlier ones on other cores."""
    at_once = 1 if crashes.culprit_is_unknown else os.cpu_count() or 1
    compiling: dict[futures.Future, _Entry] = {}

    def compile_one(entry: _Entry, lowered: threading.Event) -> Any:
        with crashes.blaming(entry.crash_name):
            try:
                program = jax.jit(entry.problem.candidates[entry.name]).lower(*entry.problem.inputs())
            finally:
                lowered.set()
            return program.compile(devices.compiler_options() if entry.problem.gradients else None)

    for entry in entries:
        if len(busy := [job for job in compiling if not job.done()]) >= at_once:
            futures.wait(busy, _seconds_to(deadline), futures.FIRST_COMPLETED)
        if not _seconds_to(deadline):
            break
        lowered = threading.Event()
        compiling[in_thread(compile_one, entry, lowered)] = entry
        lowered.wait(_seconds_to(deadline))
    for job in futures.wait(compiling, _seconds_to(deadline)).done:
        if error := job.exception():
            compiling[job].trial = Trial(fault=f"it does not compile ({_describe(error)})")
        else:
            compiling[job].program = job.result()


def _run(entries: Sequence[_Entry], crashes: CrashLog, deadline: float) -> None:
    """Runs one problem's compiled entries, of which the first is the reference."""
    reference, *others = entries
    if reference.program is None or not _seconds_to(deadline):
        return
    try:
        inputs = in_thread(lambda: jax.device_put(reference.problem.inputs())).result()
        expected, reference.trial = in_thread(_measure, reference, inputs, None).result()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        for entry in entries:
            entry.trial = OUT_OF_MEMORY
        return
    patience = None if devices.interpreting.value else max(HANG_SECONDS, 10 * (reference.trial.ms or 0) / 1e3)
    for entry in others:
        if entry.program is not None and _seconds_to(deadline):
            with crashes.blaming(entry.crash_name):
                entry.trial = _guarded(entry, in_thread(_measure, entry, inputs, expected), patience, crashes)


def _guarded(entry: _Entry, job: futures.Future, patience: float | None, crashes: CrashLog) -> Trial:
    """The job's trial. If it left the device stuck or broken, only a new process can go on."""
    if not futures.wait([job], patience).done:
        happened = "hung"
    elif (error := job.exception()) is None:
        return job.result()[1]
    elif is_out_of_memory(error):
        return OUT_OF_MEMORY
    elif _device_works():
        return Trial(fault=f"it failed ({_describe(error)})", wrong=True)
    else:
        happened = f"broke the device ({_describe(error)})"
    crashes.convict(str(entry.crash_name))
    raise DeviceLostError(
        f"the {entry.problem.operation} kernel '{entry.name}' {happened} in its trial. Start again, and it is left out."
    )


def _device_works() -> bool:
    job = in_thread(lambda: jnp.ones(8).sum().item())
    return bool(futures.wait([job], HANG_SECONDS).done) and job.exception() is None


def _measure(entry: _Entry, inputs: Sequence[PyTree], expected: PyTree | None) -> tuple[PyTree, Trial]:
    """A candidate's results and its trial. Without `expected`, it is the reference."""
    run = functools.partial(entry.program, *inputs)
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
    promises = not entry.problem.gradients or implementation_of(entry.name) not in NOT_REPEATABLE
    ms = ms if ms > 100 else median_ms(run, repeats=3, sample_seconds=0.01)
    return results, Trial(ms, error, repeats=promises and change == 0)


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


def in_thread(function: Callable[..., Any], *arguments: Any) -> futures.Future:
    """Starts `function(*arguments)` in a thread that the process does not wait for when it exits."""
    job: futures.Future = futures.Future()
    interpreter = devices.interpreting.value

    def run() -> None:
        try:
            with devices.interpreting(interpreter):
                job.set_result(function(*arguments))
        except Exception as error:  # each compiler has exceptions of its own
            job.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return job


def _seconds_to(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
