"""Between the event loop and the engine: calls queue their texts, and the engine steps on a thread of its own.

All the bookkeeping is done on the event loop, and it touches the engine only between two steps. So nothing is locked.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

from transformer_jax.inference.checks import OVERFLOW
from transformer_jax.server.errors import ApiError, as_api_error
from transformer_jax.server.metrics import Metrics

# Where steps are quick, the device takes several before the host looks: as many as fit in this time.
SECONDS_BETWEEN_LOOKS = 0.02
MOST_STEPS_BETWEEN_LOOKS = 16
FAILURES_UNTIL_UNHEALTHY = 3  # in a row. A lost device fails every new engine too


class AnyEngine(Protocol):
    """What is used of an `Engine`. Its requests and updates have `tokens`, and the last update a `finish_reason`."""

    @property
    def is_idle(self) -> bool: ...

    def submit(self, request: Any) -> int: ...

    def cancel(self, request_id: int) -> None: ...

    def step(self, max_steps: int | None = None) -> list[Any]: ...


class Call:
    """The texts of one HTTP request, each known by its index."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self.waiting = collections.deque[tuple[int, Any]]()  # each index with its request
        self.running: dict[int, int] = {}  # the engine's id for each index
        self.inbox = asyncio.Queue[tuple[int, Any] | ApiError]()
        self.queued_at: float | None = None  # until its first output
        self.most_texts = dispatcher.queue
        self._dispatcher = dispatcher

    def reserve(self, texts: int) -> None:
        """Keeps places in the queue for that many texts, or refuses them. Ask before the work of tokenising them."""
        self._dispatcher.reserve(self, texts)

    def submit(self, requests: Sequence[Any]) -> None:
        """Queues all the requests, or none if the queue has no room for them."""
        self.reserve(len(requests))
        self.waiting.extend(enumerate(requests))
        self.queued_at = time.monotonic()
        self._dispatcher.enqueue(self)

    async def next_update(self) -> tuple[int, Any]:
        """The index of a text and what has happened to it. A failure of any text is raised."""
        item = await self.inbox.get()
        if isinstance(item, ApiError):
            raise item
        if item[1].finish_reason == "numerical_failure":
            raise ApiError(500, OVERFLOW)
        return item

    async def results(self, requests: Sequence[Any]) -> list[Any]:
        """Submits requests that each have a single update, and returns those in order."""
        self.submit(requests)
        found = dict([await self.next_update() for _ in requests])
        return [found[index] for index in range(len(requests))]

    def stop(self, index: int) -> None:
        """Frees a text's row, if it has one."""
        if index in self.running:
            self._dispatcher.release(self.running.pop(index))


