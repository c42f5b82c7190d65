"""A corpus's objects in a bucket, which are read as they are needed and never copied to the disk."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from typing import Any

from transformer_jax import files
from transformer_jax.errors import InputError, first_line

FIRST_REQUEST_BYTES = 2**20  # enough to guess a layout from
LARGEST_REQUEST_BYTES = 16 * 2**20


@dataclasses.dataclass(frozen=True)
class BucketFile:
    """An object in a bucket, as a listing shows it."""

    url: str
    size: int
    checksum: str  # the store's own

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def absolute(self) -> "BucketFile":
        return self

    def as_it_is_now(self) -> "BucketFile":
        """The object of this name, which may have been replaced since it was listed."""
        with _requesting(self.url):
            _, size, checksum = files.stored_object(files.absolute(self.url))
        return BucketFile(self.url, size, checksum)

    def open(self, sequential: bool) -> io.BufferedIOBase:
        return io.BufferedReader(_Download(self, sequential))


class _Download(io.RawIOBase):
    """The bytes of an object. The further a `sequential` reader gets, the more each request fetches ahead."""

    def __init__(self, file: BucketFile, sequential: bool) -> None:
        self.file = file
        self.sequential = sequential
        self.position = 0
        self.fetched = memoryview(b"")  # from `position` on

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.file.size}
        self.position = max(0, origins[whence] + offset)
        self.fetched = memoryview(b"")
        return self.position

    def readinto(self, buffer: Any) -> int:
        if not self.fetched and self.position < self.file.size:
            self.fetched = memoryview(self._fetch(len(buffer)))
        count = min(len(buffer), len(self.fetched))
        buffer[:count] = self.fetched[:count]
        self.fetched = self.fetched[count:]
        self.position += count
        return count

    def _fetch(self, count: int) -> bytes:
        if self.sequential:
            count = min(max(self.position, FIRST_REQUEST_BYTES), LARGEST_REQUEST_BYTES)
        stop = min(self.position + count, self.file.size)
        with _requesting(self.file.url):
            content = files.read_range(files.absolute(self.file.url), self.position, stop)
        if len(content) != stop - self.position:
            raise InputError(f"cannot read {self.file}: it was replaced while it was being read")
        return content


def list_bucket(pattern: str) -> list[BucketFile]:
    """The objects that a URL or a pattern names, in order. Its brackets and wildcards count as they do on a disk."""
    with _requesting(pattern):
        found = files.matching_objects(pattern.replace("[", "[[]"))
        if not found and "[" in pattern:
            found = files.matching_objects(pattern)
    matches = [BucketFile(str(path), size, checksum) for path, size, checksum in found]
    return [file for file in matches if file.url.count("/.") <= pattern.count("/.")]  # `*` matches nothing hidden


@contextlib.contextmanager
def _requesting(url: str) -> Iterator[None]:
    """Refuses a failed request here, before a reader of the content can take it for damage."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {url}: {first_line(error)}") from None
