"""Finding, reading and writing files that may be local or in a bucket."""

import contextlib
import glob
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from etils import epath

from transformer_jax.errors import InputError


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """A path whose own name is no glob pattern. With etils' own class, Orbax would find nothing in `run[1]`."""

    def glob(self, pattern: str) -> Iterator[epath.Path]:
        return super(_LiteralPath, _LiteralPath(glob.escape(os.fspath(self)))).glob(pattern)


def _buckets() -> ModuleType:
    """gcsfs is slow to import and searches for credentials, so local work never loads it."""
    from transformer_jax import buckets

    return buckets


def absolute(path: str | os.PathLike) -> epath.Path:
    """The path for a name that a user gave. A bucket that cannot be read is refused.

    Orbax can use the result: it refuses a relative path, and one with `..` in it.
    """
    name = os.fspath(path)
    if is_local(name):
        return _LiteralPath(Path(name).expanduser().resolve())
    if not name.startswith("gs://"):
        raise InputError(f"{name}: only local paths and gs:// buckets are supported. Mount it, or copy it to a disk")
    return _buckets().checked_path(name)


class StoredObject(NamedTuple):
    """A file in a bucket, as a listing describes it."""

    path: epath.Path
    size: int
    checksum: str  # changes with the content


def matching_objects(pattern: str) -> list[StoredObject]:
    """The objects whose URLs match a glob pattern, in order, from one listing. `**` stands for any depth."""
    absolute(re.split(r"[*?\[]", pattern)[0])
    found = sorted(_buckets().client().glob(pattern, detail=True).items())
    return [_stored_object(details) for name, details in found if details["type"] == "file" and not name.endswith("/")]


def stored_object(path: epath.Path) -> StoredObject:
    return _stored_object(_buckets().client().info(os.fspath(path)))


def _stored_object(details: dict[str, Any]) -> StoredObject:
    if details["type"] != "file":
        raise IsADirectoryError(f"gs://{details['name']} is a folder")
    # Every object has a CRC, but one that was uploaded in parts has no MD5.
    checksum = f"{details['size']}-{details['crc32c']}-{details.get('md5Hash', '')}"
    return StoredObject(absolute(f"gs://{details['name']}"), details["size"], checksum)


def read_range(path: epath.Path, start: int, stop: int) -> bytes:
    """The bytes from `start` up to `stop`, or fewer where the file ends. A bucket gets one request for just those."""
    if stop <= start:
        return b""
    if not is_local(path):
        return _buckets().read_range(path, start, stop)
    with Path(path).open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[Any]:
    """Opens a binary file that takes the place of `path` only once it is whole. In a bucket it cannot seek."""
    if not is_local(path):
        with _buckets().uploading(path) as file:
            yield file
        return
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    partial = path.with_name(f".{path.name}.{secrets.randbits(48)}.partial")  # two hosts may have one process id
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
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


def copy(source: epath.Path, target: epath.Path) -> None:
    """Copies a file, which appears only once it is whole. Either may be in a bucket."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, replacing(target) as file:
        shutil.copyfileobj(original, file)


def create(path: epath.Path, data: bytes) -> bool:
    """Writes a file unless it exists, and says whether it did. Of several processes that try, one succeeds."""
    if is_local(path):
        with contextlib.suppress(FileExistsError), Path(path).open("xb") as file:
            file.write(data)
            return True
    else:
        with _buckets().explained(f"cannot write in {path.parent}"), contextlib.suppress(FileExistsError):
            _buckets().client().pipe_file(os.fspath(path), data, mode="create")
            return True
    return False
