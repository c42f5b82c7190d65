"""Finding what the name of a corpus stands for: files, two sets of aligned files, or a dataset."""

import dataclasses
import functools
import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from transformer_jax.data import demo, tfds
from transformer_jax.data.bucket_files import list_bucket
from transformer_jax.data.corpus_files import File
from transformer_jax.data.digests import file_digests
from transformer_jax.data.tables import Dataset
from transformer_jax.errors import InputError

DATASET_PREFIXES = ("tfds:", "demo:")
URL = re.compile(r"\w+://")
BRACES = re.compile(r"\{.*(,|\.\.).*\}")  # a shell's, as in `{000..127}`


@dataclasses.dataclass(frozen=True)
class Location:
    """Where the text of a corpus is."""

    name: str  # as the user wrote it
    absolute_name: str  # opens the same files from any folder
    files: tuple[File, ...] = ()  # of an aligned corpus, all the sources and then all the targets
    is_aligned: bool = False
    as_text: bool = False  # the name began with `text:`, so no file is a table
    dataset: Dataset | None = None  # in place of files

    @property
    def is_demo(self) -> bool:
        return self.name.startswith("demo:")

    @property
    def part_names(self) -> list[str]:
        """The name of each file, or of the dataset."""
        return [self.name] if self.dataset else [str(path) for path in self.files]

    @property
    def aligned_pairs(self) -> list[tuple[File, File]]:
        half = len(self.files) // 2
        return list(zip(self.files[:half], self.files[half:], strict=True))

    @functools.cached_property
    def digests(self) -> dict[File, bytes]:
        """What tells the content of each file from any other."""
        if self.dataset:
            return file_digests([part.file for part in self.dataset.parts if part.file])
        return file_digests(self.files)

    @property
    def joined_digests(self) -> bytes:
        return b"".join(self.digests[file] for file in self.files)


def locate(name: str, legacy: bool = False) -> Location:
    """The location of a CORPUS. A missing file is refused."""
    if name.startswith("tfds:"):
        return Location(name, absolute_name=name, dataset=tfds.dataset(name, legacy))
    if name.startswith("demo:"):
        return Location(name, absolute_name=name, dataset=demo.dataset(name))
    as_text = name.startswith("text:") and not Path(name).exists()
    prefix = "text:" if as_text else ""
    sides = _find_sides(name.removeprefix(prefix))
    return Location(
        name,
        absolute_name=prefix + ",".join(side.absolute_name for side in sides),
        files=tuple(path for side in sides for path in side.files),
        is_aligned=len(sides) == 2,
        as_text=as_text,
    )


class _Matches(NamedTuple):
    files: Sequence[File]
    absolute_name: str


def _find_sides(name: str) -> list[_Matches]:
    """One set of files for a path or a pattern, and two that are aligned for `A,B`. A path may hold commas itself."""
    if files := _matches(name):
        return [files]
    for source, target in _splits_at_a_comma(name):
        if (sources := _matches(source)) and (targets := _matches(target)):
            if _varying_parts(sources.files) != _varying_parts(targets.files):
                raise InputError(
                    f"{name}: the {len(sources.files)} file(s) of {source} and the {len(targets.files)} of {target} "
                    "do not pair up by name, so they cannot be aligned. To train on both, give data.train a list: "
                    f"'{json.dumps([source, target], ensure_ascii=False)}'"
                )
            return [sources, targets]
    raise InputError(_why_not_found(name))


def _splits_at_a_comma(name: str) -> list[tuple[str, str]]:
    commas = [index for index, character in enumerate(name) if character == ","]
    return [(name[:index].strip(), name[index + 1 :].strip()) for index in commas]


def _matches(name: str) -> _Matches | None:
    """The files that a path or a pattern names, if there are any."""
    if URL.match(name):
        objects = list_bucket(name) if name.count("://") == 1 else []
        return _Matches(objects, name) if objects else None
    path = Path(name).expanduser()
    if path.exists():
        return _Matches([path], str(path.absolute())) if path.is_file() else None
    # Brackets are part of a name, as in `thesis [2027]/*.tsv`, before they are a set of characters.
    all_brackets_literal = str(path).replace("[", "[[]")
    folder_brackets_literal = str(Path(str(path.parent).replace("[", "[[]"), path.name))
    for pattern in all_brackets_literal, folder_brackets_literal, str(path):
        found = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if files := [Path(match) for match in found if not Path(match).is_dir()]:
            return _Matches(files, str(Path(glob.escape(str(Path.cwd())), pattern)))
    return None


def _varying_parts(paths: Sequence[File]) -> list[str]:
    """What tells each path from the others: all but the start and the end that they share."""
    names = [str(path) for path in paths]
    start = os.path.commonprefix(names)  # noqa: RUF071 (by character is what is wanted)
    names = [name.removeprefix(start) for name in names]
    end = os.path.commonprefix([name[::-1] for name in names])[::-1]  # noqa: RUF071
    return [name.removesuffix(end) for name in names]


def _why_not_found(name: str) -> str:
    parts = [part.strip() for part in name.split(",")]
    if len(parts) > 2 and all(map(_matches, parts)):
        return f"{name}: a comma joins two aligned plain-text files; for several files use a * pattern"
    missing = _missing_side(name)
    if BRACES.search(missing):
        return f"{missing}: no such file. A pattern may have *, **, ? and [0-9], but no braces"
    if URL.match(missing):
        if missing.count("://") == 1 and list_bucket(f"{missing.rstrip('/')}/*"):
            return f"{missing}: this is a folder; name its files with a pattern, such as '{missing.rstrip('/')}/*'"
        return f"{missing}: no such file"
    if missing and (folder := Path(missing).expanduser()).is_dir():
        # Such shards come with files that are no part of the corpus, like `state.json` and `_SUCCESS`.
        pattern = next((shards for shards in ("*.parquet", "*.arrow") if any(folder.glob(shards))), "*")
        return f"{missing}: this is a folder; name its files with a pattern, such as '{Path(missing, pattern)}'"
    return f"{missing}: {'not a regular file' if Path(missing).exists() else 'no such file'}"


def _missing_side(name: str) -> str:
    """The side of `A,B` that is not there if the other is, and else the whole name."""
    for source, target in _splits_at_a_comma(name):
        if _matches(source):
            return target
        if _matches(target):
            return source
    return name
