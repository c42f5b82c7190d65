"""The parameters in checkpoints, and their mean, read a tensor at a time by any one host."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorstore
from etils import epath
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.storage import checkpoints
from transformer_jax.storage.saved import reading
from transformer_jax.weights.lazy import Index, LazyArray, matrix_stack_axes

BLOCKS_KEPT = 3  # as many weights as one exported tensor joins
MANIFEST = "manifest.ocdbt"  # the root of a store's index. It has a random id, so no two are alike

Block = tuple[tuple[int, int], ...]  # where it starts and ends along each axis


def average_params(directory: epath.Path, steps: Sequence[int]) -> PyTree[LazyArray]:
    """The mean of those checkpoints' parameters. It waits for no other host."""
    items = [_StoredParams(directory / str(step) / "params") for step in steps]

    @functools.lru_cache(BLOCKS_KEPT)
    def read_block(path: str, block: Block) -> np.ndarray:
        blocks = (item.read(path, block) for item in items)
        return next(blocks) if len(items) == 1 else mean(blocks)

    def lazy_array(path: str, shape: tuple[int, ...]) -> LazyArray:
        read = functools.partial(_read_tensor, functools.partial(read_block, path), items[-1], path)
        return LazyArray(shape, np.dtype(np.float32), read, matrix_stack_axes(shape))

    weights = {path: lazy_array(path, shape) for path, shape in items[-1].shapes.items()}
    return traverse_util.unflatten_dict(weights, sep="/")


def mean(arrays: Iterator[np.ndarray]) -> np.ndarray:
    """The float32 mean of some arrays. They are summed in float64, one at a time."""
    total = np.array(next(arrays), np.float64)
    count = 1
    for array in arrays:
        total += array
        count += 1
    total /= count
    return total.astype(np.float32)


class _StoredParams:
    """The parameters of one checkpoint. Orbax restores only whole arrays, so they are read with its TensorStore."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._arrays: dict[str, tensorstore.TensorStore] = {}
        with reading(folder):
            self._manifest = (folder / MANIFEST).read_bytes()
            self.shapes = checkpoints.stored_shapes(folder)
            self._kvstore = checkpoints.open_store(folder)

    def chunk_shape(self, path: str) -> tuple[Any, ...]:
        """The shape of the parts that are stored, each of which can only be read whole."""
        return self._array(path).chunk_layout.read_chunk.shape or ()  # a scalar has none

    def read(self, path: str, block: Block) -> np.ndarray:
        array = self._array(path)
        with self._reading():
            return array[tuple(slice(*bounds) for bounds in block)].read().result()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Refuses what was read, or failed to be, if the folder no longer holds the checkpoint that was opened."""
        try:
            with reading(self._folder):
                yield
        finally:
            if not self._is_still_there():
                raise InputError(
                    f"{self._folder.parent} has been deleted or replaced since it was opened. "
                    "To keep a checkpoint of a run that trains on, export it."
                )

    def _is_still_there(self) -> bool:
        try:
            return (self._folder / MANIFEST).read_bytes() == self._manifest
        except FileNotFoundError:
            return False

    def _array(self, path: str) -> tensorstore.TensorStore:
        if path not in self._arrays:
            name = path.replace("/", ".")
            # A chunk that is missing must be an error, and not zeros.
            spec = {"driver": "zarr", "fill_missing_data_reads": False}
            with self._reading():
                self._arrays[path] = tensorstore.open(spec, kvstore=self._kvstore / f"{name}/", read=True).result()
        return self._arrays[path]


def _read_tensor(read_block: Callable[[Block], np.ndarray], item: _StoredParams, path: str, index: Index) -> np.ndarray:
    """One tensor, out of the block of those that share their chunks with it. Small layers do, and older ones."""
    shape = item.shapes[path]
    block = [(0, size) for size in shape]
    in_block = []
    for axis, (number, chunk) in enumerate(zip(index, item.chunk_shape(path), strict=False)):
        start = number - number % chunk
        block[axis] = start, min(start + chunk, shape[axis])
        in_block.append(number - start)
    return read_block(tuple(block))[tuple(in_block)]
