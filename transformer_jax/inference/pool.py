"""Decoding in a pool of rows, which take new texts as others finish."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from transformer_jax.models import ModelConfig
from transformer_jax.parallel import sharding

State = Any  # a named tuple with `done` and a `cache`, whose arrays have the rows first


class Sizing(NamedTuple):
    """Of the pools on one device."""

    beams: int  # in all rows: enough to keep the matrix products efficient
    cached: int  # numbers in all rows' caches, or for a large model about half as many as it has weights
    tokens: int  # of the sources or prompts that are read at once
    turns: int  # the texts that a row should get. A CPU pays for each idle row, an accelerator for each step.
    refills: int  # a pool takes new texts once this fraction of it is free
    compilation: float  # takes as long as attending to this many numbers


SIZING = {"cpu": Sizing(512, 2**28, 2**13, 3, 16, 4e9), "accelerator": Sizing(2048, 2**30, 2**16, 1, 4, 4e10)}
FEW_BEAMS = 64  # up to here, a step's time is mostly that of reading the weights


def sizing() -> Sizing:
    return SIZING["cpu" if jax.default_backend() == "cpu" else "accelerator"]


@dataclasses.dataclass(frozen=True)
class Pool:
    """Everything that decides what gets compiled."""

    config: ModelConfig
    rows: int
    group: int  # the rows that are filled at once
    width: int  # of a source or a prompt
    steps: int  # that the cache has room for

    def start(self, variables: PyTree, *inputs: Array) -> State:
        """A state for each row of the inputs. A row of zeros must be done."""
        raise NotImplementedError


def shape_for(config: ModelConfig, texts: int, beams: int, width: int, steps: int) -> tuple[int, int, int, int]:
    """A pool's rows, group, width and steps, on the mesh in force."""
    size, shards = sizing(), sharding.row_shards()
    own = -(-texts // shards)
    wanted = max(1, min(own, FEW_BEAMS // beams), -(-own // size.turns))
    per_row = (beams * steps + width) * 2 * config.decoder_layers * (config.kv_heads or config.heads) * config.head_size
    cached = max(size.cached, 2 * config.decoder_layers * config.width * config.ff_width)
    rows = max(1, min(1 << (wanted - 1).bit_length(), size.beams // beams, cached // per_row))
    group = max(1, min(rows if own <= rows else rows // size.refills, size.tokens // width))
    return rows * shards, group * shards, width, steps


class Queue:
    """The host's side of a pool: which text is in which row, and which still wait. Texts are known by an index."""

    def __init__(self, indices: Sequence[int], inputs: Callable[[Pool, list[int]], Sequence[np.ndarray]]) -> None:
        """`inputs` gives the arguments of `Pool.start` for some texts."""
        self.waiting, self.working, self.inputs = list(reversed(indices)), dict[int, int](), inputs

    def fill(self, pool: Pool, variables: PyTree, state: State | None) -> tuple[State, np.int32]:
        """Starts waiting texts in free rows. Also returns how many rows must be done before the next call."""
        while self.waiting and len(self.working) + pool.group <= pool.rows:
            rows = [row for row in range(pool.rows) if row not in self.working][: pool.group]
            taken = [self.waiting.pop() for _ in rows if self.waiting]
            inputs = [_with_rows(x, pool.group, np) for x in self.inputs(pool, taken)]
            if pool.group == pool.rows:
                state = _start(pool, variables, *inputs)
            else:
                state = _empty(pool, variables, *inputs) if state is None else state
                state = _refill(pool, variables, state, np.array(rows, np.int32), *inputs)
            self.working |= zip(rows, taken, strict=False)
        return state, np.int32(pool.group if self.waiting else pool.rows)

    def release(self, done: Bool[np.ndarray, " rows"]) -> list[tuple[int, int]]:
        """Frees the rows that are done. Returns each with the index of its text."""
        return [(row, self.working.pop(row)) for row in list(self.working) if done[row]]


def with_free_rows(state: State, rows: int) -> State:
    """Grows a state to that many rows."""
    grown = jax.tree.map(lambda x: _with_rows(x, rows, jnp) if x.ndim else x, state)
    return sharding.constrain_decoding(grown._replace(done=grown.done | (jnp.arange(rows) >= len(state.done))))


def _with_rows(x: Any, rows: int, library: Any) -> Any:
    return library.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


@functools.partial(jax.jit, static_argnums=0)
def _start(pool: Pool, variables: PyTree, *inputs: Array) -> State:
    return sharding.constrain_decoding(pool.start(variables, *inputs))


@functools.partial(jax.jit, static_argnums=0)
def _empty(pool: Pool, variables: PyTree, *inputs: Array) -> State:
    group = jax.eval_shape(_start, pool, variables, *inputs)
    return with_free_rows(jax.tree.map(lambda x: jnp.zeros(x.shape and (0, *x.shape[1:]), x.dtype), group), pool.rows)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _refill(pool: Pool, variables: PyTree, state: State, rows: Array, *inputs: Array) -> State:
    new = _start(pool, variables, *inputs)
    merged = jax.tree.map(lambda a, b: a.at[rows].set(b), state._replace(cache=None), new._replace(cache=None))
    return sharding.constrain_decoding(merged._replace(cache=state.cache.replace_rows(rows, new.cache)))
