"""Files with a checksum after each page, so that any part of one can be read and checked alone."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from etils import epath

from transformer_jax import files

PAGE_BYTES = 2**13
CHECKSUM_BYTES = 4
STORED_PAGE_BYTES = PAGE_BYTES + CHECKSUM_BYTES
CHUNK_BYTES = 2**23  # the most that a pass over a whole file reads at a time


class DamagedFileError(OSError):
    """A file is missing or cut short, or a page does not match its checksum."""


class Writer:
    """Takes a file's content in order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pages = 0
        self._rest = b""  # less than a page

    def write(self, data: bytes) -> None:
        data = self._rest + data
        whole = len(data) // PAGE_BYTES * PAGE_BYTES
        self._write_pages(data[:whole])
        self._rest = data[whole:]

    def close(self) -> None:
        self._write_pages(self._rest)

    def _write_pages(self, data: bytes) -> None:
        parts = []
        for start in range(0, len(data), PAGE_BYTES):
            page = data[start : start + PAGE_BYTES]
            parts += [page, _checksum(page, self._pages)]
            self._pages += 1
        self._file.write(b"".join(parts))


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[Writer]:
    """Opens a file that appears only once it is whole."""
    with files.replacing(path) as file:
        writer = Writer(file)
        yield writer
        writer.close()
        file.write(_checksum(b"", -1))  # marks the end, so that a file that lost whole pages is not taken for whole


def size(path: epath.Path) -> int:
    """How many bytes of content a file has."""
    try:
        stored = path.stat().length - CHECKSUM_BYTES
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing") from None
    content = stored - -(-stored // STORED_PAGE_BYTES) * CHECKSUM_BYTES
    if content < 0 or files.read_range(path, stored, stored + CHECKSUM_BYTES) != _checksum(b"", -1):
        raise DamagedFileError(f"{path} is cut short")
    return content


def read(path: epath.Path, start: int, stop: int, size: int) -> bytes:
    """A range of the content of a file that has `size` bytes of it."""
    if not 0 <= start <= stop <= size:
        raise DamagedFileError(f"{path} is cut short")
    if start == stop:
        return b""
    first_page = start // PAGE_BYTES
    page_count = -(-stop // PAGE_BYTES) - first_page
    content_bytes = min(page_count * PAGE_BYTES, size - first_page * PAGE_BYTES)
    stored_start = first_page * STORED_PAGE_BYTES
    stored_bytes = content_bytes + page_count * CHECKSUM_BYTES
    try:
        stored = memoryview(files.read_range(path, stored_start, stored_start + stored_bytes))
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing") from None
    if len(stored) < stored_bytes:
        raise DamagedFileError(f"{path} is cut short")

    pages = []
    for index in range(page_count):
        page = stored[index * STORED_PAGE_BYTES : (index + 1) * STORED_PAGE_BYTES]
        pages.append(page[:-CHECKSUM_BYTES])
        if page[-CHECKSUM_BYTES:] != _checksum(pages[-1], first_page + index):
            raise DamagedFileError(f"{path} does not match its checksums")
    skipped = start % PAGE_BYTES
    return b"".join(pages)[skipped : skipped + stop - start]


def chunks(path: epath.Path) -> Iterator[bytes]:
    """All of a file's content."""
    total = size(path)
    for start in range(0, total, CHUNK_BYTES):
        yield read(path, start, min(start + CHUNK_BYTES, total), total)


def is_intact(path: epath.Path) -> bool:
    try:
        for _ in chunks(path):
            pass
    except DamagedFileError:
        return False
    return True


def _checksum(page: bytes | memoryview, number: int) -> bytes:
    """It covers the page's number too, so a page that is out of place fails."""
    return zlib.crc32(page, number % 2**32).to_bytes(CHECKSUM_BYTES, "little")
