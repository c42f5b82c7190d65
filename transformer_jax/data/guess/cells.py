"""What the cells of a table look like: sentences, ids, labels or names of columns."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from transformer_jax.data import column_names

Cells = Sequence[Any]  # of one row or one column. Those of a JSON table may be any JSON value

IDENTIFIER = re.compile(
    r"(?=\S*(?:[\d/_@]|\w\.\w))[\w.,:/#%@?&=~+-]*[\w/%]"  # one token such as 1.23, s1, a/b, x_y or a.wav
    r"|[-(\[$€£]*\d[\d.,]* ?[)\]€%]?"  # an amount
    r"|\d+[-/.]\d+[-/.]\d+ \d+:[\w:.+ -]+"  # a date and time
    r"|(?:https?://|www\.)\S+"  # a URL
    r"|CC[- ]BY\b.*",  # the credits that ManyThings gives each pair
    re.ASCII,
)
MAX_IDENTIFIER_CHARACTERS = 2000
CONSTANT_ROWS = 5  # so many examples that share one sentence are no chance
LABEL_REPEATS = 2  # words that occur this often on average are labels
PROSE_LABEL_REPEATS = 20  # and so are phrases that occur more often than a source has translations
EVERYDAY_WORDS = ("he", "hi", "it", "no")  # as well as the codes of languages


# One cell.


def is_sentence(cell: str) -> bool:
    """Whether a cell ends in punctuation, in any script."""
    last_character = cell.rstrip()[-1:]
    return bool(last_character) and unicodedata.category(last_character) in ("Po", "Pi", "Pf")


def is_prose(cell: str) -> bool:
    """Whether a cell is a sentence, or has more than three words."""
    return is_sentence(cell) or len(cell.split(maxsplit=3)) > 3


def is_identifier(cell: str) -> bool:
    return len(cell) < MAX_IDENTIFIER_CHARACTERS and bool(IDENTIFIER.fullmatch(cell))


def is_numbered(cell: str) -> bool:
    """Whether at least half of a cell's several words have digits, as in a date or `Genesis 1:1`."""
    words = cell.split(maxsplit=12)
    with_digits = sum(bool(re.search(r"\d", word)) for word in words)
    return len(words) > 1 and 2 * with_digits >= len(words) and not is_sentence(cell)


def suggests_header(cell: str) -> bool:
    """Whether a cell is a well-known name of a column, and no everyday word."""
    return column_names.is_known(cell) and cell.strip().casefold() not in EVERYDAY_WORDS


# Many cells.


def mostly(test: Callable[[Any], object], cells: Cells) -> bool:
    """Whether more than half of the cells pass a test."""
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def filled(cells: Cells) -> list[str]:
    """The cells that are not blank, stripped. A JSON list, such as a conversation, counts: it must not be missed."""
    texts = (str(cell).strip() for cell in cells if isinstance(cell, str | list))
    return [text for text in texts if text]


def padded(cells: Cells, column_count: int) -> Cells:
    """A row with blank cells added, up to that many."""
    return [*cells, *[""] * (column_count - len(cells))]


def text_columns(names: Sequence[str], rows: Sequence[Cells]) -> list[int]:
    """The indices of the columns that hold text."""
    distinct_rows = {repr(cells): cells for cells in rows}.values()  # a repeated example makes no label
    columns = [filled([cells[i] for cells in distinct_rows]) for i in range(len(names))]
    candidates = [i for i, name in enumerate(names) if _holds_text(name, columns[i])]
    unnumbered = [i for i in candidates if not mostly(is_numbered, columns[i])]
    return unnumbered or candidates  # `Room 1,Zimmer 1` is a pair


def _holds_text(name: str, cells: list[str]) -> bool:
    """False for a column of constants, language codes, ids, numbers, URLs or labels, and for an empty one."""
    distinct_count = len(set(cells))
    if distinct_count == 1 and len(cells) >= CONSTANT_ROWS:
        return False
    if mostly(column_names.LANGUAGE_CODES.get, cells):
        return False
    if 2 * sum(map(is_identifier, cells)) >= len(cells):
        return False
    if column_names.role(name) in column_names.METADATA:
        return mostly(is_sentence, cells)  # `id` is also Indonesian
    if len(cells) <= 2:
        return True
    label_repeats = PROSE_LABEL_REPEATS if mostly(is_prose, cells) else LABEL_REPEATS
    return len(cells) < distinct_count * label_repeats
