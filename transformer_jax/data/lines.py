"""The one place where bytes become lines of text."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

from transformer_jax.errors import InputError

MAX_LINE_BYTES = 16 * 2**20
BLOCK_BYTES = 2**20


def read_lines(path: Path) -> Iterator[str]:
    return itertools.chain.from_iterable(read_blocks(path))


def read_blocks(path: Path) -> Iterator[list[str]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from line_blocks(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def line_blocks(file: io.BufferedIOBase, name: str) -> Iterator[list[str]]:
    """Lists of lines, as they arrive. Only LF ends a line; a CR before it and a BOM are dropped."""
    count, rest = 0, b""
    while block := file.read1(BLOCK_BYTES):
        rest += block
        if (end := rest.find(b"\n")) > MAX_LINE_BYTES or (end < 0 and len(rest) > MAX_LINE_BYTES):
            raise InputError(f"{name}, line {count + 1}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        if end >= 0:
            whole, _, rest = rest.rpartition(b"\n")
            lines = _decode(whole, name, count)
            count += len(lines)
            yield lines
    if rest.removeprefix(codecs.BOM_UTF8):
        lines = _decode(rest, name, count)
        if count == 0 and "\r" in lines[0]:
            raise InputError(
                f"{name}, line 1: the lines seem to end in CR alone; save the file with LF or CRLF line ends"
            )
        yield lines


def _decode(data: bytes, name: str, lines_before: int) -> list[str]:
    def refuse(offset: int, problem: str) -> InputError:
        line = lines_before + data.count(b"\n", 0, offset) + 1
        return InputError(f"{name}, line {line}: {problem}; save it as UTF-8 text")

    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise refuse(error.start, f"byte 0x{data[error.start]:02X} is not UTF-8") from None
    if "\0" in text:
        raise refuse(data.index(0), "a NUL byte, so this is not text")
    # Joining files with `cat` leaves a BOM at the start of a later line.
    return [line.removeprefix("\ufeff").rstrip("\r") for line in text.split("\n")]
