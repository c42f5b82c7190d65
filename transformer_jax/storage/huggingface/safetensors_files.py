"""The safetensors files of a folder, one or sharded, read a tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from transformer_jax.errors import InputError
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface.folder_layout import WEIGHTS, WEIGHTS_INDEX
from transformer_jax.storage.saved import FLOAT_TYPES


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        raise InputError(f"{folder} has no {WEIGHTS}. Other formats are not read, because loading them can run code")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_file_name, weight_map.values())):
        raise InputError(f"{index} is damaged: its weight_map must name files beside it")
    return [folder / shard for shard in sorted(set(weight_map.values()))]


class _Location(NamedTuple):
    path: Path
    stored_name: str
    stored_type: str


class StoredTensors:
    """An index of a folder's tensors. `rename` gives the name to list each one under, or None to leave it out."""

    def __init__(self, folder: Path, rename: Callable[[str], str | None]) -> None:
        files = weight_files(folder)
        self.source = files[0] if len(files) == 1 else folder / WEIGHTS_INDEX  # for messages
        self._locations: dict[str, _Location] = {}
        for path in files:
            with _open(path) as file:
                stored_names = file.keys()
                for stored_name in stored_names:
                    if name := rename(stored_name):
                        self._locations[name] = _Location(path, stored_name, file.get_slice(stored_name).get_dtype())

    @property
    def names(self) -> set[str]:
        return set(self._locations)

    def dtype(self, name: str) -> np.dtype:
        path, stored_name, stored_type = self._locations[name]
        if stored_type not in FLOAT_TYPES:
            raise InputError(f"{path}: {stored_name} has the type {stored_type}, which is not supported")
        return np.dtype(FLOAT_TYPES[stored_type])

    def read(self, name: str, expected_shape: list[int] | None = None) -> np.ndarray:
        self.dtype(name)  # refuses a type that NumPy may lack
        path, stored_name, _ = self._locations[name]
        with _open(path) as file:  # closed each time, so that the pages read do not pile up in memory
            header = file.get_slice(stored_name)
            if expected_shape is not None and header.get_shape() != expected_shape:
                raise InputError(
                    f"{path}: {stored_name} has the shape {header.get_shape()}, "
                    f"but config.json implies {expected_shape}"
                )
            return file.get_tensor(stored_name)

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are stored, with different values."""
        if first not in self._locations or second not in self._locations:
            return False
        return not np.array_equal(self.read(first), self.read(second))

    def merge(self, duplicate: str, original: str) -> None:
        """Lists a tensor that may be stored under either name, or both, as `original` alone."""
        if duplicate in self._locations:
            self._locations.setdefault(original, self._locations.pop(duplicate))


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
