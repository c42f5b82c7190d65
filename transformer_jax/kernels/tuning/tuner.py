"""Decides which kernel does each operation of a job."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Int

from transformer_jax.errors import DeviceLostError, InputError, first_line
from transformer_jax.kernels import devices
from transformer_jax.kernels.tuning import cache
from transformer_jax.kernels.tuning.crashes import CrashLog
from transformer_jax.kernels.tuning.decision import Decision
from transformer_jax.kernels.tuning.threads import in_thread
from transformer_jax.kernels.tuning.trials import NOT_REPEATABLE, XLA, Problem, implementation_of, run_trials

log = logging.getLogger(__name__)

T = TypeVar("T")

BUDGET_SECONDS = 25.0  # for the trials of a job, or of one call of a model. A trial that has begun may overrun it.
SHARE_OF_ONE_SHAPE = 0.4  # of that, where it is not known how many more shapes will come


class _Scope(NamedTuple):
    """The tuner in force. It is part of jit's cache key, so no trace outlives the choices that it assumed."""

    tuner: "Tuner | None" = None
    guessing: bool = False  # during the first trace of `Tuner.traced`


_scope = jax.make_user_context(_Scope())


def active_tuner() -> "Tuner | None":
    """The tuner that the code being traced should ask, if there is one."""
    return _scope.value.tuner


class Rows(NamedTuple):
    """A batch of the job's own rows. A kernel's time depends on how they are packed."""

    targets: Int[np.ndarray, "rows length"]  # segment ids
    sources: Int[np.ndarray, "rows source_length"]  # the same, unless the model is a translator
    most_segments: int  # in any row of the job


class _Request(NamedTuple):
    """A problem, narrowed to the candidates that the settings allow."""

    problem: Problem
    eligible: tuple[str, ...]  # the candidates that may win, with the best guess first


class _Result(NamedTuple):
    """A decision, and where it is from."""

    decision: Decision
    source: str  # in words, for the log


