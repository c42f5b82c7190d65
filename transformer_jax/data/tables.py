"""Corpora with one example per row: TSV, CSV and JSON Lines."""

import contextlib
import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from transformer_jax.data.lines import MAX_LINE_BYTES, read_lines
from transformer_jax.errors import InputError

say_once = functools.cache(logging.getLogger(__name__).info)  # a corpus is read several times

Rows = Iterator[tuple[int, Sequence[str]]]  # a line number and its cells

# A first row is a header if the columns in use are all called one of these, or if columns are picked by name.
COLUMN_NAME = re.compile(
    r"(?:(?:source|target|src|tgt|trg|text|sentence|translation|original|reference|input|output|prompt|answer|question"
    r"|completion|response|instruction|content|document|id|index|label|lang|language|col|column"
    r"|ar|bg|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hr|hu|it|ja|ko|lt|lv|nl|no|pl|pt|ro|ru|sk|sl|sv|th|tr|uk|vi|zh"
    r"|eng|deu|ger|fra|spa|ita|por|rus|jpn|zho|english|german|deutsch|englisch|french|français|spanish|español|italian"
    r"|portuguese|dutch|russian|polish|czech|turkish|arabic|hindi|chinese|japanese|korean)"
    r"(?:[-_ ](?:us|gb|br|cn|\d+)|\d+)?(?:[-_ ](?=.)|$)){0,3}"
)
HEAD_ROWS = 20  # looked at to learn how a table is laid out
SPREADSHEET_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')


def pick_columns(names: Sequence[str], columns: Sequence[str], counts: Sequence[int], where: object) -> list[int]:
    """Indices for `columns`, which are names or numbers from 1. `counts` are the numbers of fields a model can take."""
    folded = [name.strip().casefold() for name in names]
    if not columns:
        if 1 in counts and "text" in folded:
            return [folded.index("text")]
        if len(names) < min(counts):
            raise InputError(f"{where}: one column, where translation needs a source and a target")
        return list(range(min(len(names), max(counts))))
    picked = []
    for column in columns:
        if column.isdecimal() and 1 <= int(column) <= len(names):
            picked.append(int(column) - 1)
        elif folded.count(column.casefold()) == 1:
            picked.append(folded.index(column.casefold()))
        else:
            found = ", ".join(repr(name[:30]) for name in names)
            raise InputError(f"{where}: data.columns={column} is no single name or number (from 1) among {found}")
    return picked


