"""Reading the texts of each example, by a layout that is already decided.

Each reader yields the number of the line where an example starts, and its texts.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformer_jax.data.columns import find_column
from transformer_jax.data.conversations import Message, read_messages
from transformer_jax.data.corpus_files import File
from transformer_jax.data.json_records import read_json_lines, read_json_values
from transformer_jax.data.layout import Form, TableLayout
from transformer_jax.data.lines import read_lines
from transformer_jax.data.tables import (
    COLUMNS_SETTING,
    BrokenRecord,
    BrokenRow,
    BrokenText,
    DelimitedTable,
    Records,
    RecordTable,
    Rows,
    Table,
)
from transformer_jax.errors import InputError

DOCUMENT_CHARACTERS = 2**21  # a longer file is read as several documents, which bounds memory
PART_SEPARATOR = "\n\n"  # between the columns that are joined into one text


def read_running_text(path: File, encoding: str) -> Rows:
    """A file as one document, without the blank lines at its end."""
    lines: list[str] = []
    first_line = 1
    characters = 1  # not 0, which would move where stored runs divided their first document
    for number, line in enumerate(read_lines(path, encoding), 1):
        if characters > DOCUMENT_CHARACTERS:
            yield first_line, ["".join(lines)]
            lines = []
            first_line = number
            characters = 0
        lines.append(line + "\n")
        characters += len(line) + 1
    while lines and not lines[-1].strip():
        lines.pop()
    yield first_line, ["".join(lines)]


def read_aligned(source: File, target: File, encoding: str) -> Rows:
    """Line n of one file with line n of the other, unless both are blank."""
    pairs = itertools.zip_longest(read_lines(source, encoding), read_lines(target, encoding))
    source_lines = 0  # up to the last one that is not blank
    target_lines = 0
    for number, (source_text, target_text) in enumerate(pairs, 1):
        if source_text and not source_text.isspace():
            source_lines = number
        if target_text and not target_text.isspace():
            target_lines = number
        has_text = number in (source_lines, target_lines)
        if has_text and source_text is not None and target_text is not None:
            yield number, (source_text, target_text)
    if source_lines != target_lines:
        raise InputError(
            f"{source} has {source_lines:,} lines but {target} has {target_lines:,}, "
            "not counting blank ones at the end: aligned files need the same number"
        )


def open_table(path: File, form: Form, encoding: str, keeps_broken: bool = False) -> Table | None:
    """The table in a file of that form, or None for running text."""
    if form in (Form.CSV, Form.TSV):
        return DelimitedTable(path, encoding, is_csv=form == Form.CSV)
    if form == Form.JSON_LINES:
        return RecordTable(str(path), functools.partial(read_json_lines, path, encoding, keeps_broken))
    if form == Form.JSON_VALUES:
        return RecordTable(str(path), functools.partial(read_json_values, path, encoding))
    if form in (Form.PARQUET, Form.ARROW):
        from transformer_jax.data import columnar  # only here, as pyarrow is slow to import

        return columnar.parquet_table(path) if form == Form.PARQUET else columnar.arrow_table(path)
    return None


def read_table(table: Table, layout: TableLayout, keeps_broken: bool = False, keeps_blank: bool = False) -> Rows:
    """The texts of each row, and then its label if the layout has one.

    A row that lacks a text is an error, or with `keeps_broken` a `BrokenRow`.
    """
    if isinstance(table, RecordTable):
        return _read_records(table, layout, keeps_broken)
    return _read_delimited(table, layout, keeps_broken, keeps_blank)


def read_conversations(table: Table, layout: TableLayout) -> Iterator[tuple[int, list[Message]]]:
    """The messages in each row."""
    [columns] = layout.picked
    names = [layout.names[column] or f"column {column + 1}" for column in columns]
    if isinstance(table, RecordTable):
        records = table.records_with([*names, "tools"])
    else:
        records = _conversation_cells(table, layout, names)
    for number, fields in records:
        where = f"{table.name}, {table.unit} {number}"
        if fields.get("tools") not in (None, "", [], "[]"):
            raise InputError(f"{where}: a list of 'tools' is not supported; describe them in the system message")
        yield number, read_messages({name: fields.get(name) for name in names}, where)


def _conversation_cells(table: DelimitedTable, layout: TableLayout, names: Sequence[str]) -> Records:
    """Each row's picked cells under these names, and any `tools`."""
    [picked] = layout.picked
    columns = dict(zip(names, picked, strict=True))
    if (tools := find_column("tools", layout.names)) is not None:
        columns["tools"] = tools
    unjoined = dataclasses.replace(layout, picked=tuple((column,) for column in columns.values()))
    for number, cells in _read_delimited(table, unjoined):
        yield number, dict(zip(columns, cells, strict=True))


