"""The rows of a JSON file: a value on each line, values that span lines, or the items of one array."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pydantic_core

from transformer_jax.data.conversations import is_conversation
from transformer_jax.data.corpus_files import File
from transformer_jax.data.lines import MAX_LINE_CHARACTERS, read_lines, read_text
from transformer_jax.data.tables import SURROGATE, BrokenRecord, BrokenText, Records
from transformer_jax.errors import InputError

BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_json_lines(path: File, encoding: str, keeps_broken: bool = False) -> Records:
    """The value on each line that is not blank."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line and not line.isspace():
            try:
                yield number, _parse_line(line)
            except (ValueError, RecursionError) as error:
                if not keeps_broken:
                    raise _invalid(path, number, error) from None
                yield number, BrokenRecord(str(_invalid(path, number, error)))


def _parse_line(line: str) -> dict[str, Any]:
    """pydantic's parser is twice as fast, and lets no surrogate through. Python's has the last word on the rest."""
    try:
        return fields_of(pydantic_core.from_json(line, cache_strings="keys"))
    except (ValueError, TypeError):
        return _marking_broken_text(fields_of(json.loads(line)))


def _marking_broken_text(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields, with each string that has half of a surrogate pair marked."""
    for name, value in fields.items():
        if isinstance(value, str) and not value.isascii() and SURROGATE.search(value):
            fields[name] = BrokenText(value)
    return fields


def read_json_values(path: File, encoding: str) -> Records:
    """Values one after another, where an array gives its items. Only the item being read is held in memory."""
    stream = _Stream(path, encoding)
    while next_character := stream.skip(BETWEEN_VALUES):
        if next_character != "[":
            yield stream.line, stream.record()
            continue
        stream.position += 1  # past the [
        while stream.skip(BETWEEN_ITEMS) != "]":
            yield stream.line, stream.record()
        stream.position += 1  # past the ]


class _Stream:
    """A position in a text that arrives in chunks."""

    def __init__(self, path: File, encoding: str) -> None:
        self.path = path
        self.chunks: Iterator[str] = read_text(path, encoding)
        self.decoder = json.JSONDecoder()
        self.text = ""
        self.position = 0
        self.line = 1

    def skip(self, pattern: re.Pattern[str]) -> str:
        """Moves past `pattern` and returns the next character, or nothing at the end."""
        while True:
            match = pattern.match(self.text, self.position)
            assert match
            self._move_to(match.end())
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def record(self) -> dict[str, Any]:
        """Reads the value at this position. One that does not parse may only be cut short by the end of a chunk."""
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
                fields = _marking_broken_text(fields_of(value))
            except (ValueError, RecursionError) as error:
                line = self.line + self.text.count("\n", self.position, getattr(error, "pos", 0))
                if len(self.text) - self.position > MAX_LINE_CHARACTERS:
                    limit = f"a row may have {MAX_LINE_CHARACTERS >> 20} Mi characters"
                    raise InputError(f"{_invalid(self.path, line, error)}, or too long: {limit}") from None
                if not self._read_more():
                    raise _invalid(self.path, line, error) from None
            else:
                self._move_to(end)
                return fields

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Drops the text that has been read and adds a chunk. False at the end of the file."""
        chunk = next(self.chunks, "")
        self.text = self.text[self.position :] + chunk
        self.position = 0
        return bool(chunk)


def _invalid(path: File, line: int, error: Exception) -> InputError:
    return InputError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})")


def fields_of(value: object) -> dict[str, Any]:
    """The fields of a row by lower-case name. Those of an inner object, as in {"translation": {...}}, count too."""
    if isinstance(value, list):
        if is_conversation(value):
            return {"messages": value}
        return {f"#{i}": item for i, item in enumerate(value, 1)}
    if not isinstance(value, dict):
        return {"text": value}
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if not isinstance(item, dict):
            fields[key.casefold()] = item
            continue
        for name, inner in fields_of(item).items():
            is_hidden_by_outer_field = name != key.casefold() and name in map(str.casefold, value)
            if is_hidden_by_outer_field:
                continue
            # Two inner fields of one name become a list, which is not a text and so is never read by mistake.
            fields[name] = [fields[name], inner] if name in fields else inner
    return fields
