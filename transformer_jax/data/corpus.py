"""CORPUS: the forms in which users name their text."""

import dataclasses
import functools
import glob
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from transformer_jax.data import demo, tables, tfds
from transformer_jax.data.lines import read_lines
from transformer_jax.errors import InputError

TABLE_READERS = {".tsv": tables.read_tsv, ".csv": tables.read_csv, ".jsonl": tables.read_json_lines}
FIELD_COUNTS = {"encoder-decoder": (2,), "decoder": (1, 2), "encoder": (1,)}
DOCUMENT_CHARACTERS = 2**21  # a longer file is read as several documents, which bounds memory


class Example(NamedTuple):
    texts: Sequence[str]  # a pair, or one document
    origin: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.origin}, line {self.line}"


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Examples that can be read any number of times."""

    name: str
    read: Callable[[], Iterator[Example]]
    files: Sequence[Path] = ()
    columns: Sequence[str] = ()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the content, and not when files move."""
        digest = hashlib.sha256(repr((self.columns, "" if self.files else self.name)).casefold().encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def with_prefix(self, prefix: str) -> "Corpus":
        """The same pairs with `prefix` before each source."""

        def read() -> Iterator[Example]:
            return (e._replace(texts=(e.texts[0] and prefix + e.texts[0], e.texts[1])) for e in self.read())

        return dataclasses.replace(self, read=read)


def open_corpus(name: str, kind: str, columns: str = "") -> Corpus:
    """The corpus for a model of that kind. A missing file or a wrong form is refused here, before any reading."""
    counts, picks = FIELD_COUNTS[kind], tuple(column.strip() for column in columns.split(",") if column.strip())
    if picks and len(picks) not in counts:
        wanted = " or ".join(map(str, counts))
        raise InputError(f"data.columns={columns} names {len(picks)} column(s), but this model takes {wanted}")

    def corpus(sources: Sequence[str | Path], rows: Callable[..., tables.Rows], files: Sequence[Path] = ()) -> Corpus:
        def read() -> Iterator[Example]:
            for source in sources:
                origin = str(source)
                for line, texts in rows(source, picks, counts):
                    yield Example(
                        [text.strip() for text in texts] if kind == "encoder-decoder" else texts, origin, line
                    )

        return Corpus(name, read, files, picks)

    if name.startswith(("tfds:", "demo:")):
        return corpus([name], tfds.read if name.startswith("tfds:") else demo.read)
    if is_aligned(name):
        pair = [_existing(part.strip()) for part in name.split(",")]
        if len(pair) != 2 or 2 not in counts or any(_suffix(path) in TABLE_READERS for path in pair):
            raise InputError(f"{name}: a comma joins two aligned plain-text files; for several files use a * pattern")
        if [pick.casefold() for pick in picks] not in ([], ["1", "2"], [_suffix(path)[1:] for path in pair]):
            raise InputError(f"data.columns={columns} does not apply to aligned files: name the source file first")
        return corpus([name], lambda *_: _read_aligned(pair), pair)
    matches = [] if Path(name).exists() else sorted(glob.glob(str(Path(name).expanduser()), recursive=True))  # noqa: PTH207
    files = [_existing(match) for match in [m for m in matches if not Path(m).is_dir()] or [name]]
    if 1 not in counts and any(_suffix(path) not in TABLE_READERS for path in files):
        raise InputError(f"{name}: translation needs pairs: two aligned files as A,B or a .tsv, .csv or .jsonl file")
    return corpus(files, lambda path, *args: TABLE_READERS.get(_suffix(path), _read_document)(path, *args), files)


def is_aligned(name: str) -> bool:
    return "," in name and not name.startswith("tfds:") and not Path(name).exists()


def _existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"{name}: {'not a regular file' if path.exists() else 'no such file'}")
    return path


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_aligned(paths: Sequence[Path]) -> tables.Rows:
    last_filled = [0, 0]
    for number, pair in enumerate(itertools.zip_longest(*map(read_lines, paths)), 1):
        for side, line in enumerate(pair):
            if line and not line.isspace():
                last_filled[side] = number
        if number in last_filled and None not in pair:
            yield number, pair
    if last_filled[0] != last_filled[1]:
        raise InputError(
            f"{paths[0]} has {last_filled[0]:,} lines but {paths[1]} has {last_filled[1]:,}, "
            "not counting blank ones at the end: aligned files need the same number"
        )


def _read_document(path: Path, _columns: Sequence[str], _counts: Sequence[int]) -> tables.Rows:
    lines: list[str] = []
    first = size = 1
    for number, line in enumerate(read_lines(path), 1):
        if size > DOCUMENT_CHARACTERS:
            yield first, ["".join(lines)]
            lines, first, size = [], number, 0
        lines.append(line + "\n")
        size += len(line) + 1
    while lines and not lines[-1].strip():
        lines.pop()
    yield first, ["".join(lines)]
