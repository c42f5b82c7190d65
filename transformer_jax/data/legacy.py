"""The layout that a run stored in format 1 or 2 trained on: a table's first columns, whatever they hold.

Such a run recorded no layout, so resuming it on the same examples takes these rules. They must never change.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from transformer_jax.data.columns import ReadOptions, find_columns, is_by_number, split_columns
from transformer_jax.data.corpus_files import File
from transformer_jax.data.guess.dialect import agreeing_rows, quotes_every_cell
from transformer_jax.data.layout import Form, TableLayout
from transformer_jax.data.tables import TOP_ROWS, DelimitedTable, Dialect, Picked, RecordTable, Row, Table, sample
from transformer_jax.errors import InputError

TABLE_FORMS = {".csv": Form.CSV, ".tsv": Form.TSV, ".jsonl": Form.JSON_LINES}
COLUMN_NAME = re.compile(
    r"(?:(?:source|target|src|tgt|trg|text|sentence|translation|original|reference|input|output|prompt|answer|question"
    r"|completion|response|instruction|content|document|id|index|label|lang|language|col|column"
    r"|ar|bg|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hr|hu|it|ja|ko|lt|lv|nl|no|pl|pt|ro|ru|sk|sl|sv|th|tr|uk|vi|zh"
    r"|eng|deu|ger|fra|spa|ita|por|rus|jpn|zho|english|german|deutsch|englisch|french|français|spanish|español|italian"
    r"|portuguese|dutch|russian|polish|czech|turkish|arabic|hindi|chinese|japanese|korean)"
    r"(?:[-_ ](?:us|gb|br|cn|\d+)|\d+)?(?:[-_ ](?=.)|$)){0,3}"
)


def form_of(path: File) -> Form:
    """Only three extensions made a table. All else was running text."""
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    return TABLE_FORMS.get(extension, Form.TEXT)


def table_layout(table: Table, options: ReadOptions) -> TableLayout | None:
    """The layout of a table, or None for an empty one."""
    if isinstance(table, RecordTable):
        if not (records := sample(table.records())):
            return None
        line, fields = records[0]
        return TableLayout(tuple(fields), _pick(f"{table.name}, line {line}", _folded(fields), options))

    dialect = _dialect(table)
    if not (rows := sample(table.rows(dialect))):
        return None
    line, cells = _first_row(rows[:TOP_ROWS], options)
    names = _folded(cells)
    picked = _pick(f"{table.name}, line {line}", names, options)
    has_known_names = all(COLUMN_NAME.fullmatch(names[parts[0]]) for parts in picked)
    if has_known_names or not is_by_number(options.columns):
        return TableLayout(tuple(cells), picked, dialect, first_line=line + 1, skips_stray_rows=False)
    return TableLayout(("",) * len(cells), picked, dialect, first_line=line, skips_stray_rows=False)


def _dialect(table: DelimitedTable) -> Dialect:
    if not table.is_csv:
        return Dialect("\t", quoted=quotes_every_cell(table))
    dialects = [Dialect(delimiter) for delimiter in ",;\t"]
    return max(dialects, key=lambda dialect: agreeing_rows(sample(table.rows(dialect), until_broken=True)))


def _first_row(rows: list[Row], options: ReadOptions) -> Row:
    """The header, if only titles of one cell stand above it, and else the first row of all."""
    asked_for = split_columns(options.columns.casefold())
    for line, cells in rows:
        names = [name for name in _folded(cells) if name]
        if len(names) > 1:
            is_header = any(name in asked_for for name in names) or all(map(COLUMN_NAME.fullmatch, names[:2]))
            return (line, cells) if is_header else rows[0]
    return rows[0]


def _pick(where: str, names: list[str], options: ReadOptions) -> Picked:
    """The columns that were asked for, or else one named `text`, or else the first one or two."""
    example_format = options.example_format
    if options.columns:
        columns = options.columns
    elif example_format.takes_documents and "text" in names:
        columns = str(names.index("text") + 1)
    else:
        count = min(len(names), max(example_format.text_counts))
        columns = ",".join(str(number) for number in range(1, count + 1))
    picked = find_columns(columns, names)
    if not picked or len(picked) not in example_format.text_counts:
        raise InputError(f"{where}: the columns that this run trained on are not among {names}")
    return picked


def _folded(names: Iterable[str]) -> list[str]:
    return [name.strip().casefold() for name in names]
