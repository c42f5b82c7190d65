"""Reading each step's metrics and speed without making the devices wait."""

import collections
import contextlib
import time
from collections.abc import Iterator
from concurrent import futures
from typing import NamedTuple

import jax

from transformer_jax.training.step import Metrics

SHORTEST_SPAN = 1.0  # in seconds; a busy host may note the end of a step some milliseconds late
SHORTEST_FIRST_SPAN = 0.1  # in seconds, after the first step, which also loads kernels and connects the devices


class FinishedStep(NamedTuple):
    step: int
    metrics: dict[str, float]
    finished_at: float  # by `time.perf_counter`
    is_skipped: bool = False


class StepQueue:
    """The steps that were sent to the devices and are not yet reported.

    The loop reads a step late, and at times two at once. So a thread waits for each step and notes when it finishes.
    """

    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1)
        self._pending: collections.deque[futures.Future[FinishedStep]] = collections.deque()

    def put(self, step: int, metrics: Metrics) -> None:
        self._pending.append(self._thread.submit(_wait_for, step, metrics))

    def take(self, leave: int) -> Iterator[FinishedStep]:
        """Waits for all but the last `leave` steps, oldest first."""
        while len(self._pending) > leave:
            yield self._pending.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _wait_for(step: int, metrics: Metrics) -> FinishedStep:
    on_host = jax.device_get(metrics)._asdict()
    is_skipped = bool(on_host.pop("is_skipped"))
    on_host |= on_host.pop("expert_load")
    numbers = {name: float(value) for name, value in on_host.items() if value is not None}
    return FinishedStep(step, numbers, time.perf_counter(), is_skipped)


class Speedometer:
    """Measures steps per second since the last mark that is at least SHORTEST_SPAN old, or else since the first.

    A job's first step is slow, so it is left out as soon as there are others to measure.
    """

    def __init__(self) -> None:
        self._marks: collections.deque[tuple[int, float]] = collections.deque()  # steps, with their times
        self._paused_seconds = 0.0
        self._counts_first_step = True

    def mark(self, step: int, at: float) -> None:
        self._marks.append((step, at - self._paused_seconds))

    def steps_per_second(self, finished: FinishedStep) -> float:
        now = finished.finished_at - self._paused_seconds
        if self._counts_first_step and len(self._marks) == 1:
            self.mark(finished.step, finished.finished_at)
        while len(self._marks) > 1 and now - self._marks[1][1] >= self._shortest_span:
            self._marks.popleft()
            self._counts_first_step = False
        step, at = self._marks[0]
        return (finished.step - step) / (now - at)

    @property
    def _shortest_span(self) -> float:
        return SHORTEST_FIRST_SPAN if self._counts_first_step else SHORTEST_SPAN

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside does not count. No step may be under way."""
        began = time.perf_counter()
        yield
        self._paused_seconds += time.perf_counter() - began
