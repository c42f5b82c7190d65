"""Writing a result to the path that a user names, without harm to what is there."""

import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, BinaryIO

from etils import epath

from transformer_jax import files
from transformer_jax.compressed import COMPRESSIONS
from transformer_jax.errors import InputError

WriteLines = Callable[[Sequence[str]], None]


def open_output(path: str | os.PathLike) -> contextlib.AbstractContextManager[BinaryIO]:
    """Opens a command's output for writing bytes.

    A regular file is replaced only once the block has ended without an error. A device, a pipe or a name such as
    /dev/stdout is written to directly.
    """
    if not files.is_local(path):
        return files.replacing(files.absolute(path))
    path = Path(path)
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return files.replacing(epath.Path(path.resolve()))
    target = _last_link(path)
    if target.parent == Path("/dev/fd").resolve():  # opening it anew would lose the shell's place in the file
        return os.fdopen(os.dup(int(target.name)), "wb")
    if _is_descriptor(target) or not stat.S_ISREG(mode):
        return path.open("ab")
    # Replacing a file asks only for its folder's permission, and root may write to any file.
    if not os.access(path, os.W_OK) or not mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        raise InputError(f"cannot write {path}: it is read-only")
    return files.replacing(epath.Path(target))


@contextlib.contextmanager
def open_lines(path: str | os.PathLike) -> Iterator[WriteLines]:
    """`open_output` for lines of text, compressed as its extension says. It gives the function that writes some."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes] | io.BufferedIOBase = stack.enter_context(open_output(path))
        if compression := COMPRESSIONS.get(Path(path).suffix.lower()):
            file = stack.enter_context(compression.writer(file))
        yield lambda lines: write_lines(file, lines)


def write_lines(file: IO[bytes] | io.BufferedIOBase, lines: Sequence[str]) -> None:
    file.write("".join(line + "\n" for line in lines).encode())
    file.flush()


def refuse_input_file(path: str | os.PathLike, inputs: Iterable[str]) -> None:
    """Refuses an output path that is one of the input files, under any name."""
    output = files.absolute(path)
    for file in map(files.absolute, inputs):
        if files.is_local(output) and files.is_local(file):
            is_same = Path(output).is_file() and Path(file).is_file() and Path(output).samefile(Path(file))
        else:
            is_same = str(output) == str(file)
        if is_same:
            raise InputError(f"{path} is an input file too: write to another file")


def _last_link(path: Path) -> Path:
    """Follows symbolic links, but stops at one that stands for an open file."""
    path = path.parent.resolve() / path.name
    if path.is_symlink() and not _is_descriptor(path):
        return _last_link(path.parent / path.readlink())
    return path


def _is_descriptor(path: Path) -> bool:
    return path.is_relative_to("/proc") and path.parent.name == "fd"
