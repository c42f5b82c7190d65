"""Which files the name of a corpus stands for, and the form that each is in."""

import collections
import functools
import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from transformer_jax.data.column_names import language, side
from transformer_jax.data.json_records import read_json_lines, read_json_values
from transformer_jax.data.lines import read_text
from transformer_jax.data.tables import DelimitedTable, RecordTable, Table
from transformer_jax.errors import InputError

CSV_SUFFIXES = (".csv", ".psv")
TSV_SUFFIXES = (".tsv", ".tab")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *TSV_SUFFIXES, *JSON_LINES_SUFFIXES, ".json")
MARKUP_SUFFIXES = (".sgm", ".sgml", ".xml", ".tmx", ".xlf", ".xliff", ".html", ".htm", ".srt", ".vtt")
BINARY_SUFFIXES = (
    ".zip",
    ".tar",
    ".tgz",
    ".bz2",
    ".xz",
    ".zst",
    ".parquet",
    ".arrow",
    ".xlsx",
    ".xls",
    ".docx",
    ".pdf",
)
MARKUP_START = re.compile(r"<(?:\?xml|!doctype|html|tmx|xliff|mteval|srcset|refset|tstset|doc|seg|url)[\s>]", re.I)
JSON_OBJECTS_START = re.compile(r'(?:\[\s*)?\{\s*"[^"\n]*"\s*:')
PLAIN_TEXT_ADVICE = "To take it as plain text all the same, write text: before the corpus's name"
HEAD_LINES = 20


def suffix(path: Path) -> str:
    """The extension, leaving aside `.gz` and a shard's number."""
    return Path(re.sub(r"(?:[-.]\d+(?:-of-\d+)?)?(?:\.gz)?$", "", path.name.lower())).suffix


class Matches(NamedTuple):
    files: list[Path]
    absolute_name: str  # finds the same files from any folder


def find_files(name: str) -> list[Matches]:
    """One set of files for a path or a pattern, and two that are aligned for `A,B`. A path may hold commas itself."""
    if files := _matches(name):
        return [files]
    splits = [(name[:i].strip(), name[i + 1 :].strip()) for i, character in enumerate(name) if character == ","]
    for source, target in splits:
        if (sources := _matches(source)) and (targets := _matches(target)):
            if _varying_parts(sources.files) != _varying_parts(targets.files):
                raise InputError(
                    f"{name}: the {len(sources.files)} file(s) of {source} and the {len(targets.files)} of {target} "
                    "do not pair up by name, so they cannot be aligned"
                )
            return [sources, targets]
    parts = [part.strip() for part in name.split(",")]
    if len(parts) > 2 and all(map(_matches, parts)):
        raise InputError(f"{name}: a comma joins two aligned plain-text files; for several files use a * pattern")
    missing = next((b if _matches(a) else a for a, b in splits if _matches(a) or _matches(b)), name)
    if missing and Path(missing).expanduser().is_dir():
        raise InputError(f"{missing}: this is a folder; name its files with a pattern, such as '{Path(missing, '*')}'")
    raise InputError(f"{missing}: {'not a regular file' if Path(missing).exists() else 'no such file'}")


def _matches(name: str) -> Matches | None:
    path = Path(name).expanduser()
    if path.exists():
        return Matches([path], str(path.absolute())) if path.is_file() else None
    # Brackets are part of a name, as in `thesis [2027]/*.tsv`, before they are a set of characters.
    for pattern in str(path).replace("[", "[[]"), Path(str(path.parent).replace("[", "[[]"), path.name), path:
        found = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207
        if files := [Path(match) for match in found if not Path(match).is_dir()]:
            return Matches(files, str(Path(glob.escape(str(Path.cwd())), pattern)))
    return None


def _varying_parts(paths: list[Path]) -> list[str]:
    """What tells each path from the others, written backwards."""

    def without_shared_start(names: list[str]) -> list[str]:
        shared = len(os.path.commonprefix(names))  # noqa: RUF071 (by character is what is wanted)
        return [name[shared:] for name in names]

    return without_shared_start([name[::-1] for name in without_shared_start(list(map(str, paths)))])


def side_names(source: Path, target: Path) -> list[str]:
    """The word that tells each of two aligned files from the other: a language or a side, or else the last. Or none."""
    first, second = (
        collections.Counter(re.findall(r"[^\W\d_]+", str(path.absolute()).casefold().removesuffix(".gz"))[::-1])
        for path in (source, target)
    )
    if not (first - second and second - first):
        return []
    return [max(own, key=lambda word: bool(language(word) or side(word))) for own in (first - second, second - first)]


def head(path: Path, encoding: str) -> str:
    """The start of a file that is text, and not markup."""
    if suffix(path) in BINARY_SUFFIXES:
        raise InputError(
            f"{path}: {suffix(path)} files cannot be read; unpack it, or save it as text, CSV or JSON Lines"
        )
    text = next(read_text(path, encoding), "").lstrip("\ufeff \r\n")
    starts_as_markup = text.startswith("```") if suffix(path) in TABLE_SUFFIXES else MARKUP_START.match(text)
    if suffix(path) in MARKUP_SUFFIXES or starts_as_markup:
        raise InputError(
            f"{path}: this is markup, whose tags are not text; extract its text first. {PLAIN_TEXT_ADVICE}"
        )
    return text


def share_with_tabs(text: str) -> float:
    """Of the first lines, how many have a tab between two cells."""
    lines = [line.strip() for line in text.split("\n", HEAD_LINES)[:HEAD_LINES] if line.strip()]
    return sum("\t" in line for line in lines) / max(1, len(lines))


def open_table(path: Path, encoding: str, must_be_table: bool) -> Table | None:
    """The table that a file holds, by its extension or else its first characters. None for running text."""
    text = head(path, encoding)
    extension = suffix(path)
    if extension in CSV_SUFFIXES + TSV_SUFFIXES:
        return DelimitedTable(path, encoding, is_csv=extension in CSV_SUFFIXES)
    if extension in TABLE_SUFFIXES or JSON_OBJECTS_START.match(text):
        # A list holds the rows, unless it is a row itself: one of several lines, or strings in a JSON Lines file.
        is_lines = re.match(r"\{.*\}[ \r]*\n|\[.*\]\s*\n\s*\[", text)
        is_one_row = extension in JSON_LINES_SUFFIXES and re.match(r'\[ *"', text)
        read = read_json_lines if is_lines or is_one_row else read_json_values
        return RecordTable(str(path), functools.partial(read, path, encoding))
    if must_be_table and share_with_tabs(text) > 0.5:
        return DelimitedTable(path, encoding, is_csv=False)
    return None
