"""Writing and mapping files that may be local or in a bucket."""

import contextlib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """A path whose own name is no glob pattern. With etils' own class, Orbax would find nothing in `run[1]`."""

    def glob(self, pattern: str) -> Iterator[epath.Path]:
        return super(_LiteralPath, _LiteralPath(glob.escape(os.fspath(self)))).glob(pattern)


def absolute(path: str | os.PathLike) -> epath.Path:
    """Returns a path that Orbax can use: it refuses a relative one, and one with `..` in it."""
    return _LiteralPath(Path(path).expanduser().resolve() if is_local(path) else path)


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[Any]:
    """Opens a binary file that takes the place of `path` only once it is whole."""
    if is_local(path) and not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if is_local(path):
                file.flush()
                os.fsync(file.fileno())
        if is_local(path) and path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial(folder: epath.Path, names: Collection[str]) -> None:
    """Deletes the temporary files that a process left when it was killed while `replacing` those files."""
    for path in folder.iterdir():
        if (match := re.fullmatch(r"\.(.+)\.\d+\.partial", path.name)) and match[1] in names:
            path.unlink()


def write(path: epath.Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def append(path: epath.Path, data: bytes) -> None:
    if is_local(path):
        with path.open("ab") as file:
            file.write(data)
    else:  # an object in a bucket cannot grow
        path.write_bytes(path.read_bytes() + data)


def memory_map(path: epath.Path, dtype: np.dtype) -> np.ndarray:
    """Maps a file read-only. One in a bucket is first copied to a temporary file."""
    if is_local(path):
        return np.asarray(np.memmap(os.fspath(path), dtype, "r"))
    with tempfile.TemporaryFile() as local, path.open("rb") as remote:
        shutil.copyfileobj(remote, local)
        local.flush()
        return np.asarray(np.memmap(local, dtype, "r"))
