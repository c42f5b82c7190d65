"""The layout that a run stored in format 1 or 2 trained on: a table's first columns, whatever they hold.

Such a run recorded no layout, so resuming it on the same examples takes these rules. They must never change.
"""

import re
from pathlib import Path

from transformer_jax.data.columns import ReadOptions, find_columns, is_by_number, split_columns
from transformer_jax.data.json_records import read_json_lines
from transformer_jax.data.layout import TITLE_ROWS, quotes_every_cell
from transformer_jax.data.tables import DelimitedTable, Dialect, Layout, RecordTable, Table, sample
from transformer_jax.errors import InputError

COLUMN_NAME = re.compile(
    r"(?:(?:source|target|src|tgt|trg|text|sentence|translation|original|reference|input|output|prompt|answer|question"
    r"|completion|response|instruction|content|document|id|index|label|lang|language|col|column"
    r"|ar|bg|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hr|hu|it|ja|ko|lt|lv|nl|no|pl|pt|ro|ru|sk|sl|sv|th|tr|uk|vi|zh"
    r"|eng|deu|ger|fra|spa|ita|por|rus|jpn|zho|english|german|deutsch|englisch|french|français|spanish|español|italian"
    r"|portuguese|dutch|russian|polish|czech|turkish|arabic|hindi|chinese|japanese|korean)"
    r"(?:[-_ ](?:us|gb|br|cn|\d+)|\d+)?(?:[-_ ](?=.)|$)){0,3}"
)


def stored_table(path: Path, encoding: str) -> Table | None:
    """Only three extensions made a table. All else was running text."""
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    if extension == ".jsonl":
        return RecordTable(str(path), lambda: read_json_lines(path, encoding))
    return DelimitedTable(path, encoding, extension == ".csv") if extension in (".csv", ".tsv") else None


def stored_layout(table: Table, request: ReadOptions) -> Layout | None:
    dialect = None
    if isinstance(table, DelimitedTable):
        dialects = map(Dialect, ",;\t") if table.is_csv else [Dialect("\t", quotes_every_cell(table))]
        dialect = max(dialects, key=lambda dialect: _agreeing_rows(table, dialect))
    rows = sample(table.rows(dialect) if dialect else table.records())[:TITLE_ROWS]  # type: ignore[union-attr]
    if not rows:
        return None
    line, first = rows[0]
    for number, cells in rows if dialect else ():  # titles above a header
        if len(filled := [cell.strip().casefold() for cell in cells if cell.strip()]) > 1:
            if {*split_columns(request.columns.casefold())} & {*filled} or all(map(COLUMN_NAME.fullmatch, filled[:2])):
                line, first = number, cells
            break
    names = [name.strip().casefold() for name in first]
    default = ",".join(map(str, range(1, min(len(names), max(request.counts)) + 1)))
    if 1 in request.counts and "text" in names:
        default = str(names.index("text") + 1)
    picked = find_columns(request.columns or default, names)
    if not picked or len(picked) not in request.counts:
        raise InputError(f"{table.name}, line {line}: the columns that this run trained on are not among {names}")
    if not dialect:
        return Layout(tuple(first), picked)
    has_header = not is_by_number(request.columns) or all(COLUMN_NAME.fullmatch(names[i]) for i, *_ in picked)
    return Layout(
        tuple(first) if has_header else ("",) * len(first), picked, dialect, line + has_header, skips_stray_rows=False
    )


def _agreeing_rows(table: DelimitedTable, dialect: Dialect) -> int:
    widths = [len(cells) for _, cells in sample(table.rows(dialect), until_broken=True) if len(cells) > 1]
    return max(map(widths.count, widths), default=0)
