"""Compiles candidate kernels, compares their results with a reference, and times them."""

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
from transformer_jax.kernels.tuning.crashes import CrashLog
from transformer_jax.kernels.tuning.threads import in_thread
from transformer_jax.places import cache_folder
from transformer_jax.timing import median_ms

XLA = "xla"
TOLERANCE = 0.02  # rounding to bfloat16 accounts for under 0.01
CHUNK = 4096  # numbers that are compared together: enough to average out rounding, too few to hide a wrong tile
# Shares of the time allowed: after the first no compilation begins, and after the second none is waited for.
LAST_COMPILATION, END_OF_COMPILING = 0.6, 0.8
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
    """How a candidate did. It has a time only if its results were right."""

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
    return candidate.partition(" ")[0]


def run_trials(problems: Sequence[Problem], crashes: CrashLog, seconds: float) -> list[dict[str, Trial]]:
    """Each problem's trials by candidate. The candidates that `seconds` leave no time for are the least likely ones."""
    start = time.monotonic()
    problems = [problem._replace(inputs=functools.cache(problem.inputs)) for problem in problems]
    entries = [[_Entry(problem, name) for name in problem.candidates] for problem in problems]
    with crashes.watching():
        ready = [_likeliest_first(_without_culprits(group, crashes)) for group in entries]
        in_turn = sorted((entry for group in ready for entry in group), key=lambda entry: entry.round)
        _compile(in_turn, crashes, start + seconds * LAST_COMPILATION, start + seconds * END_OF_COMPILING)
        for best_guesses in True, False:  # every problem has its likeliest candidates run before any has the others
            for reference, *others in ready:
                now = [entry for entry in others if entry.program and (entry.round == 1) == best_guesses]
                if now or best_guesses:
                    _run(reference, now, crashes, deadline=start + seconds)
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


def _without_culprits(entries: list[_Entry], crashes: CrashLog) -> list[_Entry]:
    """Two variants that crashed probably share their fault with the rest of their implementation."""
    fault = (
        f"it hung, or the process died during its trial. To try it again, delete {cache_folder() / 'kernels'}, "
        "and in a run folder kernels.json and .kernel-crashes"
    )
    for entry in (entry for entry in entries if entry.crash_name):
        family = f"{entry.problem.operation}: {implementation_of(entry.name)} "
        if entry.crash_name in crashes.culprits or sum(name.startswith(family) for name in crashes.culprits) > 1:
            entry.trial = Trial(fault=fault, wrong=True)
    return [entry for entry in entries if not entry.trial.wrong]


def _likeliest_first(entries: list[_Entry]) -> list[_Entry]:
    seen: collections.Counter[str] = collections.Counter()
    for entry in entries:
        if entry.name != entry.problem.reference:
            seen[implementation_of(entry.name)] += 1
            entry.round = seen[implementation_of(entry.name)]
    return sorted(entries, key=lambda entry: entry.round)


def _compile(entries: Sequence[_Entry], crashes: CrashLog, last_start: float, deadline: float) -> None:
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
            futures.wait(busy, _seconds_to(last_start), futures.FIRST_COMPLETED)
        if not _seconds_to(last_start):
            break
        lowered = threading.Event()
        compiling[in_thread(compile_one, entry, lowered)] = entry
        lowered.wait(_seconds_to(deadline))
    for job in futures.wait(compiling, _seconds_to(deadline)).done:
        entry, error = compiling[job], job.exception()
        if error is None:
            entry.program = job.result()
        elif entry.round == 0 and is_out_of_memory(error):  # for a kernel, that would be its own buffers
            _without_memory([other for other in entries if other.problem is entry.problem])
        elif entry.trial is OUT_OF_TIME:
            entry.trial = Trial(fault=f"{NO_COMPILATION} ({_describe(error)})")


def _without_memory(entries: Sequence[_Entry]) -> None:
    for entry in entries:
        if entry.trial is OUT_OF_TIME:
            entry.trial = OUT_OF_MEMORY


def _run(reference: _Entry, others: Sequence[_Entry], crashes: CrashLog, deadline: float) -> None:
    """Runs some compiled candidates of one problem."""
    if reference.program is None or not _seconds_to(deadline):
        return
    try:
        inputs = in_thread(lambda: jax.device_put(reference.problem.inputs())).result()
        expected, reference.trial = in_thread(_measure, reference, inputs, None).result()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _without_memory([reference, *others])
        return
    patience = None if devices.interpreting.value else max(HANG_SECONDS, 50 * (reference.trial.ms or 0) / 1e3)
    for entry in others:
        if _seconds_to(deadline):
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


def _seconds_to(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
