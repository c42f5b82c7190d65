"""Guessing the layout of one table from its first rows."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

from transformer_jax.data import column_names
from transformer_jax.data.columns import ReadOptions
from transformer_jax.data.conversations import is_conversation
from transformer_jax.data.guess.cells import Cells, is_prose, padded
from transformer_jax.data.guess.columns import Columns, pick_columns
from transformer_jax.data.guess.dialect import guess_dialect
from transformer_jax.data.guess.header import find_start
from transformer_jax.data.guess.labels import pick_label, pick_labelled_texts
from transformer_jax.data.layout import TableLayout
from transformer_jax.data.tables import DelimitedTable, RecordTable, Row, Table, sample
from transformer_jax.errors import InputError

EXCEL_SEPARATOR_LINE = re.compile("sep=.?")


def guess_table_layout(table: Table, options: ReadOptions) -> TableLayout | None:
    """The layout that the options and the first rows show, or None for an empty table. Refuses an unclear one."""
    if isinstance(table, RecordTable):
        return _layout_of_records(table, options)
    return _layout_of_delimited(table, options)


def _layout_of_delimited(table: DelimitedTable, options: ReadOptions) -> TableLayout | None:
    # 1. The delimiter and the quoting.
    dialect = guess_dialect(table, options)
    rows = [(line, cells) for line, cells in sample(table.rows(dialect)) if not _is_excel_separator(cells)]
    if not rows:
        return None
    _refuse_rows_that_end_in_cr(table, rows[0])

    # 2. The titles and the header.
    start = find_start(table.name, rows, options)
    start_line, start_cells = rows[start.row]
    column_count = len(start_cells)
    names = tuple(start_cells) if start.is_header else ("",) * column_count
    first_line = start_line + 1 if start.is_header else start_line

    def below_header(rows: Iterable[Row]) -> Iterator[Cells]:
        return (padded(cells, column_count) for line, cells in rows if line >= first_line)

    examples = list(below_header(rows))
    if not examples:
        return None

    # 3. The columns.
    columns = Columns(names, examples, all_rows=below_header(table.rows(dialect)))
    layout = _layout_of_columns(f"{table.name}, line {start_line}", columns, options)
    possible_header = () if any(map(is_prose, start_cells)) else tuple(start_cells)
    return dataclasses.replace(layout, dialect=dialect, first_line=first_line, possible_header=possible_header)


def _layout_of_columns(where: str, columns: Columns, options: ReadOptions) -> TableLayout:
    """The part of a layout that says which columns are read, and what they hold."""
    names = tuple(columns.names)
    if options.example_format.needs_label:
        label = pick_label(where, columns, options)
        return TableLayout(names, pick_labelled_texts(where, columns, label, options), label=label)
    picked = pick_columns(where, columns, options)
    if options.example_format.takes_conversations and columns.make_conversations(picked):
        joined = tuple(column for parts in picked for column in parts)
        return TableLayout(names, (joined,), holds_conversations=True)
    return TableLayout(names, picked)


def _is_excel_separator(cells: Cells) -> bool:
    return bool(EXCEL_SEPARATOR_LINE.fullmatch("".join(cells)))


def _refuse_rows_that_end_in_cr(table: DelimitedTable, row: Row) -> None:
    """Refuses a row that is really several: lone CRs divide it into parts with the same number of cells."""
    line, cells = row
    parts = "\0".join(cells).split("\r")  # decoded text holds no NUL, so it can stand for the delimiter
    cell_counts = [len(part.split("\0")) for part in parts if part and not part.startswith("\n")]
    if len(cell_counts) > 1 and min(cell_counts) == max(cell_counts) > 1:
        raise InputError(f"{table.name}, line {line}: rows end in CR alone; save the file with LF or CRLF line ends")


def _layout_of_records(table: RecordTable, options: ReadOptions) -> TableLayout | None:
    """Records name their fields, so only the columns are left to guess."""
    records = sample(table.records())
    if not records:
        return None
    names = _field_names(records)
    first_line, first_fields = records[0]
    has_prompts = any(column_names.role(name) in column_names.PROMPT_PARTS for name in names)
    has_parts = "+" in options.columns or has_prompts or any(map(is_conversation, first_fields.values()))
    if has_parts and not (table.has_schema or options.find_by_name(names)):
        names = _field_names(table.records())  # rows may leave out parts of a prompt, so one can first appear anywhere

    def as_rows(records: Iterable[tuple[int, dict[str, Any]]]) -> Iterator[Cells]:
        return ([fields.get(name) for name in names] for _, fields in records)

    columns = Columns(names, list(as_rows(records)), all_rows=as_rows(table.records()))
    return _layout_of_columns(table.where(first_line), columns, options)


def _field_names(records: Iterable[tuple[int, dict[str, Any]]]) -> tuple[str, ...]:
    """All the names of fields, in the order in which they first appear."""
    return tuple(dict.fromkeys(name for _, fields in records for name in fields))
