"""Continuous batching in a few shapes, so that once they are compiled no request waits for the compiler."""

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.engine.fixed.batch import FixedBatch
from transformer_jax.engine.fixed.reading import MOST_TOP_TOKENS, Reading
from transformer_jax.engine.fixed.shapes import Shape, Shapes
from transformer_jax.engine.planning import ModelSizes
from transformer_jax.engine.requests import Request, ScoredToken, Update
from transformer_jax.engine.runners import Runner
from transformer_jax.engine.scheduler import NO_STEP_LIMIT, Engine, Job
from transformer_jax.engine.strategies import State, Strategy
from transformer_jax.errors import InputError
from transformer_jax.parallel import sharding

# A move takes as long as several steps, so a batch moves to a smaller shape only once that has fitted for this many.
STEPS_BEFORE_SHRINKING = 32


class FixedEngine(Engine):
    """An `Engine` for up to `rows` requests at once, each of up to the runner's `max_length` tokens.

    A request is `_arrived` until a row is free, `_waiting` while its input is read, and then `_running`. Each `step`
    reads one chunk of each such input, so a long prompt holds up neither the running rows nor a short prompt.
    The runner's cache must be our `KVCache`, and prompts need a `DecoderOnly` and sampling.
    """

    _batch: FixedBatch | None

    def __init__(
        self, runner: Runner, variables: PyTree, strategy: Strategy, sizes: ModelSizes, mesh: Mesh, rows: int
    ) -> None:
        super().__init__(runner, variables, strategy, sizes, mesh)
        self.shapes = Shapes(rows, runner.max_length, runner.reads_source, sharding.row_shards(mesh))
        self._readings: dict[int, Reading] = {}  # by id, as is the next
        self._steps_taken: dict[int, int] = {}
        self._oversized_steps = 0  # for which the batch has been larger than it need be

    def warm_up(self) -> None:
        """Compiles every program that any request can need, by running each on a made-up one."""
        samples = self._program.strategy.can_stream
        request = Request([0], max_tokens=1, scores_prompt=not self.shapes.reads_source)
        lengths = self.shapes.lengths
        with jax.set_mesh(self._mesh):
            for size in reversed(self.shapes.all):  # each then fits in the memory that the last has freed
                batch = self._new_batch(size)
                for length in dict.fromkeys([size.length, lengths[0], lengths[-1]]):
                    batch.put(0, self._new_reading(request, 1, length).advance(), length)
                batch.put(0, batch.take(0), size.length)
                if samples:
                    batch.top_tokens()
                batch.advance([0], until_done=size.rows, max_steps=1)

    def step(self, max_steps: int | None = None) -> list[Update]:
        """Reads a chunk of each new input, and decodes until a row is done, but at most `max_steps` tokens."""
        updates = self._report_cancelled()
        with jax.set_mesh(self._mesh):
            self._admit_arrivals()
            updates += self._read_inputs()
            if self._running:
                updates += self._decode(max_steps or NO_STEP_LIMIT)
        self._close_batch_if_empty()
        return updates

    def _check_extras(self, request: Request) -> None:
        reads_source = self.shapes.reads_source
        if request.start_token is not None and not reads_source:
            raise InputError("only a translator takes a request's start token")
        if reads_source and (request.top_tokens is not None or request.scores_prompt):
            raise InputError("only a language model scores a request's tokens")
        if not 0 <= (request.top_tokens or 0) <= MOST_TOP_TOKENS:
            raise InputError(f"a request's top_tokens must be from 0 to {MOST_TOP_TOKENS}, not {request.top_tokens}")

    def _admit_arrivals(self) -> None:
        while self._arrived and len(self._waiting) + len(self._running) < self.shapes.rows:
            job = self._arrived.pop(next(iter(self._arrived)))
            if job.request.top_tokens is not None:  # those are known for only one step
                job.request = job.request._replace(stream=True)
            self._waiting[job.id] = job

    def _read_inputs(self) -> list[Update]:
        """Reads on in each input, and gives a row to each that is then read. Returns the prompts' scores."""
        earlier = self._readings
        self._readings = {}  # which drops those of cancelled jobs
        ready: list[tuple[Job, State, int]] = []
        updates = []
        for job in self._waiting.values():
            length = self.shapes.length_for(len(job.request.tokens))
            reading = earlier.get(job.id) or self._new_reading(job.request, job.limit, length)
            state = reading.advance()
            if state is None:
                self._readings[job.id] = reading
                continue
            ready.append((job, state, length))
            self._steps_taken[job.id] = 0
            if job.request.scores_prompt and not job.has_failed:
                updates.append(Update(job.id, [], scored_prompt=reading.scored_prompt))

        if ready or self._running:
            batch = self._batch_for([*self._running.values(), *(job for job, _, _ in ready)])
            free_rows = (row for row in range(batch.size.rows) if row not in self._running)
            for (job, state, length), row in zip(ready, free_rows, strict=False):
                batch.put(row, state, length)
                self._running[row] = self._waiting.pop(job.id)
        return updates

    def _batch_for(self, jobs: list[Job]) -> FixedBatch:
        """A batch with room for a step of these jobs. The running ones are in it."""
        tokens = max(max(len(job.request.tokens), self._cached_tokens(job) + 1) for job in jobs)
        size = self.shapes.smallest(len(jobs), tokens)
        old = self._batch
        if old and old.size == size:
            self._oversized_steps = 0
            return old
        may_stay = self._running and self._oversized_steps < STEPS_BEFORE_SHRINKING
        if old and may_stay and old.size.rows >= len(jobs) and old.size.length >= min(tokens, size.length):
            return old

        self._batch = self._new_batch(size)
        self._oversized_steps = 0
        if old:
            for new_row, old_row in enumerate(self._running):
                self._batch.put(new_row, old.take(old_row), old.size.length)
            self._running = dict(enumerate(self._running.values()))
        return self._batch

    def _decode(self, max_steps: int) -> list[Update]:
        batch = self._batch
        assert batch
        jobs = dict(self._running)
        if batch.size.length < self.shapes.context:  # in the longest shape, each job's limit sees to this
            max_steps = min(max_steps, batch.size.length - max(map(self._cached_tokens, jobs.values())))
        top = batch.top_tokens() if any(job.request.top_tokens is not None for job in jobs.values()) else None
        if top or self._waiting:
            max_steps = 1

        free_rows = batch.size.rows - len(jobs)
        results = batch.advance(list(jobs), free_rows + 1, max_steps)
        steps_taken = {job.id: int(results.steps[row]) for row, job in jobs.items()}
        self._oversized_steps += max(steps - self._steps_taken[id_] for id_, steps in steps_taken.items())
        self._steps_taken = steps_taken

        updates = self._collect(results, self.shapes.context)
        if top is None:
            return updates
        asking = {
            job.id: top.at(row, job.request.top_tokens)
            for row, job in jobs.items()
            if job.request.top_tokens is not None
        }
        return [_scored(update, asking.get(update.request_id)) for update in updates]

    def _cached_tokens(self, job: Job) -> int:
        """How many tokens a job's decoder has read. A sampled translation does not count its start token as a step."""
        return self._steps_taken[job.id] + (1 if self.shapes.reads_source else len(job.request.tokens))

    def _new_batch(self, size: Shape) -> FixedBatch:
        return FixedBatch(self._program, self._variables, size, self.shapes.lengths)

    def _new_reading(self, request: Request, limit: int, length: int) -> Reading:
        return Reading(self._program, self._variables, self._vocab_size, request, limit, length)


def _scored(update: Update, top: dict[int, float] | None) -> Update:
    """The update of one step, with its token `scored` if its job asked for the `top` ones."""
    if top is None:
        return update
    pairs = zip(update.tokens, update.log_probs or (), strict=True)
    return update._replace(scored=[ScoredToken(token, log_prob, top) for token, log_prob in pairs])
