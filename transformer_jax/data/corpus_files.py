"""A corpus's files as bytes, whether they are on a disk or in a bucket, and compressed or not."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path, PurePosixPath
from typing import TypeVar

from transformer_jax.compressed import COMPRESSIONS, DAMAGE_ERRORS
from transformer_jax.data.bucket_files import BucketFile
from transformer_jax.errors import InputError, first_line

T = TypeVar("T")
R = TypeVar("R")
File = Path | BucketFile

FILES_AT_ONCE = 16


def without_compression(name: str) -> str:
    """A file's name in lower case, less an extension such as `.gz`."""
    name = name.lower()
    extension = PurePosixPath(name).suffix
    return name.removesuffix(extension) if extension in COMPRESSIONS else name


def size_of(file: File) -> int:
    return file.size if isinstance(file, BucketFile) else file.stat().st_size


@contextlib.contextmanager
def open_bytes(file: File, sequential: bool = True) -> Iterator[io.BufferedIOBase]:
    """The bytes of a file as they are stored. A reader that is not `sequential` seeks, and buffers for itself."""
    try:
        with file.open(sequential) if isinstance(file, BucketFile) else file.open("rb") as opened:
            yield opened
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or first_line(error)}") from None


@contextlib.contextmanager
def open_decompressed(file: File) -> Iterator[io.BufferedIOBase]:
    """The bytes of a file, decompressed as its extension says."""
    compression = COMPRESSIONS.get(PurePosixPath(file.name).suffix.lower())
    with open_bytes(file) as stored:
        if compression is None:
            yield stored
            return
        try:
            with compression.reader(stored) as decompressed:
                yield decompressed
                # The readers of bzip2 and xz take a damaged stream after a whole one for the end of the file.
                if not decompressed.read(1) and stored.read(1):
                    raise damaged(file, "it goes on after its compressed data")
        except DAMAGE_ERRORS as error:
            raise damaged(file, first_line(error)) from None


def damaged(file: File, cause: str) -> InputError:
    return InputError(f"cannot read {file}: it is cut short, damaged or not what its extension says ({cause})")


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The result of `work` on each item, in threads, so that waits for files overlap. The first error ends it."""
    if len(items) < 2:
        return list(map(work, items))
    pool = futures.ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
