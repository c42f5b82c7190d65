"""Weights that stay in their files until they are needed, and are then read a tensor at a time.

A tensor is as much of a weight as is read at once: one layer's matrix of a stack, say, or all of a token table. The
functions here take NumPy arrays too, so a tree of parameters may hold both.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import DTypeLike

Index = tuple[int, ...]  # of a tensor in its weight: (), (layer,) or (layer, expert)


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """An array that keeps none of its values. `np.asarray` reads them all, and `array[layer]` reads nothing yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]  # gives one tensor, which its caller must not change
    stacked_axes: int = 0  # the number of leading axes along which the tensors are stacked

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensor_size(self) -> int:
        return math.prod(self.shape[self.stacked_axes :])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["HostArray"]:
        return (self[number] for number in range(len(self))) if self.stacked_axes else iter(self.read(()))

    def __getitem__(self, key: Any) -> "HostArray":
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > self.stacked_axes or not all(isinstance(number, int) for number in keys):
            return np.asarray(self)[key]
        outer = tuple(range(size)[number] for size, number in zip(self.shape, keys, strict=False))
        shape = self.shape[len(outer) :]
        return LazyArray(shape, self.dtype, lambda inner: self.read(outer + inner), self.stacked_axes - len(outer))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, self.dtype if dtype is None else dtype)
        for index, tensor in tensors(self):
            whole[index] = tensor
        return whole


HostArray: TypeAlias = np.ndarray | LazyArray


def matrix_stack_axes(shape: tuple[int, ...]) -> int:
    """The `stacked_axes` that make each matrix a tensor."""
    return max(0, len(shape) - 2)


def tensors(array: HostArray) -> Iterator[tuple[Index, np.ndarray]]:
    """Yields each of an array's tensors with its index, in row order."""
    if isinstance(array, LazyArray):
        for index in np.ndindex(array.shape[: array.stacked_axes]):
            yield index, array.read(index)
    else:
        array = np.asarray(array)
        for index in np.ndindex(array.shape[: matrix_stack_axes(array.shape)]):
            yield index, array[index]


def values(array: HostArray) -> np.ndarray:
    """`np.asarray` for a caller that only reads. It makes no copy of a single tensor."""
    return array.read(()) if isinstance(array, LazyArray) and not array.stacked_axes else np.asarray(array)


def transformed(array: LazyArray, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike) -> LazyArray:
    """The array whose tensors go through `function` as they are read. They keep their shape, and become `dtype`."""
    return dataclasses.replace(array, dtype=np.dtype(dtype), read=lambda index: function(array.read(index)))


def astype(array: HostArray, dtype: DTypeLike) -> HostArray:
    if isinstance(array, LazyArray):
        return transformed(array, lambda tensor: np.asarray(tensor, dtype), dtype)
    return np.asarray(array, dtype)


def in_memory(tree: PyTree) -> PyTree:
    """The tree with all its lazy arrays read."""
    leaves, structure = jax.tree.flatten(tree)
    unread = [number for number, leaf in enumerate(leaves) if isinstance(leaf, LazyArray)]
    # The largest tensors come first, so that their passing copies do not add to the peak.
    for number in sorted(unread, key=lambda number: leaves[number].tensor_size, reverse=True):
        leaves[number] = np.asarray(leaves[number])
    return jax.tree.unflatten(structure, leaves)
