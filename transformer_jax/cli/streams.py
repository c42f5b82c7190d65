"""The lines that a command reads and writes."""

import contextlib
import functools
import gzip
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from transformer_jax.errors import InputError

if TYPE_CHECKING:
    from transformer_jax.inference.shapes import Where

STANDARD = (None, "-")  # the paths that stand for stdin or stdout


def input_blocks(path: str | None, encoding: str) -> Iterator[tuple[list[str], "Where"]]:
    """The lines of a file or of stdin as they arrive, each block with a function that names its lines."""
    from transformer_jax.data.lines import check_encoding, line_blocks, read_blocks

    encoding = check_encoding(encoding)
    stdin = cast(io.BufferedIOBase, sys.stdin.buffer)
    name = "stdin" if path in STANDARD else str(path)
    first = 1
    for block in line_blocks(stdin, name, encoding) if path in STANDARD else read_blocks(Path(name), encoding):
        yield block, functools.partial(lambda first, index: f"{name}, line {first + index}", first)
        first += len(block)


@contextlib.contextmanager
def output_lines(path: str | None, input_path: str | None) -> Iterator[Callable[[Sequence[str]], None]]:
    """Writes UTF-8 to stdout as it comes, or to a file that is replaced only once all has gone well."""
    from transformer_jax.output import open_output

    read, written = _regular_file(input_path, sys.stdin), _regular_file(path, sys.stdout)
    if read and written and os.path.samestat(read, written):
        raise InputError(f"{'stdout' if path in STANDARD else path} is the input file too: write to another file")
    with contextlib.ExitStack() as stack:
        file: IO[bytes] | gzip.GzipFile = (
            sys.stdout.buffer if path in STANDARD else stack.enter_context(open_output(str(path)))
        )
        if path and Path(path).suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))

        def write(lines: Sequence[str]) -> None:
            file.write("".join(line + "\n" for line in lines).encode())
            file.flush()

        yield write


def refuse_model_file(path: str | None, model: str, tokenizer_files: Iterable[str]) -> None:
    """A command's output may be no file of its MODEL, nor one that training keeps beside it."""
    from transformer_jax import files
    from transformer_jax.storage.model_io import split_step
    from transformer_jax.storage.run import RunFolder

    if path in STANDARD or not files.is_local(model):
        return
    run = RunFolder(split_step(model)[0])
    names = *tokenizer_files, "model.json", "config.json", "generation_config.json"
    own = [*(run.path / name for name in names), *run.path.glob("*.safetensors*")]
    own += [run.metrics, run.validations, run.curves, run.kernels, run.checkpoints, run.tokens, run.tensorboard]
    output = Path(os.path.realpath(str(path)))
    places = [place for place in (output, *output.parents) if place.exists()]
    if any(place.samefile(Path(file)) for file in own if file.exists() for place in places):
        raise InputError(f"{path} is a file of the model: write to another file")


def _regular_file(path: str | None, standard: IO) -> os.stat_result | None:
    """The file behind a path or a standard stream, under whatever name. A terminal may be both read and written."""
    try:
        status = os.fstat(standard.fileno()) if path in STANDARD else Path(str(path)).stat()
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None
