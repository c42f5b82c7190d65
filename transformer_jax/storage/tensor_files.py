"""Safetensors files, on a disk or in a bucket, read and written a tensor at a time.

The safetensors library reads only files that it can map, and writes only tensors that are all in memory. A file is the
length of its header in 8 bytes, the header in JSON, and the tensors' bytes end to end.
"""

import json
import math
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from etils import epath
from pydantic import Field, TypeAdapter, ValidationError

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage.saved import FLOAT_TYPES, reading
from transformer_jax.weights import lazy
from transformer_jax.weights.lazy import HostArray, Index, LazyArray

LENGTH_BYTES = 8
LONGEST_HEADER = 10**8  # the format's limit
METADATA = "__metadata__"

Size = Annotated[int, Field(ge=0, strict=True)]


class _Entry(NamedTuple):
    """What the header says of one tensor."""

    type_name: str
    shape: tuple[Size, ...]
    start: Size  # from the end of the header
    end: Size


def _parse_header(encoded: bytes) -> tuple[dict[str, str], dict[str, _Entry]]:
    """The metadata, and each tensor's entry by its name."""
    try:
        header = TypeAdapter(dict[str, Any]).validate_json(encoded)
        metadata = TypeAdapter(dict[str, str]).validate_python(header.pop(METADATA, None) or {})
        fields = {name: (entry["dtype"], entry["shape"], *entry["data_offsets"]) for name, entry in header.items()}
        return metadata, TypeAdapter(dict[str, _Entry]).validate_python(fields)
    except (ValidationError, KeyError, TypeError):
        raise ValueError("its header is not that of a safetensors file") from None


class TensorFile:
    """A file whose header has been read and checked."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        with reading(path):
            self._bytes = _LocalBytes(path) if files.is_local(path) else _BucketBytes(path)
            length = int.from_bytes(self._bytes.read(0, LENGTH_BYTES).tobytes(), "little")
            if length > min(LONGEST_HEADER, self._bytes.size):
                raise ValueError("it has no safetensors header")
            self.metadata, self.entries = _parse_header(self._bytes.read(LENGTH_BYTES, length).tobytes())
            self._data_start = LENGTH_BYTES + length
            self._check_entries()

    def array(self, name: str) -> LazyArray:
        """One of the file's tensors, still unread. If it is a stack of matrices, each can be read alone."""
        entry = self.entries[name]
        if entry.type_name not in FLOAT_TYPES:
            raise InputError(f"{self.path}: {name} has the type {entry.type_name}, which is not supported")
        dtype = np.dtype(FLOAT_TYPES[entry.type_name])
        stacked_axes = lazy.matrix_stack_axes(entry.shape)
        stack_shape, shape = entry.shape[:stacked_axes], entry.shape[stacked_axes:]
        length = math.prod(shape) * dtype.itemsize

        def read(index: Index) -> np.ndarray:
            number = int(np.ravel_multi_index(index, stack_shape)) if index else 0
            with reading(self.path):
                data = self._bytes.read(self._data_start + entry.start + number * length, length)
            return data.view(dtype).reshape(shape)

        return LazyArray(entry.shape, dtype, read, stacked_axes)

    def _check_entries(self) -> None:
        """The tensors must fill the rest of the file, so one that was cut short is found before any is read."""
        end = 0
        for name, entry in sorted(self.entries.items(), key=lambda item: (item[1].start, item[1].end)):
            dtype = FLOAT_TYPES.get(entry.type_name)
            has_other_length = dtype and entry.end - entry.start != math.prod(entry.shape) * np.dtype(dtype).itemsize
            if entry.start != end or entry.end < entry.start or has_other_length:
                raise ValueError(f"its header misplaces {name}")
            end = entry.end
        if self._data_start + end != self._bytes.size:
            raise ValueError(f"it has {self._bytes.size:,} bytes, and its header describes {self._data_start + end:,}")


class _LocalBytes:
    """A file that is kept open, so it can still be read once it has been deleted or replaced.

    It is not mapped, as the pages of a mapped file would count as this process's memory.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._file = Path(path).open("rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._opened = os.fstat(self._file.fileno())
        self.size = self._opened.st_size

    def read(self, start: int, length: int) -> np.ndarray:
        data = np.empty(length, np.uint8)
        with self._lock:
            self._file.seek(start)
            count = self._file.readinto(data.data)
        if os.fstat(self._file.fileno()).st_mtime_ns != self._opened.st_mtime_ns:
            raise _changed(self._path)
        return data[:count]


class _BucketBytes:
    """An object in a bucket, of which only the bytes that are asked for are downloaded."""

    def __init__(self, path: epath.Path) -> None:
        self._opened = files.stored_object(path)
        self._path = path
        self.size = self._opened.size

    def read(self, start: int, length: int) -> np.ndarray:
        data = files.read_range(self._path, start, start + length)
        if files.stored_object(self._path).checksum != self._opened.checksum:
            raise _changed(self._path)
        return np.frombuffer(data, np.uint8)


def _changed(path: epath.Path) -> InputError:
    return InputError(f"{path} has been overwritten since it was opened: open the model again")


def write_tensors(path: epath.Path, arrays: Mapping[str, HostArray], metadata: dict[str, str] | None = None) -> None:
    """Writes a file, which appears only once it is whole."""
    type_names = {np.dtype(dtype): name for name, dtype in FLOAT_TYPES.items()}
    # With the widest types first, every tensor starts at a multiple of its type's size.
    names = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)
    header: dict[str, object] = {METADATA: metadata} if metadata else {}
    end = 0
    for name in names:
        array = arrays[name]
        offsets = end, end + array.size * array.dtype.itemsize
        header[name] = {"dtype": type_names[array.dtype], "shape": array.shape, "data_offsets": offsets}
        end = offsets[1]
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % LENGTH_BYTES)

    with files.replacing(path) as file:
        file.write(len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded)
        for name in names:
            for _, tensor in lazy.tensors(arrays[name]):
                file.write(np.ascontiguousarray(tensor, arrays[name].dtype).reshape(-1).view(np.uint8).data)