def read_json_lines(path: Path, columns: Sequence[str], counts: Sequence[int]) -> Rows:
    keys: list[str] = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            fields = _json_fields(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: not valid JSON ({getattr(error, 'msg', error)})") from None
        if not keys:
            keys = [list(fields)[i] for i in pick_columns(list(fields), columns, counts, where)]
            say_once(f"{path}: using the fields {', '.join(map(repr, keys))}.")
        texts = []
        for key in keys:
            if not isinstance(text := fields.get(key), str):
                problem = f"is {json.dumps(text)[:30]}, not text" if key in fields else "is missing"
                raise InputError(f"{where}: the field {key!r} {problem}; data.columns picks the fields")
            if re.search("[\ud800-\udfff]", text):
                raise InputError(f"{where}: the field {key!r} has half of a surrogate pair, which is not text")
            texts.append(text)
        yield number, texts


def _json_fields(value: object) -> dict[str, object]:
    """The fields of a row by lower-case name. Those of an inner object, as in {"translation": {...}}, count too."""
    if isinstance(value, list):
        return {f"#{i}": item for i, item in enumerate(value, 1)}
    if not isinstance(value, dict):
        return {"text": value}
    fields: dict[str, object] = {}
    for key, item in value.items():
        if not isinstance(item, dict):
            fields[key.casefold()] = item  # over any inner field of its name
            continue
        for name, inner in _json_fields(item).items():
            if name not in map(str.casefold, value) or name == key.casefold():
                fields[name] = [fields[name], inner] if name in fields else inner  # two of a name are not a text
    return fields


def read_tsv(path: Path, columns: Sequence[str], counts: Sequence[int]) -> Rows:
    """Quotes are text, except in a cell that a spreadsheet wrapped because it holds some, or where all are wrapped."""
    head = [line for line in itertools.islice(read_lines(path), HEAD_ROWS) if line.strip()]
    if len(head) > 1 and all(re.fullmatch(r'".*"', cell) for line in head for cell in line.split("\t")):
        return _select(_csv_rows(path, "\t"), path, columns, counts)

    def unquote(cell: str) -> str:
        return cell[1:-1].replace('""', '"') if SPREADSHEET_QUOTED.fullmatch(cell) else cell

    rows = ([unquote(c) for c in line.split("\t")] if '""' in line else line.split("\t") for line in read_lines(path))
    return _select(enumerate(rows, 1), path, columns, counts)


def read_csv(path: Path, columns: Sequence[str], counts: Sequence[int]) -> Rows:
    return _select(_csv_rows(path, _delimiter(path)), path, columns, counts)


def _csv_rows(path: Path, delimiter: str) -> Rows:
    csv.field_size_limit(MAX_LINE_BYTES)
    # The csv module would end a row at a lone CR. NUL cannot occur in a line, so it can stand in.
    lines = (line.replace("\r", "\0") + "\n" for line in read_lines(path))
    reader, number = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield number, [cell.replace("\0", "\r") for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a broken row ({error}); check its quotation marks") from None


def _delimiter(path: Path) -> str:
    """The one that gives the first rows the same number of cells."""

    def agreeing_rows(delimiter: str) -> int:
        widths = []
        with contextlib.suppress(InputError):  # the real reading reports it
            for _, cells in itertools.islice(_filled(_csv_rows(path, delimiter)), 200):
                widths.append(len(cells))
        return max((widths.count(width) for width in set(widths) if width > 1), default=0)

    scores = {delimiter: agreeing_rows(delimiter) for delimiter in ",;\t"}
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]]:
        raise InputError(
            f"{path}, line 1: both {best[0]!r} and {best[1]!r} could separate the columns; add a header row"
        )
    return best[0]


def _filled(rows: Rows) -> Rows:
    return ((number, cells) for number, cells in rows if "".join(cells).strip())


def _without_titles(head: list[tuple[int, Sequence[str]]], columns: Sequence[str]) -> list[tuple[int, Sequence[str]]]:
    """Drops rows of one cell, such as a title or Excel's `sep=;`, that stand above a header."""
    wanted = {column.casefold() for column in columns}
    for index, (_, cells) in enumerate(head):
        if len(names := [cell.strip().casefold() for cell in cells if cell.strip()]) > 1:
            return head[index:] if wanted & {*names} or all(map(COLUMN_NAME.fullmatch, names[:2])) else head
    return head


def _select(rows: Rows, path: Path, columns: Sequence[str], counts: Sequence[int]) -> Rows:
    rows = _filled(rows)
    head = _without_titles(list(itertools.islice(rows, HEAD_ROWS)), columns)
    if not head:
        return
    number, first = head[0]
    picked = pick_columns(first, columns, counts, f"{path}, line {number}")
    by_name = not all(column.isdecimal() for column in columns)
    if by_name or all(COLUMN_NAME.fullmatch(first[i].strip().casefold()) for i in picked):
        say_once(f"{path}: line {number} is a header; using the columns {', '.join(repr(first[i]) for i in picked)}.")
        head = head[1:]
    if not columns and len(first) > len(picked):
        for i in picked:
            if head and all(re.fullmatch(r"[\d\s]*", "".join(cells[i : i + 1])) for _, cells in head[len(head) > 1 :]):
                raise InputError(f"{path}, line {number}: column {i + 1} holds no text; pick columns with data.columns")
    for number, cells in itertools.chain(head, rows):
        if len(cells) <= max(picked) or "".join(cells[len(first) :]).strip():
            raise InputError(f"{path}, line {number}: {len(cells)} column(s), where the first row has {len(first)}")
        yield number, [cells[i] for i in picked]
