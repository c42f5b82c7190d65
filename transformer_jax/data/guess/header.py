"""Guessing where the rows of a CSV or TSV file start, and whether the first of them is a header."""

import itertools
from typing import NamedTuple

from transformer_jax.data import column_names
from transformer_jax.data.column_names import is_known, language, role
from transformer_jax.data.columns import ReadOptions, find_columns, is_by_number
from transformer_jax.data.guess.cells import (
    Cells,
    filled,
    is_identifier,
    is_numbered,
    is_prose,
    is_sentence,
    mostly,
    padded,
    suggests_header,
    text_columns,
)
from transformer_jax.data.tables import COLUMNS_SETTING, HEADER_SETTING, LABEL_SETTING, TOP_ROWS, Row
from transformer_jax.errors import InputError


class Start(NamedTuple):
    """The first row below any titles."""

    row: int  # an index into the sample
    is_header: bool


class _Sample:
    """The first rows of a table, and what can be said of them before the header is known."""

    def __init__(self, table_name: str, rows: list[Row]) -> None:
        self.table_name = table_name
        self.lines = [line for line, _ in rows]
        column_count = max(len(cells) for _, cells in rows)
        self.rows = [padded(cells, column_count) for _, cells in rows]
        self.filled_counts = [len(filled(cells)) for cells in self.rows]
        self.text_columns = text_columns([""] * column_count, self.rows)
        self.starts_with_sentence = any(map(is_sentence, self.rows[0]))

        # A row with too few cells to be an example may be a title.
        example_cells = min(2, len(self.text_columns), max(self.filled_counts))
        self.first_full_row = next(i for i, count in enumerate(self.filled_counts) if count >= example_cells)
        self.columns = [filled(column) for column in zip(*self.rows[self.first_full_row :], strict=True)]


def find_start(table_name: str, rows: list[Row], options: ReadOptions) -> Start:
    """Where a table starts. The first rule that fits decides, and a row that is half like a header is refused."""
    sample = _Sample(table_name, rows)
    if options.header is False:
        return Start(0 if sample.starts_with_sentence else sample.first_full_row, is_header=False)
    if _has_pandas_names(sample):
        return Start(0, is_header=True)
    top_rows = _top_rows_without_language_codes(sample)
    if (row := _find_row_of_names(sample, top_rows, options)) is not None:
        return Start(row, is_header=True)
    if options.header or not is_by_number(options.label):  # a label's name that is not there is refused later
        return Start(sample.first_full_row, is_header=True)
    return Start(0, is_header=_is_first_row_a_header(sample, top_rows[0], options))


def _has_pandas_names(sample: _Sample) -> bool:
    """Whether the first row is `0,1,...`, which pandas writes for columns that have no names."""
    count = max(sample.filled_counts[0], len(sample.text_columns))
    return bool(sample.text_columns) and filled(sample.rows[0]) == [str(number) for number in range(count)]


def _top_rows_without_language_codes(sample: _Sample) -> list[Cells]:
    """The rows that may be the header. In a column of language codes `eng` is a value and no name, so it is blanked."""
    top_rows = sample.rows[:TOP_ROWS]
    if all(map(is_known, filled(sample.rows[sample.first_full_row]))):
        return top_rows
    code_columns = {i for i, column in enumerate(sample.columns) if mostly(is_known, column)}

    def is_code(column: int, cell: str) -> bool:
        return column in code_columns and role(cell) not in column_names.METADATA

    return [["" if is_code(i, cell) else cell for i, cell in enumerate(cells)] for cells in top_rows]


def _find_row_of_names(sample: _Sample, top_rows: list[Cells], options: ReadOptions) -> int | None:
    """The first row that has the names that are asked for, or has well-known names and only titles above it."""
    for index, cells in enumerate(top_rows):
        if options.is_header(cells):
            return index
        if not _has_known_names(sample, cells, options):
            continue
        if all(count < sample.filled_counts[index] for count in sample.filled_counts[:index]):
            return index
        # Names below a row that is no title may be entries of a word list, which has no prose and no blank lines.
        line = sample.lines[index]
        is_word_list = line == index + 1 and not any(map(is_prose, itertools.chain(*top_rows)))
        if not is_word_list:
            advice = f"If so, name its columns with {COLUMNS_SETTING}; if not, set data.header=false"
            raise InputError(f"{sample.table_name}, line {line}: {filled(cells)} may be a header. {advice}")
    return None


def _has_known_names(sample: _Sample, cells: Cells, options: ReadOptions) -> bool:
    """Whether a row has two well-known names, one that tells alone, or one that is the table's only column."""
    if sum(map(is_known, cells)) > 1:
        return True
    if any(find_columns(name, cells) for name in _telling_names(sample, options)):
        return True
    return max(sample.filled_counts) == 1 and suggests_header(cells[0])


def _telling_names(sample: _Sample, options: ReadOptions) -> list[str]:
    """The names of the columns that the task looks for: a document's, a conversation's or a label's."""
    example_format = options.example_format
    names: list[str] = []
    if example_format.takes_documents:
        names += column_names.DOCUMENTS
    if example_format.takes_conversations:
        names += "messages", "conversations"
    if example_format.needs_label:
        names += column_names.LABELS
    # A column named `spam` may hold the label `spam` too, so the bound name tells only if it stands once.
    label = options.bound_label
    if not is_by_number(label) and sum(bool(find_columns(label, cells)) for cells in sample.rows) == 1:
        names.append(label)
    return names


def _is_first_row_a_header(sample: _Sample, cells: Cells, options: ReadOptions) -> bool:
    """With both of two weaker signs the first row is a header, and with no sign an example. All else is refused."""
    if sample.starts_with_sentence:
        return False
    has_known_name = any(map(suggests_header, cells))
    stands_out = any(_stands_out(sample, column, cell) for column, cell in enumerate(cells))
    if has_known_name and stands_out:
        return True
    mentions_a_side = any(column_names.mentions_a_side(cell) and not is_prose(cell) for cell in cells)
    may_be_title = sample.first_full_row > 0
    if has_known_name or stands_out or mentions_a_side or may_be_title:
        advice = f"Say whether the table has a header with {HEADER_SETTING}"
        if options.example_format.needs_label:
            advice = f"If it is a header, name the column of labels with {LABEL_SETTING}; if not, set data.header=false"
        raise InputError(
            f"{sample.table_name}, line {sample.lines[0]}: {filled(sample.rows[0])} may be a title, a header or an "
            f"example. {advice}"
        )
    return False


def _stands_out(sample: _Sample, column: int, cell: str) -> bool:
    """Whether a cell is a word above ids or labels, as `Nr` is above numbers, or `sentiment` above `pos` and `neg`."""
    values = sample.columns[column]
    if column in sample.text_columns or len(values) < 2 or values.count(cell) != 1:
        return False
    return cell[0].isalpha() and not (is_identifier(cell) or is_numbered(cell) or language(cell))
