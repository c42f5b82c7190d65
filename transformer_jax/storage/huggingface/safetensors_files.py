"""The safetensors files of a folder, one or sharded."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface.folder_layout import WEIGHTS, WEIGHTS_INDEX, json_bytes
from transformer_jax.storage.tensor_files import TensorFile, write_tensors
from transformer_jax.weights import lazy
from transformer_jax.weights.lazy import HostArray, LazyArray

SHARD_BYTES = 5 * 10**9  # the most in a file of an export, unless one tensor has more


def weight_files(folder: epath.Path) -> list[epath.Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        raise InputError(f"{folder} has no {WEIGHTS}. Other formats are not read, because loading them can run code")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_file_name, weight_map.values())):
        raise InputError(f"{index} is damaged: its weight_map must name files beside it")
    return [folder / shard for shard in sorted(set(weight_map.values()))]


def write_weight_files(folder: epath.Path, tensors: Mapping[str, HostArray]) -> None:
    """Writes one file, or for a large model several and their index."""
    sizes = {name: tensor.size * tensor.dtype.itemsize for name, tensor in tensors.items()}
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        write_tensors(folder / file_name, {name: tensors[name] for name in names}, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file_name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / WEIGHTS_INDEX).write_bytes(json_bytes(index))


class _Location(NamedTuple):
    file: TensorFile
    stored_name: str
    part: tuple[int, slice] | None = None  # one matrix of a stack, and some rows of it


class StoredTensors:
    """An index of a folder's tensors. `rename` gives the name to list each one under, or None to leave it out."""

    def __init__(self, folder: epath.Path, rename: Callable[[str], str | None]) -> None:
        paths = weight_files(folder)
        self.source = paths[0] if len(paths) == 1 else folder / WEIGHTS_INDEX  # for messages
        self._locations: dict[str, _Location] = {}
        for path in paths:
            file = TensorFile(path)
            for stored_name in file.entries:
                if name := rename(stored_name):
                    self._locations[name] = _Location(file, stored_name)

    @property
    def names(self) -> set[str]:
        return set(self._locations)

    def array(self, name: str, expected_shape: list[int] | None = None) -> LazyArray:
        """A tensor, still unread."""
        file, stored_name, part = self._locations[name]
        array = file.array(stored_name)
        if part:
            array = _part_of(array, *part)
        if expected_shape is not None and list(array.shape) != expected_shape:
            raise InputError(
                f"{file.path}: {stored_name} has the shape {list(array.shape)}, "
                f"but config.json implies {expected_shape}"
            )
        return array

    def read(self, name: str) -> np.ndarray:
        return lazy.values(self.array(name))

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are stored, with different values."""
        if first not in self._locations or second not in self._locations:
            return False
        return not np.array_equal(self.read(first), self.read(second))

    def merge(self, duplicate: str, original: str) -> None:
        """Lists a tensor that may be stored under either name, or both, as `original` alone."""
        if duplicate in self._locations:
            self._locations.setdefault(original, self._locations.pop(duplicate))

    def split(self, name: str, shape: list[int], parts: Mapping[str, tuple[int, slice]]) -> None:
        """Lists a stack of matrices of this shape as its `parts`: by name, a matrix's number and some of its rows."""
        self.array(name, expected_shape=shape)
        if twice := sorted(parts.keys() & self._locations.keys()):
            raise InputError(f"{self.source} holds {twice[0]} twice: on its own, and as a part of {name}")
        location = self._locations.pop(name)
        self._locations |= {part_name: location._replace(part=part) for part_name, part in parts.items()}


def _part_of(stack: LazyArray, matrix: int, rows: slice) -> LazyArray:
    _, row_count, columns = stack.shape
    return LazyArray((len(range(row_count)[rows]), columns), stack.dtype, lambda _: stack.read((matrix,))[rows])


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name
