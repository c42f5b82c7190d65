"""Reading a request's input into a row of its own, which can then enter a batch.

A source is encoded at once. A prompt is read a chunk at a time, so that the batch can take steps in between.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int, PyTree

from transformer_jax.engine.batch import Program, forced_tokens, row_inputs
from transformer_jax.engine.planning import BatchShape
from transformer_jax.engine.prefix_cache import short_chunk_length
from transformer_jax.engine.requests import Request, ScoredToken
from transformer_jax.engine.runners import Lengths, Started, Tokens
from transformer_jax.engine.strategies import RowInputs, State, Strategy
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.parallel import sharding
from transformer_jax.weights.padding import unpadded

MOST_TOP_TOKENS = 20  # the likeliest tokens that can be reported for each position

Hidden = Float[Array, "1 chunk width"]


class TopTokens(NamedTuple):
    """The likeliest tokens at some positions, likeliest first."""

    tokens: Int[Array, "positions top"]
    log_probs: Float[Array, "positions top"]

    @classmethod
    def of(cls, logits: Float[Array, "positions vocab"], log_totals: Float[Array, " positions"]) -> "TopTokens":
        largest, tokens = jax.lax.top_k(logits, min(MOST_TOP_TOKENS, logits.shape[1]))
        return cls(tokens, largest - log_totals[:, None])

    def at(self, position: int, count: int) -> dict[int, float]:
        return dict(zip(self.tokens[position, :count].tolist(), self.log_probs[position, :count].tolist(), strict=True))


class Reading:
    """A request on its way into a cache of one row and `length` tokens, on the mesh in force."""

    def __init__(
        self, program: Program, variables: PyTree, vocab_size: int, request: Request, limit: int, length: int
    ) -> None:
        self.scored_prompt: list[ScoredToken] = []  # from its second token on, if the request `scores_prompt`
        self._program = program
        self._variables = variables
        self._vocab_size = vocab_size
        self._request = request
        self._limit = limit
        self._length = length
        self._cache: PyTree = None
        self._tokens_read = 0

    def advance(self) -> State | None:
        """Reads some more. Returns the row's state once all is read."""
        started = self._encode_source() if self._program.runner.reads_source else self._read_chunk()
        if started is None:
            return None
        # All but the cache is small, and has room for the whole context. So only the cache ever changes its length.
        strategy = self._program.strategy
        context = self._program.runner.max_length
        shape = BatchShape(rows=1, refill_rows=1, input_length=context, steps=context)
        inputs = row_inputs([self._request], [self._limit], shape)
        if strategy.forces_tokens:
            inputs = inputs._replace(forced=forced_tokens([self._request], shape))
        return _start_from(strategy, context, started._replace(cache=None), inputs)._replace(cache=started.cache)

    def _encode_source(self) -> Started:
        request = self._request
        source = _padded(request.tokens, self._length)
        cache = _encode(self._program, self._variables, source, _one(len(request.tokens)))
        start_token = self._program.runner.start_token if request.start_token is None else request.start_token
        return Started(cache, start_tokens=_one(start_token))

    def _read_chunk(self) -> Started | None:
        module = self._program.runner.module
        prompt = self._request.tokens
        chunk_length = short_chunk_length(self._program.runner.max_length)
        start = self._tokens_read
        chunk = prompt[start : start + chunk_length]
        self._tokens_read += len(chunk)

        if start == 0:
            self._cache = empty_cache(self._program, self._length, self._variables)
        hidden, self._cache = _extend(
            module, self._variables, self._cache, _padded(chunk, chunk_length), _one(len(chunk))
        )
        if self._request.scores_prompt:
            self._score(hidden, labels=prompt[start + 1 : start + 1 + chunk_length])
        if self._tokens_read < len(prompt):
            return None
        return Started(self._cache, logits=_logits_at(module, self._variables, hidden, _one(len(chunk) - 1)))

    def _score(self, hidden: Hidden, labels: Sequence[int]) -> None:
        module = self._program.runner.module
        padded_labels = _padded(labels, hidden.shape[1])
        found = _label_scores(module, self._vocab_size, self._variables, hidden, padded_labels)
        log_probs, top = jax.device_get(found)
        count = self._request.top_tokens or 0
        self.scored_prompt += [
            ScoredToken(label, float(log_probs[index]), top.at(index, count)) for index, label in enumerate(labels)
        ]


def _one(value: int | None) -> Any:
    return np.array([value], np.int32)


def _padded(tokens: Sequence[int], length: int) -> Any:
    row = np.zeros((1, length), np.int32)
    row[0, : len(tokens)] = tokens
    return row


@functools.partial(jax.jit, static_argnums=(0, 1))
def empty_cache(program: Program, length: int, variables: PyTree) -> PyTree:
    """A cache of one row, with room for `length` tokens and none in it."""
    runner = program.runner
    input_length, steps = (length, length) if runner.reads_source else (1, length - 1)

    def start(variables: PyTree) -> Started:
        tokens = jnp.zeros((1, input_length), jnp.int32)
        return runner.start(unpadded(variables), tokens, jnp.ones(1, jnp.int32), program.strategy.beams, steps)

    return sharding.constrain_decoding(jax.tree.map(jnp.zeros_like, jax.eval_shape(start, variables).cache))


@functools.partial(jax.jit, static_argnums=0)
def _encode(program: Program, variables: PyTree, source: Tokens, lengths: Lengths) -> PyTree:
    started = program.runner.start(unpadded(variables), source, lengths, program.strategy.beams, source.shape[1])
    return sharding.constrain_decoding(started.cache)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _extend(
    module: nn.Module, variables: PyTree, cache: KVCache, tokens: Tokens, lengths: Lengths
) -> tuple[Hidden, KVCache]:
    """`DecoderOnly.extend` without its last step. The hidden states give the next logits, and the prompt's scores."""

    def extend(model: Any) -> tuple[Hidden, KVCache]:
        index = jnp.arange(tokens.shape[1])
        positions = jnp.where(index < lengths[:, None], cache.position[:, None] + index, 0)
        return model.decoder.extend(model.embedding(tokens, positions), lengths, cache, cache.ring.slots)

    return sharding.constrain_decoding(module.apply(unpadded(variables), method=extend))


@functools.partial(jax.jit, static_argnums=0)
def _logits_at(module: nn.Module, variables: PyTree, hidden: Hidden, index: Int[Array, " 1"]) -> Array:
    return sharding.constrain_decoding(module.apply(unpadded(variables), hidden[0, index], method="logits"))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _label_scores(
    module: nn.Module, vocab_size: int, variables: PyTree, hidden: Hidden, labels: Tokens
) -> tuple[Float[Array, " chunk"], TopTokens]:
    padded_logits: Any = module.apply(unpadded(variables), hidden[0], method="logits")
    logits = padded_logits[:, :vocab_size]
    log_totals = jax.nn.logsumexp(logits, axis=-1)
    log_probs = jnp.take_along_axis(logits, labels.T, axis=1)[:, 0] - log_totals
    return sharding.replicate((log_probs, TopTokens.of(logits, log_totals)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start_from(strategy: Strategy, steps: int, started: Started, inputs: RowInputs) -> State:
    return sharding.constrain_decoding(strategy.start_from(started, inputs, steps))