class Tuner:
    """Chooses the kernels of the code that is traced while it is in force.

    Args:
        gradients: Whether the job takes them, so that the backward passes count too.
        tune: If false, nothing is tried: what is not recorded gets the best guess.
        repeatable: Leaves out the kernels whose results may differ from run to run.
        rows: A sample of the job's rows. Without one, each row is taken to hold one padded text.
        recorded: An earlier `record()`, whose choices stand if it is from the same chip and JAX.
        crash_folder: Another place to note crashes in, for a job that may start again on another machine.
        all_hosts: Whether every host traces the same code. The first one then decides for all.
    """

    def __init__(
        self,
        *,
        gradients: bool,
        tune: bool = True,
        repeatable: bool = False,
        rows: Rows | None = None,
        recorded: Any = None,
        crash_folder: Path | None = None,
        all_hosts: bool = False,
    ) -> None:
        self.gradients = gradients
        self.tune = tune
        self.repeatable = repeatable
        self.rows = rows
        self.decisions: dict[str, Decision] = {}
        self._chosen: dict[str, str] = {}
        self._recorded = recorded
        self._crash_folder = crash_folder
        self._all_hosts = all_hosts and jax.process_count() > 1
        self._seconds_left = BUDGET_SECONDS
        self._deferred: dict[str, _Request] | None = None  # only while `traced` guesses
        self._guesses: dict[str, str] = {}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Makes this the active tuner. Each new problem is then tuned at the moment that it is traced."""
        if jax.default_backend() == "cpu" and not devices.interpreting.value:
            yield  # there is nothing to choose, and models can share their compiled programs
            return
        self._seconds_left = BUDGET_SECONDS
        with _scope(_Scope(self, guessing=self._deferred is not None)):
            yield

    def traced(self, trace: Callable[[], T]) -> T:
        """Calls `trace()` and tunes all its problems together, so that they compile in parallel and share the time.

        It is traced with the choices that are known or likely, and again only if a trial overturns one.
        """
        start = time.monotonic()
        deferred: dict[str, _Request] = {}
        self._deferred = deferred
        try:
            with self.in_force():
                result = trace()
        finally:
            self._deferred = None
        second_trace_seconds = min(time.monotonic() - start, BUDGET_SECONDS / 2)
        self._decide(deferred, BUDGET_SECONDS - second_trace_seconds)
        if all(self.decisions[key].winner == self._guesses[key] for key in deferred):
            return result
        with self.in_force():
            return trace()

    def choose(self, problem: Problem, implementation: str = "auto") -> str:
        """The name of the candidate to use: any, or a variant of that implementation."""
        name = self._choose(problem, implementation)
        self._chosen[str(problem)] = name
        return name

    def kernels(self, operation: str) -> list[str]:
        """The candidates that were chosen for an operation, at any shape."""
        return sorted({name for problem, name in self._chosen.items() if problem.startswith(f"{operation} (")})

    def record(self) -> dict[str, Any]:
        """The choices and their timings, as JSON for a run folder."""
        decisions = self._recorded_decisions() | self.decisions
        return cache.machine() | {"choices": {key: decision.to_json() for key, decision in decisions.items()}}

    def _recorded_decisions(self) -> dict[str, Decision]:
        """The decisions in the record, if it is whole and from this chip and JAX."""
        try:
            if any(self._recorded[name] != value for name, value in cache.machine().items()):
                return {}
            found = {key: Decision.from_json(record) for key, record in self._recorded["choices"].items()}
        except (AttributeError, KeyError, TypeError):
            return {}
        return {key: decision for key, decision in found.items() if decision}

    def _choose(self, problem: Problem, implementation: str) -> str:
        request = self._request(problem, implementation)
        if request.eligible == (XLA,):
            return XLA
        key = str(problem)
        if implementation != "auto":
            key += f", {implementation} only"
        if self.repeatable:
            key += ", repeatable"
        if not self.tune:
            recorded = self._recorded_decisions().get(key)
            return str(recorded.winner) if recorded and recorded.winner in request.eligible else request.eligible[0]
        if key in self.decisions:
            return str(self.decisions[key].winner)
        if self._deferred is not None:
            self._deferred[key] = request
            earlier = self._earlier_result(key, request)
            guess = str(earlier.decision.winner) if earlier else request.eligible[0]
            return self._guesses.setdefault(key, guess)
        start = time.monotonic()
        self._decide({key: request}, min(self._seconds_left, BUDGET_SECONDS * SHARE_OF_ONE_SHAPE))
        self._seconds_left -= time.monotonic() - start
        return str(self.decisions[key].winner)

    def _request(self, problem: Problem, implementation: str) -> _Request:
        names = [name for name in problem.candidates if implementation in ("auto", implementation_of(name))]
        if self.repeatable:
            names = [name for name in names if implementation_of(name) not in NOT_REPEATABLE]
        if not names:
            raise InputError(f"kernels.repeatable=true leaves out {implementation}, which model.attention asks for")
        tried = {name: problem.candidates[name] for name in (*names, problem.reference)}
        return _Request(problem._replace(candidates=tried), tuple(names))

    def _earlier_result(self, key: str, request: _Request) -> _Result | None:
        """An earlier decision that still applies."""
        recorded = self._recorded_decisions().get(key)
        if recorded and recorded.winner in request.eligible:
            return _Result(recorded, "as recorded in the run")
        cached = Decision.from_json(cache.ResultCache(cache.machine_folder()).get(key))
        # A newer cuDNN, say, brings candidates that have not been timed.
        if cached and cached.winner in request.eligible and cached.trials.keys() >= set(request.eligible):
            return _Result(cached, "as timed before")
        return None

    def _decide(self, requests: Mapping[str, _Request], seconds: float) -> None:
        """Adds a decision for each request to `decisions`, and logs it."""
        if not requests:
            return
        get_results = self._first_hosts_results if self._all_hosts else self._results
        for key, (decision, source) in get_results(requests, seconds).items():
            if decision.winner is None:
                raise InputError(f"no kernel works for {key}, so use model.attention=auto. {decision.faults}")
            self.decisions[key] = decision
            log.info(f"Kernel for {key}, {source}: {decision}")

    def _results(self, requests: Mapping[str, _Request], seconds: float) -> dict[str, _Result]:
        """The earlier result for each request that has one, and new trials for the others."""
        results = {}
        untried = {}
        for key, request in requests.items():
            if earlier := self._earlier_result(key, request):
                results[key] = earlier
            else:
                untried[key] = request
        if untried:
            all_trials = run_trials([request.problem for request in untried.values()], self._crash_log(), seconds)
            for (key, request), trials in zip(untried.items(), all_trials, strict=True):
                decision = Decision.among(request.eligible, trials, self.repeatable)
                results[key] = _Result(decision, "timed now")
                if decision.is_final:
                    cache.ResultCache(cache.machine_folder()).put(key, decision.to_json())
        return {key: results[key] for key in requests}

    def _crash_log(self) -> CrashLog:
        folders = [cache.crash_folder()]
        if self._crash_folder:
            folders.append(self._crash_folder / cache.machine_name())
        return CrashLog(folders)

    def _first_hosts_results(self, requests: Mapping[str, _Request], seconds: float) -> dict[str, _Result]:
        """The first host's `_results`, on every host. An error reaches them too, or they would wait for ever."""
        message: dict[str, Any] = {}
        if jax.process_index() == 0:
            try:
                results = self._results(requests, seconds)
                message["results"] = {key: (found.to_json(), source) for key, (found, source) in results.items()}
            except DeviceLostError:
                raise  # nothing can be sent. The others stop when they miss this process.
            except Exception as error:
                message["error"] = f"{type(error).__name__}: {first_line(error)}"
        message = in_thread(_from_first_host, message).result()
        if "error" in message:
            raise InputError(f"the first host could not try the kernels ({message['error']})")
        received = {key: (Decision.from_json(record), source) for key, (record, source) in message["results"].items()}
        return {key: _Result(decision, source) for key, (decision, source) in received.items() if decision}


def _from_first_host(value: Any) -> Any:
    """The first host's JSON value, on every host."""
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    return json.loads(multihost_utils.broadcast_one_to_all(np.resize(data, size)).astype(np.uint8).tobytes())
