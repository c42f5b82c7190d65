"""Decides which kernel does each operation of a job."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Int

from transformer_jax.errors import InputError
from transformer_jax.kernels import devices
from transformer_jax.kernels.tuning import cache, trials
from transformer_jax.kernels.tuning.trials import NOT_REPEATABLE, UNTRIED, XLA, Problem, Trial, implementation_of

log = logging.getLogger(__name__)

T = TypeVar("T")

BUDGET_SECONDS = 25.0  # for all of a job's trials. With a last trial and a second trace, that stays under 30.

_active = jax.make_user_context((None, None))  # the tuner, and a mark of its pass; both are in jit's cache key


def active_tuner() -> "Tuner | None":
    """The tuner that the code being traced should ask, if there is one."""
    return _active.value[0]


class Rows(NamedTuple):
    """A batch of the job's own rows. A kernel's time depends on how they are packed."""

    targets: Int[np.ndarray, "rows width"]  # segment ids
    sources: Int[np.ndarray, "rows source_width"]  # the same, unless the model is a translator
    most_segments: int  # in any row of the job


class Decision(NamedTuple):
    """The kernel for a problem, and the trials that it won."""

    winner: str | None  # None if the user named an implementation that turned out to be faulty
    trials: dict[str, Trial]

    def to_json(self) -> dict[str, Any]:
        return {"winner": self.winner, "trials": {name: trial._asdict() for name, trial in self.trials.items()}}

    @staticmethod
    def from_json(record: Any) -> "Decision | None":
        """None for anything that `to_json` did not make."""
        try:
            return Decision(record["winner"], {name: Trial(**trial) for name, trial in record["trials"].items()})
        except (AttributeError, KeyError, TypeError):
            return None

    def __str__(self) -> str:
        timed = sorted((trial.ms, name) for name, trial in self.trials.items() if trial.ms is not None)
        sentences = [f"{self.winner}."]
        if timed:
            sentences.append(f"In ms: {', '.join(f'{name} {ms:.3g}' for ms, name in timed)}.")
        sentences += [f"Not {name}: {trial.fault}." for name, trial in self.trials.items() if trial.fault]
        if not self.trials[str(self.winner)].repeats:
            sentences.append("Its results may not repeat bitwise; kernels.repeatable=true leaves such kernels out.")
        return " ".join(sentences)


class _Question(NamedTuple):
    problem: Problem
    eligible: tuple[str, ...]  # the candidates that may win, with the best guess first


class Tuner:
    """Chooses the kernels of the code that is traced while it is in force.

    Args:
        gradients: Whether the job takes them, so that the backward passes count too.
        tune: If false, nothing is tried and each best guess is taken.
        repeatable: Leaves out the kernels whose results may differ from run to run.
        rows: A sample of the job's rows. Without one, each row is taken to hold one padded text.
        recorded: An earlier `record()`, whose choices stand if it is from the same chip and JAX.
        all_hosts: Whether every host traces the same code. The first one then decides for all.
    """

    def __init__(
        self,
        *,
        gradients: bool,
        tune: bool = True,
        repeatable: bool = False,
        rows: Rows | None = None,
        recorded: Mapping[str, Any] | None = None,
        all_hosts: bool = False,
    ) -> None:
        self.gradients = gradients
        self.tune = tune
        self.repeatable = repeatable
        self.rows = rows
        self.decisions: dict[str, Decision] = {}
        self._chosen: dict[str, str] = {}
        self._recorded = recorded or {}
        self._all_hosts = all_hosts and jax.process_count() > 1
        self._seconds_left = BUDGET_SECONDS
        self._deferred: dict[str, tuple[_Question, str]] | None = None  # with the answer that was assumed

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Each new problem is settled as it is traced."""
        if jax.default_backend() == "cpu" and not devices.interpreting.value:
            yield  # there is nothing to choose, and models can share their compiled programs
            return
        with _active((self, self._deferred is None)):
            yield

    def traced(self, trace: Callable[[], T]) -> T:
        """`trace()`, with all its problems settled together, so that they compile side by side and share the time.

        It is traced with the answers that are known or likely, and again only if a trial overturns one.
        """
        start = time.monotonic()
        deferred: dict[str, tuple[_Question, str]] = {}
        self._deferred = deferred
        try:
            with self.in_force():
                result = trace()
        finally:
            self._deferred = None
        self._seconds_left -= time.monotonic() - start  # kept back for the second trace
        self._settle({key: question for key, (question, _) in deferred.items()})
        if all(self.decisions[key].winner == assumed for key, (_, assumed) in deferred.items()):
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
        return cache.machine() | {"choices": {key: decision.to_json() for key, decision in self.decisions.items()}}

    def _choose(self, problem: Problem, implementation: str) -> str:
        question = self._question(problem, implementation)
        if not self.tune or question.eligible == (XLA,):
            return question.eligible[0]
        key = str(problem) + "".join([f", {implementation} only"] * (implementation != "auto"))
        key += ", repeatable" * self.repeatable
        if key not in self.decisions and self._deferred is not None:
            known = self._known(key, question)
            return self._deferred.setdefault(key, (question, str(known[0].winner) if known else question.eligible[0]))[
                1
            ]
        if key not in self.decisions:
            self._settle({key: question})
        return str(self.decisions[key].winner)

    def _question(self, problem: Problem, implementation: str) -> _Question:
        names = [name for name in problem.candidates if implementation in ("auto", implementation_of(name))]
        if self.repeatable:
            names = [name for name in names if implementation_of(name) not in NOT_REPEATABLE]
        if not names:
            raise InputError(f"kernels.repeatable=true leaves out {implementation}, which model.attention asks for")
        tried = {name: problem.candidates[name] for name in (*names, problem.reference)}
        return _Question(problem._replace(candidates=tried), tuple(names))

    def _known(self, key: str, question: _Question) -> tuple[Decision, str] | None:
        """An earlier decision that still applies, and where it is from."""
        same_machine = all(self._recorded.get(name) == value for name, value in cache.machine().items())
        sources = {
            "as recorded in the run": self._recorded.get("choices", {}).get(key) if same_machine else None,
            "as timed before": cache.ResultCache(cache.machine_folder()).get(key),
        }
        for source, record in sources.items():
            if (decision := Decision.from_json(record)) and decision.winner in question.eligible:
                return decision, source
        return None

    def _settle(self, questions: Mapping[str, _Question]) -> None:
        if not questions:
            return
        answers = self._answer(questions) if not self._all_hosts or jax.process_index() == 0 else {}
        if self._all_hosts:
            answers = trials.in_thread(_from_first_host, answers).result()
        for key, (record, source) in answers.items():
            decision = Decision.from_json(record)
            assert decision
            if decision.winner is None:
                faults = "; ".join(f"{name}: {trial.fault}" for name, trial in decision.trials.items() if trial.fault)
                raise InputError(f"no kernel works for {key}, so use model.attention=auto. {faults}")
            self.decisions[key] = decision
            log.info(f"Kernel for {key}, {source}: {decision}")

    def _answer(self, questions: Mapping[str, _Question]) -> dict[str, tuple[dict[str, Any], str]]:
        """Each question's decision as JSON, and where it is from."""
        answers = {key: known for key, question in questions.items() if (known := self._known(key, question))}
        if new := {key: question for key, question in questions.items() if key not in answers}:
            start, folder = time.monotonic(), cache.machine_folder()
            problems = [question.problem for question in new.values()]
            results = trials.run_trials(problems, cache.CrashLog(folder), max(self._seconds_left, 0))
            for (key, question), tried in zip(new.items(), results, strict=True):
                decision = self._decide(question, tried)
                answers[key] = decision, "timed now"
                if tried[question.problem.reference].ms is not None:  # or a later start may have the time or memory
                    cache.ResultCache(folder).put(key, decision.to_json())
            self._seconds_left -= time.monotonic() - start
        return {key: (answers[key][0].to_json(), answers[key][1]) for key in questions}

    def _decide(self, question: _Question, tried: dict[str, Trial]) -> Decision:
        """The fastest that is right. Failing any, XLA, or what the user named unless it proved faulty."""
        right = [name for name in question.eligible if tried[name].ms is not None]
        right = [name for name in right if tried[name].repeats or not self.repeatable or name == XLA]
        if right:
            return Decision(min(right, key=lambda name: tried[name].ms or 0), tried)
        if XLA in question.eligible:
            return Decision(XLA, tried)
        return Decision(next((name for name in question.eligible if tried[name] in UNTRIED), None), tried)


def _from_first_host(value: Any) -> Any:
    """The first host's JSON value, on every host."""
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    return json.loads(multihost_utils.broadcast_one_to_all(np.resize(data, size)).astype(np.uint8).tobytes())
