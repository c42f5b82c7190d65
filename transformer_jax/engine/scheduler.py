"""Continuous batching: as soon as some rows of the batch are done, waiting requests take them over."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax import cancelling
from transformer_jax.engine.batch import DeviceBatch, Program
from transformer_jax.engine.planning import BatchShape, ModelSizes, Planner
from transformer_jax.engine.requests import FinishReason, Hypothesis, Request, Update
from transformer_jax.engine.runners import Runner
from transformer_jax.engine.strategies import RowResults, Strategy
from transformer_jax.errors import InputError
from transformer_jax.parallel import sharding

# Once this share of a batch's requests has outgrown it, the rest wait for a batch that fits every output.
MOST_OUTGROWN = 0.1
FAIR_SAMPLE = 200  # requests: the share is never taken of fewer
NO_STEP_LIMIT = 2**31 - 1


@dataclasses.dataclass
class Job:
    """A request that has not ended, and what the engine remembers of it."""

    id: int
    request: Request
    limit: int  # of new tokens
    reported_tokens: int = 0  # a job that starts again draws the same tokens, and does not report them twice
    has_outgrown: bool = False  # whether it has been in a batch with fewer steps than it needed
    has_failed: bool = False  # whether it has had NaN or infinite logits once

    def fits(self, shape: BatchShape) -> bool:
        return len(self.request.tokens) <= shape.input_length and self.limit <= shape.steps


class Engine:
    """Decodes requests, which may arrive and be cancelled while others run. Each gets the text that it would get alone.

    One batch is on the device at a time. A request that is too long for it waits for the next, and so do all that
    arrive later, so none waits for ever. The engine is for one thread. On several hosts, all make the same calls.

    Args:
        runner: The module, and how it is run.
        variables: The module's variables, on the mesh.
        strategy: Beam search or sampling.
        sizes: The model's, which set how many rows fit.
        mesh: One from `make_mesh`.
    """

    def __init__(self, runner: Runner, variables: PyTree, strategy: Strategy, sizes: ModelSizes, mesh: Mesh) -> None:
        self._program = Program(runner, strategy)
        self._variables = variables
        self._mesh = mesh
        self._planner = Planner(runner, strategy, sizes, sharding.row_shards(mesh))
        self._vocab_size = sizes.vocab_size
        self._ids = itertools.count()
        self._cancelled: list[int] = []  # ids whose cancellation the next step reports

        # Each job is in exactly one of these four.
        self._arrived: dict[int, Job] = {}  # submitted since the last step
        self._for_later_batch: dict[int, Job] = {}  # cannot join this batch
        self._waiting = collections.OrderedDict[int, Job]()  # wait for a row of this batch
        self._running: dict[int, Job] = {}  # by row, where the others are by id

        self._batch: DeviceBatch | None = None
        self._shorter_shapes: list[BatchShape] = []  # the shapes that this batch will move to
        self._started_count = 0  # jobs that this batch has started
        self._outgrown_count = 0  # those of them that needed more steps than it has

    @property
    def is_idle(self) -> bool:
        """Whether every request has had its last update."""
        return not (self._arrived or self._for_later_batch or self._waiting or self._running or self._cancelled)

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which it ends a request."""
        return self._program.strategy.end_ids

    def submit(self, request: Request) -> int:
        """Queues a request, and returns its id. Ids count up from 0. A bad request raises `InputError` here."""
        request = request._replace(sampling=request.sampling.checked())
        self._check(request)
        self._check_extras(request)
        job = Job(next(self._ids), request, self._planner.limit(request))
        self._arrived[job.id] = job
        return job.id

    def cancel(self, request_id: int) -> None:
        """Ends a request and frees its row. The next step reports it. One that has ended already is left alone."""
        queues = self._arrived, self._for_later_batch, self._waiting
        places = [(queue, request_id) for queue in queues if request_id in queue]
        places += [(self._running, row) for row, job in self._running.items() if job.id == request_id]
        for jobs, key in places:
            del jobs[key]
            self._cancelled.append(request_id)

    def step(self, max_steps: int | None = None) -> list[Update]:
        """Fills free rows and decodes on the device, until waiting requests can be given rows or all rows are done.

        With `max_steps`, it returns after at most that many tokens, so that a caller can stream, submit and cancel.
        """
        updates = self._report_cancelled()
        with jax.set_mesh(self._mesh):
            self._admit_arrivals()
            if self._batch is None and self._for_later_batch:
                self._open_batch()
            if batch := self._batch:
                self._shrink_if_all_fit(batch)
                self._fill_free_rows(batch)
                until_done = batch.shape.refill_rows if self._waiting else batch.shape.rows
                results = batch.advance(list(self._running), until_done, max_steps or NO_STEP_LIMIT)
                updates += self._collect(results, batch.shape.steps)
        self._close_batch_if_empty()
        return updates

    def run(self, max_steps: int | None = None) -> Iterator[Update]:
        """Steps until the engine is idle."""
        while not self.is_idle:
            cancelling.check()
            yield from self.step(max_steps)

    def _check(self, request: Request) -> None:
        tokens = request.tokens
        max_length = self._program.runner.max_length
        if not 1 <= len(tokens) <= max_length or self._planner.limit(request) < 1:
            raise InputError(
                f"a request needs at least one token and room for one more, but this has {len(tokens):,} and asks for "
                f"{request.max_tokens:,}, in a model of {max_length:,} positions"
            )
        if request.forced and not self._program.strategy.forces_tokens:
            raise InputError("a request has forced tokens, but the engine's strategy takes none")
        if min(*tokens, *request.forced, 0) < 0 or max(*tokens, *request.forced, 0) >= self._vocab_size:
            raise InputError(f"a request's tokens must be from 0 to {self._vocab_size - 1:,}")
        if not 0 <= request.seed < 2**64:
            raise InputError(f"a request's seed must be from 0 to 2**64 - 1, not {request.seed}")

    def _check_extras(self, request: Request) -> None:
        if request.start_token is not None or request.top_tokens is not None or request.scores_prompt:
            raise InputError("only a FixedEngine takes a request's start_token, top_tokens or scores_prompt")

    def _report_cancelled(self) -> list[Update]:
        updates = [Update(request_id, [], finish_reason="cancelled") for request_id in self._cancelled]
        self._cancelled.clear()
        return updates

    def _admit_arrivals(self) -> None:
        """New requests join the running batch if they fit it, and the batch grows to take them."""
        self._close_batch_if_empty()
        batch = self._batch
        waiting_before = len(self._waiting)
        for job in self._arrived.values():
            if batch and job.fits(batch.shape) and not self._for_later_batch:
                self._waiting[job.id] = job
            else:
                self._for_later_batch[job.id] = job
        self._arrived.clear()
        if batch and len(self._waiting) > waiting_before:
            batch.resize(self._planner.shape_for_arrivals(batch.shape, len(self._running) + len(self._waiting)))
            self._shorter_shapes = [shape for shape in self._shorter_shapes if shape.rows >= batch.shape.rows]

    def _open_batch(self) -> None:
        jobs = self._for_later_batch
        requests = {request_id: jobs[request_id].request for request_id in sorted(jobs)}
        plan = self._planner.plan(requests, fit_every_output=any(job.has_outgrown for job in jobs.values()))
        self._waiting.update((request_id, jobs.pop(request_id)) for request_id in plan.request_ids)
        self._batch = DeviceBatch(self._program, self._variables, plan.shapes[0])
        self._shorter_shapes = plan.shapes[1:]
        self._started_count = 0
        self._outgrown_count = 0

    def _close_batch_if_empty(self) -> None:
        if not (self._waiting or self._running):
            self._batch = None  # which frees its cache

    def _shrink_if_all_fit(self, batch: DeviceBatch) -> None:
        """Moves to the shortest planned shape that fits every job. The last few jobs would not repay the move."""

        def fits_all(shape: BatchShape) -> bool:
            jobs = itertools.chain(self._running.values(), self._waiting.values())
            return all(len(job.request.tokens) <= shape.input_length for job in jobs)

        shape = batch.shape
        while self._waiting and self._shorter_shapes and fits_all(self._shorter_shapes[0]):
            shape = self._shorter_shapes.pop(0)
        batch.resize(shape)

    def _fill_free_rows(self, batch: DeviceBatch) -> None:
        """Starts waiting jobs, always in the same number of rows at once, so that one program serves."""
        count = batch.shape.refill_rows
        free_rows = [row for row in range(batch.shape.rows) if row not in self._running]
        while self._waiting and len(free_rows) >= count:
            jobs = [self._waiting.popitem(last=False)[1] for _ in range(min(count, len(self._waiting)))]
            rows = free_rows[:count]
            del free_rows[:count]
            requests = [job.request for job in jobs]
            batch.start(rows, requests, [job.limit for job in jobs], clear=any(job.has_failed for job in jobs))
            self._running.update(zip(rows, jobs, strict=False))
            self._started_count += len(jobs)

    def _collect(self, results: RowResults, steps: int) -> list[Update]:
        """Frees the rows that are done, and returns what there is to report. Rows have room for `steps` tokens."""
        updates = []
        for row, job in list(self._running.items()):
            if not results.done[row]:
                streams = job.request.stream and self._program.strategy.can_stream
                if streams and results.lengths[row] > job.reported_tokens:
                    updates.append(_update(job, results, row, None))
                continue
            del self._running[row]
            if results.steps[row] >= steps and steps < job.limit:
                self._restart_outgrown(job)
            elif results.failed[row] and not job.has_failed:
                self._retry_failed(job)
            else:
                updates.append(_update(job, results, row, self._finish_reason(results, row)))
        if self._outgrown_count > MOST_OUTGROWN * max(self._started_count, FAIR_SAMPLE):
            self._for_later_batch.update(self._waiting)
            self._waiting.clear()
        return updates

    def _restart_outgrown(self, job: Job) -> None:
        job.has_outgrown = True
        self._outgrown_count += 1
        self._for_later_batch[job.id] = job

    def _retry_failed(self, job: Job) -> None:
        """The fault may be another request's, so the job gets one more try, in a row that is cleared first.

        A refill leaves a row's old keys and values in place, masked out, and no mask hides a NaN.
        """
        job.has_failed = True
        self._waiting[job.id] = job
        self._waiting.move_to_end(job.id, last=False)

    def _finish_reason(self, results: RowResults, row: int) -> FinishReason:
        if results.failed[row]:
            return "numerical_failure"
        last_token = results.tokens[row, results.lengths[row] - 1]
        return "end_token" if int(last_token) in self.end_ids else "length_limit"


def _update(job: Job, results: RowResults, row: int, finish_reason: FinishReason | None) -> Update:
    """The tokens in a row that its job has not yet reported, which now count as reported."""
    if finish_reason == "numerical_failure" and results.scores is not None:
        return Update(job.id, [], finish_reason=finish_reason)  # a failed search has no best hypothesis
    new = slice(job.reported_tokens, int(results.lengths[row]))
    job.reported_tokens = new.stop
    return Update(
        request_id=job.id,
        tokens=results.tokens[row, new].tolist(),
        log_probs=None if results.log_probs is None else results.log_probs[row, new].tolist(),
        score=None if results.scores is None else float(results.scores[row]),
        finish_reason=finish_reason,
        finished=_finished_hypotheses(results, row),
    )


def _finished_hypotheses(results: RowResults, row: int) -> tuple[Hypothesis, ...]:
    if results.finished is None:
        return ()
    found = zip(*(array[row].tolist() for array in results.finished), strict=True)
    return tuple(Hypothesis(tokens[:length], score) for tokens, length, score in found if score > -math.inf)