def _read_delimited(
    table: DelimitedTable, layout: TableLayout, keeps_broken: bool = False, keeps_blank: bool = False
) -> Rows:
    assert layout.dialect
    column_count = len(layout.names)
    picked = layout.picked_and_label
    columns = [column for parts in picked for column in parts]
    last_column = max(columns)
    joins_columns = len(columns) > len(picked)
    pick: Callable[[Sequence[str]], Sequence[str]] = operator.itemgetter(*columns)
    if len(columns) == 1:  # itemgetter would return the bare cell, and not a sequence
        pick = operator.itemgetter(slice(last_column, last_column + 1))

    # A stray row is blank or repeats the header. One cell shows whether a row may be one, which keeps this loop fast.
    stray_cells = set()
    if layout.skips_stray_rows:
        stray_cells = {"", *layout.names} if column_count > 1 else {""}

    rows = itertools.dropwhile(lambda row: row[0] < layout.first_line, table.rows(layout.dialect, keeps_blank))
    for number, cells in rows:
        if keeps_blank and not "".join(cells).strip():
            cells = [""] * column_count
        if len(cells) != column_count:
            lacks_a_picked_cell = len(cells) <= last_column
            has_extra_text = "".join(cells[column_count:]).strip()
            if lacks_a_picked_cell or has_extra_text:
                problem = f"{table.name}, line {number}: {len(cells)} column(s), where the first row has {column_count}"
                if not keeps_broken:
                    raise InputError(problem)
                yield number, BrokenRow(problem, len(picked))
                continue
        if cells[last_column] in stray_cells:
            if tuple(cells) == layout.names or not any(pick(cells)):
                continue
            if sorted(cells) == sorted(layout.names):
                raise InputError(f"{table.name}, line {number}: a second header, with the columns in another order")
        if joins_columns:
            yield number, [_join([cells[column] for column in parts]) for parts in picked]
        else:
            yield number, pick(cells)


def _read_records(table: RecordTable, layout: TableLayout, keeps_broken: bool) -> Rows:
    def text_of(fields: dict[str, Any], key: str, number: int) -> str:
        value = fields.get(key)
        if isinstance(value, str) and not isinstance(value, BrokenText):
            return value
        if isinstance(value, bytes):  # some writers of Parquet do not mark their strings as such
            with contextlib.suppress(UnicodeDecodeError):
                return value.decode()
        if isinstance(fields, BrokenRecord):
            raise InputError(fields.problem)
        raise InputError(f"{table.where(number)}: the field {key!r} {_why_not_text(fields, key)}")

    keys_of_texts = [[layout.names[column] for column in parts] for parts in layout.picked]
    all_keys = [layout.names[column] for parts in layout.picked_and_label for column in parts]
    for number, fields in table.records_with(all_keys):
        texts: list[str] = []
        try:
            for keys in keys_of_texts:
                if len(keys) == 1:
                    texts.append(text_of(fields, keys[0], number))
                else:  # a row may leave out some parts of its prompt, but not all
                    present = [key for key in keys if fields.get(key) is not None]
                    texts.append(_join([text_of(fields, key, number) for key in present or keys]))
        except InputError as error:
            if not keeps_broken:
                raise
            texts = BrokenRow(str(error), len(keys_of_texts))
        if layout.label is not None:
            texts.append(_label_of(fields, layout.names[layout.label], table.where(number)))
        yield number, texts


def _label_of(fields: dict[str, Any], key: str, where: str) -> str:
    """A label is a string, or a number or a truth value as JSON writes it. A missing one is empty."""
    value = fields.get(key)
    if isinstance(value, list):
        raise InputError(f"{where}: the field {key!r} is {value!r:.30}, but a text must have exactly one label")
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas marks a missing value
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _why_not_text(fields: dict[str, Any], key: str) -> str:
    if key not in fields:
        return f"is missing; {COLUMNS_SETTING} picks the fields"
    if isinstance(fields[key], BrokenText | bytes):
        return "has half of a surrogate pair or bytes that are not UTF-8, which is not text"
    shown = "null" if fields[key] is None else repr(fields[key])[:30]
    return f"is {shown}, not text; {COLUMNS_SETTING} picks the fields"


def _join(parts: Sequence[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return PART_SEPARATOR.join(part for part in parts if part.strip())
