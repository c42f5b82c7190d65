"""Batches: what one holds, which rows each step gets, and their way onto the devices."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Float, Int

from transformer_jax.parallel import sharding

ROW_MULTIPLE = 8  # a batch's rows are a multiple of this, so that the usual meshes divide them
PREFETCH = 2  # batches that are built ahead of the one in use

RowNumbers = Int[np.ndarray, " rows"]


class Batch(NamedTuple):
    """A batch is a model's inputs, the token that it should predict at each position, and how much each one counts."""

    inputs: dict[str, Any]  # the module's keyword arguments, each [rows, length]
    labels: Int[Any, "rows length"]
    weights: Float[Any, "rows length"]  # 0 where nothing is scored


class Batches(Protocol):
    """A source of batches in which batch n depends on n alone. So a resumed run, on any mesh, sees the same ones."""

    @property
    def rows(self) -> int:
        """The number of rows in a whole batch, over all hosts."""

    def batch(self, step: int, rows: RowNumbers | None = None) -> Batch:
        """The batch of a step, counted from 1. With `rows`, only those of it, as a host needs no others."""


class Rows(Protocol):
    """A fixed list of rows, such as a packed corpus."""

    def __len__(self) -> int: ...

    def batch(self, rows: RowNumbers) -> Batch:
        """The rows with these numbers. Those past the end are all padding."""


@dataclasses.dataclass(frozen=True)
class ShuffledBatches:
    """The batches of training. Epochs follow each other with no gap, each in a new order."""

    data: Rows
    rows: int
    seed: int

    def batch(self, step: int, rows: RowNumbers | None = None) -> Batch:
        numbers = self.row_numbers(step)
        return self.data.batch(numbers if rows is None else numbers[rows])

    def row_numbers(self, step: int) -> RowNumbers:
        """The rows of the data that make up a step's batch."""
        total = len(self.data)
        epochs, places = np.divmod((step - 1) * self.rows + np.arange(self.rows), total)
        parts = [_epoch_order(self.seed, int(epoch), total)[places[epochs == epoch]] for epoch in np.unique(epochs)]
        return np.concatenate(parts)


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, total: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(total)


@dataclasses.dataclass(frozen=True)
class OrderedBatches:
    """The batches of evaluation. Each row comes once, in order, and padding fills the last batch."""

    data: Rows
    rows: int

    @property
    def steps(self) -> range:
        return range(1, -(-len(self.data) // self.rows) + 1)

    def batch(self, step: int, rows: RowNumbers | None = None) -> Batch:
        return self.data.batch(self.first_row(step) + (np.arange(self.rows) if rows is None else rows))

    def first_row(self, step: int) -> int:
        return (step - 1) * self.rows


def batch_rows(batch_tokens: int, row_length: int) -> int:
    """The number of rows that comes closest to `batch_tokens` positions. It is the same on any mesh."""
    return max(1, round(batch_tokens / row_length / ROW_MULTIPLE)) * ROW_MULTIPLE


def device_batches(batches: Batches, steps: Iterable[int], mesh: Mesh) -> Iterator[Batch]:
    """Each step's batch, sharded by row and built ahead of time. A host builds only the rows of its own devices."""
    by_row = NamedSharding(mesh, sharding.ROWS)
    is_local = np.zeros(batches.rows, bool)
    for index in by_row.addressable_devices_indices_map((batches.rows,)).values():
        is_local[index] = True
    local_rows = np.flatnonzero(is_local)

    def to_devices(local: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(by_row, local, (batches.rows, *local.shape[1:]))

    def build(step: int) -> Batch:
        return jax.tree.map(to_devices, batches.batch(step, local_rows))

    return _prefetched(build, steps)


def _prefetched(build: Callable[[int], Batch], steps: Iterable[int]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1) as pool:
        ahead: collections.deque = collections.deque()
        for step in steps:
            ahead.append(pool.submit(build, step))
            if len(ahead) > PREFETCH:
                yield ahead.popleft().result()
        for future in ahead:
            yield future.result()
