"""The lines that a command reads and writes."""

import contextlib
import functools
import io
import math
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from transformer_jax.tasks.texts import Where

STANDARD = (None, "-")  # the paths that stand for stdin or stdout


def input_blocks(path: str | None, encoding: str, keeps_bad_bytes: bool = False) -> Iterator[tuple[list[str], "Where"]]:
    """Yields the lines of a file or of stdin in blocks, as they arrive, each with a function that names its lines.

    A byte that is not of the encoding is an error, or with `keeps_bad_bytes` a surrogate, which marks its line.
    """
    from transformer_jax.data.lines import check_encoding, line_blocks, read_blocks

    encoding = check_encoding(encoding)
    errors = "surrogateescape" if keeps_bad_bytes else "strict"
    if path in STANDARD:
        name = "stdin"
        blocks = line_blocks(cast(io.BufferedIOBase, sys.stdin.buffer), name, encoding, errors)
    else:
        name = str(path)
        blocks = read_blocks(Path(name), encoding, errors)
    first_line = 1
    for block in blocks:
        yield block, functools.partial(_name_line, name, first_line)
        first_line += len(block)


def _name_line(file_name: str, first_line: int, index: int) -> str:
    return f"{file_name}, line {first_line + index}"


@contextlib.contextmanager
def output_lines(path: str | None, input_path: str | None) -> Iterator[Callable[[Sequence[str]], None]]:
    """Writes UTF-8 to stdout as it comes, or to a file that is replaced only once all has gone well."""
    from transformer_jax.output import open_lines, write_lines

    input_file = _regular_file(input_path, sys.stdin)
    output_file = _regular_file(path, sys.stdout)
    if input_file and output_file and os.path.samestat(input_file, output_file):
        raise InputError(f"{'stdout' if path in STANDARD else path} is the input file too: write to another file")
    if path in STANDARD:
        yield functools.partial(write_lines, sys.stdout.buffer)
    else:
        with open_lines(str(path)) as write:
            yield write


def number_or_null(value: float) -> float | None:
    """The value for JSON, which has no NaN."""
    return None if math.isnan(value) else value


def _regular_file(path: str | None, standard: IO) -> os.stat_result | None:
    """Identifies the file behind a path or a standard stream. A terminal gives None, as it may be read and written."""
    try:
        status = os.fstat(standard.fileno()) if path in STANDARD else Path(str(path)).stat()
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None
