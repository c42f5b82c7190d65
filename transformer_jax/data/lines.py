"""The one place where bytes become lines of text."""

import codecs
import io
import itertools
from collections.abc import Iterator

from transformer_jax.arguments import checked_text
from transformer_jax.data.corpus_files import File, open_decompressed
from transformer_jax.errors import InputError

MAX_LINE_CHARACTERS = 16 * 2**20
BLOCK_BYTES = 2**20
ENCODING_ADVICE = (
    "save it as UTF-8, or for a corpus or an input name its encoding, such as utf-16, cp1252 or shift_jis, "
    "with data.encoding or --encoding"
)


def check_encoding(encoding: str) -> str:
    """Python's own name for a text encoding."""
    encoding = checked_text(encoding, "the encoding")
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not a text encoding; try utf-8, utf-16, cp1252 or shift_jis") from None
    return codecs.lookup(encoding).name


def read_lines(path: File, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a file, without their ends."""
    return itertools.chain.from_iterable(read_blocks(path, encoding))


def count_lines(path: File, encoding: str = "utf-8") -> int:
    return sum(map(len, read_blocks(path, encoding)))


def read_blocks(path: File, encoding: str = "utf-8", errors: str = "strict") -> Iterator[list[str]]:
    """The lines of a file, in lists of about a megabyte. `errors` is as in `bytes.decode`."""
    return _split_lines(read_text(path, encoding, errors), str(path))


def line_blocks(
    file: io.BufferedIOBase, name: str, encoding: str = "utf-8", errors: str = "strict"
) -> Iterator[list[str]]:
    """The lines of a stream, in lists, as they arrive. Only LF ends a line; a CR before it and a BOM are dropped."""
    return _split_lines(_decode(file, name, encoding, errors), name)


def read_text(path: File, encoding: str = "utf-8", errors: str = "strict") -> Iterator[str]:
    """The text of a file, which may be compressed, in chunks that end anywhere."""
    with open_decompressed(path) as file:
        yield from _decode(file, str(path), encoding, errors)


def _decode(file: io.BufferedIOBase, name: str, encoding: str, errors: str) -> Iterator[str]:
    """The text of a stream, in chunks. It counts lines, so that an error can name one."""
    decoder = codecs.getincrementaldecoder(check_encoding(encoding))(errors)
    line = 1
    while True:
        block = file.read1(BLOCK_BYTES)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            problem = f"byte 0x{error.object[error.start]:02X} is not {encoding.upper()}"
            raise InputError(f"{name}, line {line}: {problem}; {ENCODING_ADVICE}") from None
        except UnicodeError as error:  # UTF-16 without a BOM, before Python 3.13
            raise InputError(f"{name}, line {line}: {error}; {ENCODING_ADVICE}") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{name}, line {line}: a NUL byte. If the file is text, {ENCODING_ADVICE}")
        if text:
            line += text.count("\n")
            yield text
        if not block:
            return


def _split_lines(chunks: Iterator[str], name: str) -> Iterator[list[str]]:
    """The lines that end in each chunk."""
    line_count = 0
    unfinished = ""  # the text since the last line end
    for chunk in chunks:
        lines = chunk.split("\n")
        lines[0] = unfinished + lines[0]
        if len(lines[0]) > MAX_LINE_CHARACTERS:  # the others are shorter than a chunk
            limit = f"{MAX_LINE_CHARACTERS >> 20} Mi characters"
            raise InputError(f"{name}, line {line_count + 1}: longer than the limit of {limit}")
        unfinished = lines.pop()
        if lines:
            line_count += len(lines)
            needs_trimming = any(mark in text for mark in "\r\ufeff" for text in (chunk, lines[0]))
            yield _trimmed(lines) if needs_trimming else lines
    if unfinished.removeprefix("\ufeff"):
        lines = _trimmed([unfinished])
        if line_count == 0 and "\r" in lines[0]:
            raise InputError(
                f"{name}, line 1: the lines seem to end in CR alone; save the file with LF or CRLF line ends"
            )
        yield lines


def _trimmed(lines: list[str]) -> list[str]:
    # Joining files with `cat` leaves a BOM at the start of a later line.
    return [line.removeprefix("\ufeff").rstrip("\r") for line in lines]