class Dispatcher:
    """Gives the engine's rows to the calls in turn, so that a call with many texts does not hold up one with few.

    Args:
        new_engine: Makes the engine, and another if that fails.
        computing: Makes the context in which the engine works.
        rows: The most texts in the engine.
        queue: The most texts that wait for a row.
        metrics: The server's.
    """

    def __init__(
        self,
        new_engine: Callable[[], AnyEngine],
        computing: Callable[[], contextlib.AbstractContextManager],
        rows: int,
        queue: int,
        metrics: Metrics,
    ) -> None:
        self._new_engine = new_engine
        self._engine = new_engine()
        self._computing = computing
        self._rows = rows
        self.queue = queue
        self._metrics = metrics
        self._reserved: dict[Call, int] = {}  # places in the queue, for texts that are being tokenised
        self._turns = collections.deque[Call]()  # those that have waiting texts
        self._running: dict[int, tuple[Call, int]] = {}  # by the engine's id
        self._released: list[int] = []  # ids to cancel after this step
        self._has_work = asyncio.Event()
        self._steps_between_looks = 1
        self._failures = 0  # since the last step that worked
        metrics.running.set_function(lambda: len(self._running))
        metrics.waiting.set_function(self._waiting_texts)

    @property
    def is_healthy(self) -> bool:
        return self._failures < FAILURES_UNTIL_UNHEALTHY

    @contextlib.contextmanager
    def call(self) -> Iterator[Call]:
        """A new call. When the block ends, however it does, its texts leave the queue and their rows."""
        call = Call(self)
        try:
            yield call
        finally:
            self._reserved.pop(call, None)
            if call.waiting:
                self._turns.remove(call)
            for index in list(call.running):
                call.stop(index)

    def reserve(self, call: Call, texts: int) -> None:
        """Keeps a row or a place in the queue for each text, in place of any that the call had. Or it refuses all."""
        self._reserved.pop(call, None)
        if texts > self.queue:
            raise ApiError(400, f"the request has {texts:,} texts, and this server takes {self.queue:,} at once")
        taken = len(self._running) + self._waiting_texts() + sum(self._reserved.values())
        if taken + texts > self._rows + self.queue:
            raise ApiError(429, "the server's queue is full: try again soon", code="rate_limit_exceeded")
        self._reserved[call] = texts

    def enqueue(self, call: Call) -> None:
        del self._reserved[call]
        if call.waiting:
            self._turns.append(call)
            self._has_work.set()

    def release(self, request_id: int) -> None:
        del self._running[request_id]
        self._released.append(request_id)

    async def run(self) -> NoReturn:
        """Works until it is cancelled."""
        loop = asyncio.get_running_loop()
        with concurrent.futures.ThreadPoolExecutor(1, "engine") as thread:
            while True:
                try:
                    self._hand_over()
                    if self._engine.is_idle:
                        self._has_work.clear()
                        await self._has_work.wait()
                    else:
                        self._deliver(await loop.run_in_executor(thread, self._step))
                        self._failures = 0
                except Exception as error:
                    self._failures += 1
                    self._start_afresh(as_api_error(error))

    def _waiting_texts(self) -> int:
        return sum(len(call.waiting) for call in self._turns)

    def _hand_over(self) -> None:
        """Tells the engine what has been released, and fills its free rows."""
        while self._released:
            self._engine.cancel(self._released.pop())
        while self._turns and len(self._running) < self._rows:
            call = self._turns.popleft()
            index, request = call.waiting.popleft()
            if call.waiting:
                self._turns.append(call)
            try:
                request_id = self._engine.submit(request)
            except Exception as error:
                call.inbox.put_nowait(as_api_error(error))
                continue
            call.running[index] = request_id
            self._running[request_id] = call, index
            self._metrics.input_tokens.inc(len(request.tokens))

    def _step(self) -> list[Any]:
        start = time.perf_counter()
        with self._computing():
            updates = self._engine.step(self._steps_between_looks)
        seconds = time.perf_counter() - start
        if seconds < SECONDS_BETWEEN_LOOKS / 2:
            self._steps_between_looks = min(2 * self._steps_between_looks, MOST_STEPS_BETWEEN_LOOKS)
        elif seconds > SECONDS_BETWEEN_LOOKS:
            self._steps_between_looks = max(self._steps_between_looks // 2, 1)
        return updates

    def _deliver(self, updates: Sequence[Any]) -> None:
        for update in updates:
            if update.request_id not in self._running:  # it has been released
                continue
            call, index = self._running[update.request_id]
            if update.finish_reason:
                del self._running[update.request_id], call.running[index]
            if call.queued_at is not None:
                self._metrics.first_output_seconds.observe(time.monotonic() - call.queued_at)
                call.queued_at = None
            self._metrics.output_tokens.inc(len(update.tokens))
            call.inbox.put_nowait((index, update))

    def _start_afresh(self, error: ApiError) -> None:
        """Replaces an engine that has failed. The calls that had texts in it end with the error."""
        for call, _ in self._running.values():
            call.running.clear()
            call.inbox.put_nowait(error)
        self._running.clear()
        self._released.clear()
        self._engine = self._new_engine()
