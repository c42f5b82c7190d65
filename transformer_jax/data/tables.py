"""Corpora with one example per row, and how a known layout reads them. Nothing here guesses: see layout.py."""

import csv
import dataclasses
import itertools
import operator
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
HEADER_SETTING = "data.header=true or false (--header or --no-header in evaluate)"
SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 2**22
PART_SEPARATOR = "\n\n"
SPREADSHEET_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')
SURROGATE = re.compile("[\ud800-\udfff]")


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
                cells = [c[1:-1].replace('""', '"') if SPREADSHEET_QUOTED.fullmatch(c) else c for c in cells]
            yield number, cells

    def _quoted_rows(self, dialect: Dialect) -> Rows:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        # Decoded text holds no NUL and no surrogate, so they can stand in: for a lone CR, at which the csv module
        # would end a row, and for the delimiter of a single column.
        lines = (line.replace("\r", "\0") + "\n" for line in self.lines())
        reader = csv.reader(
            lines, delimiter=dialect.delimiter or "\ud800", strict=True, skipinitialspace=dialect.padded
        )
        number = 1
        try:
            for cells in reader:
                yield number, [cell.replace("\0", "\r") for cell in cells] if "\0" in "".join(cells) else cells
                number = reader.line_num + 1
        except csv.Error as error:
            cause = str(error).replace("'\ud800'", "the end of the line")
            raise InputError(f"{self.name}, line {number}: a broken row ({cause}); check its quotation marks") from None


@dataclasses.dataclass(frozen=True)
class RecordTable:
    """Rows whose fields carry their names: JSON, TensorFlow Datasets and the demo."""

    name: str
    records: Callable[[], Records]


Table = DelimitedTable | RecordTable


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that it takes to read a table."""

    names: tuple[str, ...]  # of every column; empty strings where there is no header
    picked: Picked
    dialect: Dialect | None = None
    first_line: int = 1  # titles and the header stand above it
    skips_stray_rows: bool = True  # headers that `cat` left further down, and rows with nothing in the columns in use
    possible_header: tuple[str, ...] = ()  # the first row, unless it has a sentence

    @property
    def reading(self) -> tuple[object, ...]:
        """What decides the examples, in plain values. Stored runs hold a hash of it."""
        if not self.dialect:
            return tuple(tuple(self.names[column] for column in parts) for parts in self.picked)
        return self.picked, *self.dialect, self.first_line


def sample(rows: Iterator[tuple[int, Any]], until_broken: bool = False) -> list[tuple[int, Any]]:
    """The first rows of a table. With `until_broken`, a row that cannot be read ends them and is no error."""
    found = []
    size = 0
    try:
        for row in itertools.islice(rows, SAMPLE_ROWS):
            found.append(row)
            if (size := size + len(repr(row))) > SAMPLE_CHARACTERS:
                break
    except InputError:
        if not until_broken:
            raise
    return found


def refuse_rows_in_one(table: DelimitedTable, row: Row) -> None:
    """Refuses a row that lone CRs divide into rows of equal width."""
    number, cells = row
    widths = [len(part.split("\0")) for part in "\0".join(cells).split("\r") if part and part[0] != "\n"]
    if len(widths) > 1 and min(widths) == max(widths) > 1:
        raise InputError(f"{table.name}, line {number}: rows end in CR alone; save the file with LF or CRLF line ends")


def read_table(table: Table, layout: Layout) -> Rows:
    """The texts of each example."""
    if isinstance(table, RecordTable):
        return _pick_fields(table, layout)
    return _pick_cells(table, layout)


def _join(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else PART_SEPARATOR.join(part for part in parts if part.strip())


def _pick_cells(table: DelimitedTable, layout: Layout) -> Rows:
    assert layout.dialect
    width = len(layout.names)
    columns = [column for parts in layout.picked for column in parts]
    last = max(columns)
    is_joined = len(columns) > len(layout.picked)
    pick = operator.itemgetter(*columns) if len(columns) > 1 else operator.itemgetter(slice(last, last + 1))
    # Only a row that has one of these in its last column needs a closer look.
    suspects = {"", *(layout.names if width > 1 else ())} if layout.skips_stray_rows else set()
    for number, cells in itertools.dropwhile(lambda row: row[0] < layout.first_line, table.rows(layout.dialect)):
        if len(cells) != width and (len(cells) <= last or "".join(cells[width:]).strip()):
            raise InputError(f"{table.name}, line {number}: {len(cells)} column(s), where the first row has {width}")
        if cells[last] in suspects:
            if tuple(cells) == layout.names or not any(pick(cells)):
                continue
            if sorted(cells) == sorted(layout.names):
                raise InputError(f"{table.name}, line {number}: a second header, with the columns in another order")
        if is_joined:
            yield number, [_join([cells[column] for column in parts]) for parts in layout.picked]
        else:
            yield number, pick(cells)


def _pick_fields(table: RecordTable, layout: Layout) -> Rows:
    def text_of(fields: dict[str, Any], key: str, number: int) -> str:
        text = fields.get(key)
        if isinstance(text, str) and (text.isascii() or not SURROGATE.search(text)):
            return text
        where = f"{table.name}, line {number}: the field {key!r}"
        if isinstance(text, str):
            raise InputError(f"{where} has half of a surrogate pair or bytes that are not UTF-8, which is not text")
        problem = f"is {'null' if text is None else repr(text)[:30]}, not text" if key in fields else "is missing"
        raise InputError(f"{where} {problem}; {COLUMNS_SETTING} picks the fields")

    keys = [[layout.names[column] for column in parts] for parts in layout.picked]
    for number, fields in table.records():
        texts = []
        for parts in keys:
            if len(parts) == 1:
                texts.append(text_of(fields, parts[0], number))
            else:  # a row may leave out some parts of its prompt, but not all
                present = [key for key in parts if fields.get(key) is not None] or parts
                texts.append(_join([text_of(fields, key, number) for key in present]))
        yield number, texts
