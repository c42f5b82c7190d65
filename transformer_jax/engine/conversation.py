"""The engine for the turns of a conversation: one request at a time, each going on from the KV cache of the last."""

import functools
from collections.abc import Sequence

import jax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from transformer_jax.engine.batch import DeviceBatch, Program, row_inputs
from transformer_jax.engine.planning import BatchShape, ModelSizes, bucket
from transformer_jax.engine.prefix_cache import PrefixCache
from transformer_jax.engine.requests import Request
from transformer_jax.engine.runners import KVCacheRunner, Started
from transformer_jax.engine.scheduler import Engine
from transformer_jax.engine.strategies import RowInputs, RowResults, SamplingStrategy, State
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.parallel import sharding

# The cache starts with this many slots, and doubles when a turn needs more. Only then is anything compiled again.
FEWEST_SLOTS = 1024


class ConversationEngine(Engine):
    """An `Engine` that reads of each prompt only what `prefix_cache` lacks, and leaves its KV cache there."""

    def __init__(
        self,
        runner: KVCacheRunner,
        variables: PyTree,
        strategy: SamplingStrategy,
        sizes: ModelSizes,
        mesh: Mesh,
        prefix_cache: PrefixCache,
    ) -> None:
        super().__init__(runner, variables, strategy, sizes, mesh)
        self._prefix_cache = prefix_cache

    def _admit_arrivals(self) -> None:
        self._close_batch_if_empty()
        self._for_later_batch.update(self._arrived)
        self._arrived.clear()

    def _open_batch(self) -> None:
        job = self._for_later_batch.pop(min(self._for_later_batch))
        self._waiting[job.id] = job
        slots = bucket(max(len(job.request.tokens) + job.limit, FEWEST_SLOTS), self._program.runner.max_length)
        rows = sharding.row_shards()
        shape = BatchShape(rows=rows, refill_rows=rows, input_length=slots, steps=slots)
        self._batch = _Turn(self._program, self._variables, shape, self._prefix_cache)

    def _close_batch_if_empty(self) -> None:
        if isinstance(self._batch, _Turn) and not (self._waiting or self._running):
            self._batch.keep_cache()
        super()._close_batch_if_empty()


class _Turn(DeviceBatch):
    """A batch of one request, in its first row. Its cache has `shape.steps` slots for the prompt and the reply."""

    def __init__(self, program: Program, variables: PyTree, shape: BatchShape, prefix_cache: PrefixCache) -> None:
        super().__init__(program, variables, shape)
        self._prefix_cache = prefix_cache
        self._prompt: Sequence[int] = ()
        self._results: RowResults | None = None

    def start(self, rows: Sequence[int], requests: Sequence[Request], limits: Sequence[int], clear: bool) -> None:
        [request] = requests
        if clear:
            self._prefix_cache.clear()
        self._prompt = request.tokens
        module = self._program.runner.module
        logits, cache = self._prefix_cache.read(module, self._variables, request.tokens, self.shape.steps)
        inputs = row_inputs(requests, limits, self.shape)
        self._state = _start_from(self._program.strategy, self.shape.steps, logits, cache, inputs)

    def advance(self, rows_in_use: Sequence[int], until_done: int, max_steps: int) -> RowResults:
        self._results = super().advance(rows_in_use, until_done, max_steps)
        return self._results

    def keep_cache(self) -> None:
        """Hands the cache on. It holds every token that was drawn, as each step ends by reading its token."""
        results = self._results
        if results is None or results.failed[0]:
            self._prefix_cache.clear()
            return
        reply = results.tokens[0, : results.lengths[0]].tolist()
        self._prefix_cache.keep([*self._prompt, *reply], self._state.cache)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _start_from(strategy: SamplingStrategy, steps: int, logits: Array, cache: KVCache, inputs: RowInputs) -> State:
    return sharding.constrain_decoding(strategy.start_from(Started(cache, logits=logits), inputs, steps))
