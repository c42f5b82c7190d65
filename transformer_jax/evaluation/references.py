"""A test set's references, and the other texts that have a line for each of its examples."""

import dataclasses
import logging
import os
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from transformer_jax.data.bucket_files import list_bucket
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.corpus_files import File
from transformer_jax.data.lines import count_lines, read_lines
from transformer_jax.data.locations import URL
from transformer_jax.data.readers import read_aligned
from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

Text = str | os.PathLike | Iterable[str]  # a file, or its lines


@dataclasses.dataclass(frozen=True)
class References:
    """One or more references for each example of a test set."""

    name: str  # of the test set, for messages
    sets: tuple[list[str], ...]  # each has a text for every example
    lines: Sequence[int]  # the line of each example, from 0. Where both aligned files are blank there is no example
    line_count: int

    @classmethod
    def of_text(cls, text: Text, encoding: str) -> Self:
        name, lines = _read(text, "the first reference", encoding)
        if not any(map(str.strip, lines)):
            raise InputError(f"{name} has no text to score against")
        _warn_of_decomposed_accents(name, lines)
        return cls(name, (lines,), range(len(lines)), len(lines))

    @classmethod
    def of_corpus(cls, corpus: Corpus, pairs: Sequence[Example]) -> Self:
        """The targets of a corpus, whose examples are `pairs`."""
        targets = [pair.texts[1] for pair in pairs]
        _warn_of_decomposed_accents(corpus.name, targets)
        if not (corpus.location and corpus.options and corpus.location.is_aligned):
            return cls(corpus.name, (targets,), range(len(pairs)), len(pairs))
        encoding = corpus.options.encoding
        lines = []
        line_count = 0
        for source, target in corpus.location.aligned_pairs:
            lines += [line_count + number - 1 for number, _ in read_aligned(source, target, encoding)]
            line_count += count_lines(source, encoding)
        return cls(corpus.name, (targets,), lines, line_count)

    def with_more(self, texts: Sequence[Text], encoding: str) -> Self:
        """These references and further ones."""
        numbered = enumerate(texts, len(self.sets) + 1)
        more = [self.read_aligned(text, f"reference {number}", encoding) for number, text in numbered]
        return dataclasses.replace(self, sets=(*self.sets, *more))

    @property
    def all_texts(self) -> list[str]:
        return [text for texts in self.sets for text in texts]

    def read_aligned(self, text: Text, role: str, encoding: str) -> list[str]:
        """Each example's line of a text that goes with the test set. Further blank lines at its end do no harm."""
        name, lines = _read(text, role, encoding)
        is_short = bool(self.lines) and len(lines) <= self.lines[-1]
        if is_short or any(map(str.strip, lines[self.line_count :])):
            raise InputError(
                f"{name} has {len(lines):,} line(s) but {self.name} has {self.line_count:,}: they need the same number"
            )
        _warn_of_decomposed_accents(name, lines)
        return [lines[number] for number in self.lines]

    def as_lines(self, texts: Sequence[str]) -> list[str]:
        """The inverse of `read_aligned`: each example's text on its line."""
        by_line = dict(zip(self.lines, texts, strict=True))
        return [by_line.get(number, "") for number in range(self.line_count)]


def file_name(text: Text) -> str | None:
    """The name of a text that is a file."""
    return os.fspath(text) if isinstance(text, str | os.PathLike) else None


def listed(texts: Iterable[Text], name: str) -> list[Text]:
    """A caller's argument of that name, which must hold any number of texts."""
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"{name} must be a list of files or of lists of lines, not {reprlib.repr(texts)}")
    return list(texts)


def _read(text: Text, role: str, encoding: str) -> tuple[str, list[str]]:
    """What a message calls the text, and its lines."""
    if isinstance(text, str | os.PathLike):
        name = os.fspath(text)
        return name, list(read_lines(_find(name), encoding))
    if isinstance(text, Mapping) or not isinstance(text, Iterable):
        raise InputError(f"{role} must be a file or a list of lines, not {reprlib.repr(text)}")
    lines = list(text)
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise InputError(f"{role}, line {number}: {reprlib.repr(line)} is not a string")
    return role, lines


def _warn_of_decomposed_accents(name: str, texts: Sequence[str]) -> None:
    """They look like composed ones, and lower a score unseen. To compose them would part the score from sacreBLEU's."""
    if count := sum(not unicodedata.is_normalized("NFC", text) for text in texts):
        log.warning(
            f"{name}: {count:,} line(s) are not in Unicode's NFC, as when an accent is a character of its own. "
            "BLEU and chrF match a word only where both texts spell it alike."
        )


def _find(name: str) -> File:
    if not URL.match(name):
        path = Path(name).expanduser()
        if " " in name and not os.path.exists(path):  # noqa: PTH110, as Path.exists fails on a name that is too long
            raise InputError(
                f"there is no file {reprlib.repr(name)}. "
                "In Python, lines go in a list for each system or reference, as in references=[lines]"
            )
        return path
    objects = list_bucket(name)
    if len(objects) != 1:
        raise InputError(f"{name}: {'it must name one file' if objects else 'no such file'}")
    return objects[0]
