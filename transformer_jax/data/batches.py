"""Batches: what one holds, which rows each step gets, and their way onto the devices."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, runtime_checkable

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


@runtime_checkable
class GroupedRows(Protocol):
    """Rows that are too many for memory. They lie in groups, which are loaded one at a time."""

    @property
    def group_rows(self) -> tuple[int, ...]:
        """How many rows each group has. The rows are numbered through all the groups in turn."""

    def prefetch(self, group: int) -> None:
        """Starts to load a group that will soon be needed."""


@dataclasses.dataclass(frozen=True)
class ShuffledRows:
    """An endless stream of rows. Epochs follow each other with no gap, each in a new order.

    An epoch takes the groups in a random order, and each group's rows in a random order. Most corpora are one group.
    """

    data: Rows
    seed: int

    def batch(self, places: RowNumbers) -> Batch:
        """The rows at these places of the stream, which are counted from 0."""
        batch = self.data.batch(self.row_numbers(places))
        if isinstance(self.data, GroupedRows) and len(places):
            half_a_group = min(self.data.group_rows) // 2
            _, [group], _ = self._locate(places.max(keepdims=True) + half_a_group)
            self.data.prefetch(int(group))
        return batch

    def row_numbers(self, places: RowNumbers) -> RowNumbers:
        """The numbers, in the data, of the rows at these places of the stream."""
        epochs, groups, ranks = self._locate(places)
        first_rows = self._group_rows.cumsum() - self._group_rows
        numbers = first_rows[groups]
        for epoch, group in sorted(set(zip(epochs.tolist(), groups.tolist(), strict=True))):
            is_here = (epochs == epoch) & (groups == group)
            numbers[is_here] += self._row_order(epoch, group)[ranks[is_here]]
        return numbers

    def _locate(self, places: RowNumbers) -> tuple[RowNumbers, RowNumbers, RowNumbers]:
        """Each place's epoch, its group, and how many of that group's rows have come before it."""
        epochs, ranks = np.divmod(np.asarray(places, np.int64), len(self.data))
        groups = np.zeros_like(ranks)
        if len(self._group_rows) == 1:
            return epochs, groups, ranks
        for epoch in np.unique(epochs).tolist():
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self._group_rows))
            sizes = self._group_rows[order]
            starts = sizes.cumsum() - sizes
            is_here = epochs == epoch
            turns = np.searchsorted(starts, ranks[is_here], side="right") - 1
            groups[is_here] = order[turns]
            ranks[is_here] -= starts[turns]
        return epochs, groups, ranks

    @functools.cached_property
    def _group_rows(self) -> Int[np.ndarray, " groups"]:
        return np.array(self.data.group_rows if isinstance(self.data, GroupedRows) else [len(self.data)], np.int64)

    @functools.cached_property
    def _row_order(self) -> Callable[[int, int], RowNumbers]:
        """The order of a group's rows in an epoch. Each stream keeps its own latest ones."""
        seed = self.seed
        group_rows = self._group_rows

        def row_order(epoch: int, group: int) -> RowNumbers:
            entropy = [seed, epoch] if len(group_rows) == 1 else [seed, epoch, group + 1]
            return np.random.default_rng(entropy).permutation(int(group_rows[group]))

        return functools.lru_cache(maxsize=2)(row_order)


@dataclasses.dataclass(frozen=True)
class ShuffledBatches:
    """The batches of training on one corpus: `rows` at a time from its shuffled stream."""

    data: Rows
    rows: int
    seed: int

    def batch(self, step: int, rows: RowNumbers | None = None) -> Batch:
        places = self._places(step)
        return self._stream.batch(places if rows is None else places[rows])

    def row_numbers(self, step: int) -> RowNumbers:
        """The rows of the data that make up a step's batch."""
        return self._stream.row_numbers(self._places(step))

    def _places(self, step: int) -> RowNumbers:
        return (step - 1) * self.rows + np.arange(self.rows)

    @functools.cached_property
    def _stream(self) -> ShuffledRows:
        return ShuffledRows(self.data, self.seed)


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
