"""Tables are corpora with one example per row. This file divides them into rows and cells, and guesses nothing."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformer_jax.data.lines import MAX_LINE_CHARACTERS, read_lines
from transformer_jax.errors import InputError

Row = tuple[int, Sequence[str]]  # a line number and its cells
Rows = Iterator[Row]
Records = Iterator[tuple[int, dict[str, Any]]]  # a line number and its fields by name
Picked = tuple[tuple[int, ...], ...]  # for each text of an example, the columns that are joined to make it

COLUMNS_SETTING = "data.columns (--columns in evaluate)"
LABEL_SETTING = "data.label (--label in evaluate)"
HEADER_SETTING = "data.header=true or false (--header or --no-header in evaluate)"
SAMPLE_ROWS = 200  # a layout is guessed from so many rows
SAMPLE_CHARACTERS = 2**22  # or from fewer, if they are long
TOP_ROWS = 20  # titles and the header are looked for in so many
SURROGATE = re.compile("[\ud800-\udfff]")
SPREADSHEET_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')  # a quoted cell that doubles its inner quotes

# Decoded text holds no NUL and no surrogate, so they can stand in for what the csv module cannot be given.
_LONE_CR = "\0"  # at which it would end a row
_NO_DELIMITER = "\ud800"


class Dialect(NamedTuple):
    """How a line divides into cells."""

    delimiter: str  # empty for a single column
    quoted: bool = True  # by the rules of CSV. Otherwise quotes are text, unless a spreadsheet clearly added them
    padded: bool = True  # whether spaces after a delimiter belong to it, by the rules of CSV


ONE_COLUMN = Dialect("", padded=False)


@dataclasses.dataclass(frozen=True)
class DelimitedTable:
    """A CSV or TSV file."""

    path: Path
    encoding: str
    is_csv: bool

    @property
    def name(self) -> str:
        return str(self.path)

    def lines(self) -> Iterator[str]:
        return read_lines(self.path, self.encoding)

    def rows(self, dialect: Dialect) -> Rows:
        """The rows that are not blank."""
        rows = self._quoted_rows(dialect) if dialect.quoted else self._plain_rows(dialect.delimiter)
        return (row for row in rows if "".join(row[1]).strip())

    def _plain_rows(self, delimiter: str) -> Rows:
        for number, line in enumerate(self.lines(), 1):
            cells = line.split(delimiter)
            if '""' in line:
                cells = [_without_spreadsheet_quotes(cell) for cell in cells]
            yield number, cells

    def _quoted_rows(self, dialect: Dialect) -> Rows:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        lines = (line.replace("\r", _LONE_CR) + "\n" for line in self.lines())
        delimiter = dialect.delimiter or _NO_DELIMITER
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=dialect.padded)
        number = 1
        try:
            for cells in reader:
                if _LONE_CR in "".join(cells):
                    cells = [cell.replace(_LONE_CR, "\r") for cell in cells]
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            cause = str(error).replace(f"'{_NO_DELIMITER}'", "the end of the line")
            raise InputError(f"{self.name}, line {number}: a broken row ({cause}); check its quotation marks") from None


def _without_spreadsheet_quotes(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if SPREADSHEET_QUOTED.fullmatch(cell) else cell


@dataclasses.dataclass(frozen=True)
class RecordTable:
    """A table whose rows name their fields: JSON, TensorFlow Datasets and the demo."""

    name: str
    records: Callable[[], Records]


Table = DelimitedTable | RecordTable


def sample(rows: Iterator[tuple[int, Any]], until_broken: bool = False) -> list[tuple[int, Any]]:
    """The first rows of a table. With `until_broken`, a row that cannot be read ends them and is no error."""
    sampled = []
    characters = 0
    try:
        for row in itertools.islice(rows, SAMPLE_ROWS):
            sampled.append(row)
            characters += len(repr(row))
            if characters > SAMPLE_CHARACTERS:
                break
    except InputError:
        if not until_broken:
            raise
    return sampled
