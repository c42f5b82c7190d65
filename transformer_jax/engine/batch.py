"""A batch of rows on the device, and the compiled programs that start, refill, advance and resize it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from transformer_jax.decoding import loop
from transformer_jax.decoding.constraints import NO_TOKEN
from transformer_jax.decoding.sampling import Sampling
from transformer_jax.engine.planning import BatchShape
from transformer_jax.engine.requests import Request
from transformer_jax.engine.runners import Runner, set_rows
from transformer_jax.engine.strategies import RowInputs, RowResults, State, Strategy
from transformer_jax.parallel import sharding
from transformer_jax.weights.padding import unpadded


class Program(NamedTuple):
    """How the module is run and how tokens are chosen. It is a static argument of `jit`, so each compiles anew."""

    runner: Runner
    strategy: Strategy


class DeviceBatch:
    """The state of every row, on the mesh in force. It does not know which request is in which row."""

    def __init__(self, program: Program, variables: PyTree, shape: BatchShape) -> None:
        self.shape = shape
        self._program = program
        self._variables = variables
        self._state: State = None

    def start(self, rows: Sequence[int], requests: Sequence[Request], limits: Sequence[int], clear: bool) -> None:
        """Starts the requests in `rows`, which are `shape.refill_rows` free rows. Any that are left over stay free.

        With `clear`, the cache of those rows is zeroed first.
        """
        program = self._program
        steps = self.shape.steps
        inputs = row_inputs(requests, limits, self.shape)
        if program.strategy.forces_tokens:
            inputs = inputs._replace(forced=forced_tokens(requests, self.shape))
        if len(rows) == self.shape.rows:
            self._state = _start(program, steps, self._variables, inputs)
            return
        row_indices = np.array(rows, np.int32)
        if self._state is None:
            self._state = _empty(program, steps, self.shape.rows, self._variables, inputs)
        elif clear:
            self._state = _clear(self._state, row_indices)
        self._state = _refill(program, steps, self._variables, self._state, row_indices, inputs)

    def advance(self, rows_in_use: Sequence[int], until_done: int, max_steps: int) -> RowResults:
        """Takes at most `max_steps` steps, until `until_done` rows are done or free. Returns NumPy arrays."""
        is_free = np.ones(self.shape.rows, bool)
        is_free[rows_in_use] = False
        self._state, results = _advance(
            self._program, self._variables, self._state, is_free, np.int32(until_done), np.int32(max_steps)
        )
        return jax.device_get(results)

    def resize(self, shape: BatchShape) -> None:
        """Moves to a shape with no fewer rows, and with no longer inputs and no more steps. Rows keep their places."""
        shrinks = (shape.input_length, shape.steps) != (self.shape.input_length, self.shape.steps)
        if self._state is not None and (shrinks or shape.rows != self.shape.rows):
            self._state = _resize(self._program, shape, shrinks, self._state)
        self.shape = shape


def row_inputs(requests: Sequence[Request], limits: Sequence[int], shape: BatchShape) -> RowInputs:
    def column(values: Sequence, dtype: type) -> Any:
        array: np.ndarray = np.zeros((shape.refill_rows, *np.shape(values[0])), dtype)
        array[: len(values)] = values
        return array

    tokens: Any = np.zeros((shape.refill_rows, shape.input_length), np.int32)
    for row, request in enumerate(requests):
        tokens[row, : len(request.tokens)] = request.tokens
    return RowInputs(
        tokens=tokens,
        lengths=column([len(request.tokens) for request in requests], np.int32),
        limits=column(limits, np.int32),
        sampling=Sampling(
            temperature=column([request.sampling.temperature for request in requests], np.float32),
            top_k=column([request.sampling.top_k for request in requests], np.int32),
            top_p=column([request.sampling.top_p for request in requests], np.float32),
        ),
        key_data=column([divmod(request.seed, 2**32) for request in requests], np.uint32),
    )


def forced_tokens(requests: Sequence[Request], shape: BatchShape) -> Any:
    """A request with more of them than the shape has steps outgrows it, and starts again in a longer one."""
    forced = np.full((shape.refill_rows, shape.steps), NO_TOKEN, np.int32)
    for row, request in enumerate(requests):
        tokens = request.forced[: shape.steps]
        forced[row, : len(tokens)] = tokens
    return forced


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(program: Program, steps: int, variables: PyTree, inputs: RowInputs) -> State:
    return sharding.constrain_decoding(program.strategy.start(program.runner, unpadded(variables), inputs, steps))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(program: Program, steps: int, rows: int, variables: PyTree, inputs: RowInputs) -> State:
    def without_rows(x: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((0, *x.shape[1:]) if x.ndim else (), x.dtype)

    shapes = jax.eval_shape(_start, program, steps, variables, inputs)
    return _with_free_rows(jax.tree.map(without_rows, shapes), rows)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _refill(
    program: Program, steps: int, variables: PyTree, state: State, rows: Int[Array, " n"], inputs: RowInputs
) -> State:
    new = _start(program, steps, variables, inputs)
    cache = program.runner.replace_rows(state.cache, rows, new.cache)
    state = set_rows(state._replace(cache=None), rows, new._replace(cache=None))
    return sharding.constrain_decoding(state._replace(cache=cache))


@functools.partial(jax.jit, donate_argnums=0)
def _clear(state: State, rows: Int[Array, " n"]) -> State:
    cache = jax.tree.map(lambda x: x.at[rows].set(jnp.zeros((), x.dtype)) if x.ndim else x, state.cache)
    return sharding.constrain_decoding(state._replace(cache=cache))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(
    program: Program,
    variables: PyTree,
    state: State,
    is_free: Bool[Array, " rows"],
    until_done: Array,
    max_steps: Array,
) -> tuple[State, RowResults]:
    extend = functools.partial(program.strategy.extend, program.runner, unpadded(variables))
    state = state._replace(done=state.done | is_free)  # this is how a cancelled request stops
    state = loop.advance(extend, state, until_done, max_steps)
    return sharding.constrain_decoding(state), sharding.replicate(program.strategy.results(state))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _resize(program: Program, shape: BatchShape, shrinks: bool, state: State) -> State:
    if shrinks:
        state = program.strategy.shorten(state, shape.steps)._replace(
            # Rows that are too long already must start again: waiting for the last of them could take for ever.
            done=state.done | (state.lengths >= shape.steps),
            cache=program.runner.shrink(state.cache, shape.steps, shape.input_length),
        )
    return _with_free_rows(state, shape.rows)


def _with_free_rows(state: State, rows: int) -> State:
    """Grows a state to that many rows."""

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1)) if x.ndim else x

    is_new = jnp.arange(rows) >= len(state.done)
    state = jax.tree.map(pad, state)
    return sharding.constrain_decoding(state._replace(done=state.done | is_new))
