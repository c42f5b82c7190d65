"""The order of the batches, and their way onto the devices."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Int

from transformer_jax.data.dataset import Batch, Dataset
from transformer_jax.parallel import sharding

ROW_MULTIPLE = 8
PREFETCH = 2


def batch_rows(batch_tokens: int, width: int) -> int:
    """The same on any mesh."""
    return max(1, round(batch_tokens / width / ROW_MULTIPLE)) * ROW_MULTIPLE


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, total: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(total)


def step_rows(seed: int, step: int, rows: int, total: int) -> Int[np.ndarray, " rows"]:
    """The rows of update `step`, counted from 1. Epochs follow each other with no gap, each in a new order."""
    epochs, places = np.divmod((step - 1) * rows + np.arange(rows), total)
    return np.concatenate([_epoch_order(seed, int(e), total)[places[epochs == e]] for e in np.unique(epochs)])


def device_batches(dataset: Dataset, row_lists: Iterable[np.ndarray], mesh: Mesh) -> Iterator[Batch]:
    """A sharded batch for each list of rows, made ahead of time. Each host builds only its own devices' rows."""
    by_row = NamedSharding(mesh, sharding.ROWS)

    def build(rows: np.ndarray) -> Batch:
        own = np.zeros(len(rows), bool)
        for index in by_row.addressable_devices_indices_map(rows.shape).values():
            own[index] = True
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(by_row, x, (len(rows), x.shape[1])),
            dataset.batch(rows[own]),
        )

    return _prefetched(build, row_lists)


def _prefetched(build: Callable[[np.ndarray], Batch], row_lists: Iterable[np.ndarray]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1) as pool:
        ahead: collections.deque = collections.deque()
        for rows in row_lists:
            ahead.append(pool.submit(build, rows))
            if len(ahead) > PREFETCH:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
