"""Guessing how the lines of a CSV or TSV file divide into cells."""

import itertools
import re

from transformer_jax.data.columns import ReadOptions
from transformer_jax.data.guess.cells import Cells, filled, mostly, suggests_header
from transformer_jax.data.tables import ONE_COLUMN, TOP_ROWS, DelimitedTable, Dialect, Row, sample
from transformer_jax.errors import InputError

CSV_DELIMITERS = ",;\t|"


def guess_dialect(table: DelimitedTable, options: ReadOptions) -> Dialect:
    return _csv_dialect(table, options) if table.is_csv else _tsv_dialect(table)


def _csv_dialect(table: DelimitedTable, options: ReadOptions) -> Dialect:
    """The delimiter is the header's, or else the one that makes the most rows agree. Documents may need none."""
    delimiters = _delimiter_of_header(table, options) or CSV_DELIMITERS
    samples = {}
    for delimiter in delimiters:
        samples[delimiter] = sample(table.rows(Dialect(delimiter, padded=False)), until_broken=True)
    scores = {delimiter: agreeing_rows(rows) for delimiter, rows in samples.items()}
    best, *tied = [delimiter for delimiter in delimiters if scores[delimiter] == max(scores.values())]
    rows = [cells for _, cells in samples[best]]

    if not options.example_format.needs_table and not _has_several_columns(rows, options):
        return ONE_COLUMN
    if tied and scores[best]:
        raise InputError(f"{table.name}, line 1: both {best!r} and {tied[0]!r} could divide the rows; add a header row")
    return Dialect(best, padded=_pads_its_cells(rows))


def _delimiter_of_header(table: DelimitedTable, options: ReadOptions) -> str | None:
    """The only delimiter in the first line, if it divides that into names and every row into as many cells.

    Counting rows is not enough: read with a wrong delimiter, each line of a quoted cell counts as a row.
    """
    try:
        first_line = next(table.lines(), "")
        delimiters = [delimiter for delimiter in CSV_DELIMITERS if delimiter in first_line]
        if len(delimiters) != 1:
            return None
        rows = [cells for _, cells in sample(table.rows(Dialect(delimiters[0], padded=False)))]
    except InputError:
        return None
    if not rows:
        return None
    header = rows[0]
    has_names = sum(map(suggests_header, header)) > 1 or options.is_header(header)
    if has_names and len(header) > 1 and all(len(cells) == len(header) for cells in rows):
        return delimiters[0]
    return None


def agreeing_rows(rows: list[Row]) -> int:
    """How many rows share the commonest number of cells, leaving aside rows of one cell."""
    cell_counts = [len(cells) for _, cells in rows if len(cells) > 1]
    return max(map(cell_counts.count, cell_counts), default=0)


def _has_several_columns(rows: list[Cells], options: ReadOptions) -> bool:
    """Whether the delimiter divides the header, or if there is none, most rows. Otherwise it is punctuation."""
    headers = [cells for cells in rows[:TOP_ROWS] if options.is_header(cells) or any(map(suggests_header, cells))]
    if not headers and options.header:
        headers = rows[:1]
    if headers:
        return any(len(cells) > 1 for cells in headers)
    return mostly(lambda cells: len(filled(cells)) > 1, rows)


def _pads_its_cells(rows: list[Cells]) -> bool:
    """Whether a space follows the first delimiter, as in `en, de`, or comes before any opening quote."""
    after_delimiters = [cell for cells in rows if len(filled(cells)) > 1 for cell in cells[1:]]
    if not after_delimiters or after_delimiters[0].startswith(" "):
        return True
    return any(cell.startswith(' "') for cell in after_delimiters)


def _tsv_dialect(table: DelimitedTable) -> Dialect:
    """In a TSV quotes are text, unless a program clearly added them."""
    return Dialect("\t", quoted=_quotes_even_out_rows(table) or quotes_every_cell(table), padded=False)


def _quotes_even_out_rows(table: DelimitedTable) -> bool:
    """Whether quotes wrap the tabs and line breaks that would otherwise make the rows ragged."""
    plain = sample(table.rows(Dialect("\t", quoted=False)), until_broken=True)
    quoted = sample(table.rows(Dialect("\t", quoted=True)), until_broken=True)
    plain_cell_counts = {len(cells) for _, cells in plain}
    quoted_cell_counts = {len(cells) for _, cells in quoted}
    only_stops_sooner = quoted == plain[: len(quoted)]  # at a stray quotation mark
    return len(quoted_cell_counts) == 1 and quoted_cell_counts != plain_cell_counts and not only_stops_sooner


def quotes_every_cell(table: DelimitedTable) -> bool:
    lines = [line for line in itertools.islice(table.lines(), TOP_ROWS) if line.strip()]
    return len(lines) > 1 and all(re.fullmatch('".*"', cell) for line in lines for cell in line.split("\t"))
