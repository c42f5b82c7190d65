"""Tables are corpora with one example per row. This file divides them into rows and cells, and guesses nothing."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from transformer_jax.data.corpus_files import File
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


class BrokenText(str):
    """A field with surrogates in it. Whatever makes records marks it so, and it is refused only if it is read."""


class BrokenRow(list[str]):
    """Blank cells in the place of a row that cannot be read, for a reader that goes on past it."""

    def __init__(self, problem: str, cells: int) -> None:
        super().__init__([""] * cells)
        self.problem = problem


class BrokenRecord(dict[str, Any]):
    """No fields, in the place of a record that cannot be parsed."""

    def __init__(self, problem: str) -> None:
        super().__init__()
        self.problem = problem


class Dialect(NamedTuple):
    """How a line divides into cells."""

    delimiter: str  # empty for a single column
    quoted: bool = True  # by the rules of CSV. Otherwise quotes are text, unless a spreadsheet clearly added them
    padded: bool = True  # whether spaces after a delimiter belong to it, by the rules of CSV


ONE_COLUMN = Dialect("", padded=False)


@dataclasses.dataclass(frozen=True)
class DelimitedTable:
    """A CSV or TSV file."""

    path: File
    encoding: str
    is_csv: bool
    unit = "line"

    @property
    def name(self) -> str:
        return str(self.path)

    def lines(self) -> Iterator[str]:
        return read_lines(self.path, self.encoding)

    def rows(self, dialect: Dialect, keeps_blank: bool = False) -> Rows:
        """The rows that have text, and with `keeps_blank` those of delimiters alone. An empty line is no row."""
        rows = self._quoted_rows(dialect) if dialect.quoted else self._plain_rows(dialect.delimiter)
        return (row for row in rows if "".join(row[1]).strip() or (keeps_blank and len(row[1]) > 1))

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
    """A table whose rows name their fields: JSON, Parquet, Arrow, TensorFlow Datasets and the demo."""

    name: str
    records: Callable[[], Records]
    select: Callable[[Collection[str]], Records] | None = None  # if it can leave the other fields unread
    has_schema: bool = False  # so that no record has a field that the first ones lack
    unit: str = "line"  # what the numbers of its records count

    def records_with(self, names: Collection[str]) -> Records:
        """The records, which need have no fields but those of these names."""
        return self.select(names) if self.select else self.records()

    def where(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


Table = DelimitedTable | RecordTable


class DatasetPart(NamedTuple):
    """A shard of a dataset."""

    table: RecordTable
    file: File | None  # that holds its records, if one does
    identity: object  # what decides its records, besides the content of that file


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A corpus that has a name in place of a path. Its parts have the same fields."""

    name: str
    parts: tuple[DatasetPart, ...]

    @property
    def table(self) -> RecordTable:
        """All its records."""
        return RecordTable(self.name, self._records, has_schema=True, unit="row")

    def _records(self) -> Records:
        for part in self.parts:
            yield from part.table.records()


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
