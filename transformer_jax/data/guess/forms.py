"""Guessing the form of a file, from its extension and its first characters: a table, running text, or neither."""

import re
from pathlib import Path

from transformer_jax.data.columns import ReadOptions
from transformer_jax.data.corpus_files import File, without_compression
from transformer_jax.data.guess.cells import Cells, mostly, text_columns
from transformer_jax.data.guess.columns import Columns
from transformer_jax.data.layout import Form
from transformer_jax.data.lines import read_text
from transformer_jax.data.tables import TOP_ROWS, DelimitedTable, Dialect, sample
from transformer_jax.errors import InputError

CSV_SUFFIXES = (".csv", ".psv")
TSV_SUFFIXES = (".tsv", ".tab")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
RECORD_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json", *PARQUET_SUFFIXES, *ARROW_SUFFIXES)
TABLE_SUFFIXES = (*CSV_SUFFIXES, *TSV_SUFFIXES, *RECORD_SUFFIXES)
MARKUP_SUFFIXES = (".sgm", ".sgml", ".xml", ".tmx", ".xlf", ".xliff", ".html", ".htm", ".srt", ".vtt")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".7z")
BINARY_SUFFIXES = (*ARCHIVE_SUFFIXES, ".xlsx", ".xls", ".docx", ".pdf")

MARKUP_START = re.compile(r"<(?:\?xml|!doctype|html|tmx|xliff|mteval|srcset|refset|tstset|doc|seg|url)[\s>]", re.I)
JSON_OBJECTS_START = re.compile(r'(?:\[\s*)?\{\s*"[^"\n]*"\s*:')
JSON_LINES_START = re.compile(r"\{.*\}[ \r]*\n|\[.*\]\s*\n\s*\[")  # an object on one line, or a list on each of two
JSON_STRINGS_START = re.compile(r'\[ *"')

PLAIN_TEXT_ADVICE = "To take it as plain text all the same, write text: before the corpus's name"


def suffix(path: File) -> str:
    """The extension, leaving aside that of its compression and a shard's number."""
    return Path(re.sub(r"[-.]\d+(?:-of-\d+)?$", "", without_compression(path.name))).suffix


def guess_form(path: File, options: ReadOptions) -> Form:
    """The form of a file. Markup and unknown binary files are refused."""
    extension = suffix(path)
    if extension in PARQUET_SUFFIXES:
        return Form.PARQUET
    if extension in ARROW_SUFFIXES:
        return Form.ARROW
    start = _read_start(path, options.encoding)
    if extension in CSV_SUFFIXES:
        return Form.CSV
    if extension in TSV_SUFFIXES:
        return Form.TSV
    if extension in TABLE_SUFFIXES or JSON_OBJECTS_START.match(start):
        # A list holds the rows, unless it is a row itself: one of several lines, or strings in a JSON Lines file.
        is_one_row = extension in JSON_LINES_SUFFIXES and JSON_STRINGS_START.match(start)
        return Form.JSON_LINES if is_one_row or JSON_LINES_START.match(start) else Form.JSON_VALUES
    expects_columns = options.columns or options.header or options.bound or options.example_format.needs_table
    if expects_columns and _share_of_lines_with_tabs(start) > 0.5:
        return Form.TSV
    return Form.TEXT


def refuse_table_as_running_text(path: File, encoding: str) -> None:
    """Refuses a file of running text whose lines all have the same number of tabs, and a column of ids or labels."""
    rows = DelimitedTable(path, encoding, is_csv=False).rows(Dialect("\t", quoted=False))
    first_line, first_cells = next(rows, (0, ()))
    if len(first_cells) < 2:
        return
    sampled: list[Cells] = [first_cells, *(cells for _, cells in sample(rows))]
    if len(sampled) == 1 or any(len(cells) != len(first_cells) for cells in sampled):
        return
    names = [""] * len(first_cells)
    filled_count = sum(mostly(str.strip, column) for column in zip(*sampled, strict=True))  # indentation is no column
    if filled_count > max(1, len(text_columns(names, sampled))):
        problem = "tabs divide its lines into columns, and not all of them hold text"
        advice = Columns(names, sampled).advice()
        raise InputError(f"{path}, line {first_line}: {problem}. {advice}. {PLAIN_TEXT_ADVICE}")


def refuse_table_as_aligned_file(path: File, encoding: str) -> None:
    """Refuses one of two aligned files if it has several lines, and tabs in all of them."""
    start = _read_start(path, encoding)
    if _share_of_lines_with_tabs(start) == 1 and "\n" in start.strip():
        raise InputError(f"{path}: its lines have tabs, so this is a table, not one side. {PLAIN_TEXT_ADVICE}")


def _read_start(path: File, encoding: str) -> str:
    """The first characters of a file, which is refused if it is binary or markup."""
    extension = suffix(path)
    if extension in BINARY_SUFFIXES:
        raise InputError(f"{path}: {extension} files cannot be read; unpack it, or save it as text, CSV or JSON Lines")
    start = next(read_text(path, encoding), "").lstrip("\ufeff \r\n")
    # A table's first cell may hold tags, but a table does not start with Markdown's code fence.
    starts_as_markup = start.startswith("```") if extension in TABLE_SUFFIXES else MARKUP_START.match(start)
    if extension in MARKUP_SUFFIXES or starts_as_markup:
        raise InputError(
            f"{path}: this is markup, whose tags are not text; extract its text first. {PLAIN_TEXT_ADVICE}"
        )
    return start


def _share_of_lines_with_tabs(text: str) -> float:
    """The share of the first lines that have a tab between two cells."""
    lines = [line.strip() for line in text.split("\n", TOP_ROWS)[:TOP_ROWS] if line.strip()]
    return sum("\t" in line for line in lines) / max(1, len(lines))
