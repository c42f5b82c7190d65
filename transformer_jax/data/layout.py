"""The one place that guesses how a table is laid out. `data.columns` and `data.header` overrule it.

The delimiter is the one that gives the most rows the same width. A row of well-known names is the header, and narrower
rows above it are titles. A column holds text unless its cells are ids or repeat like labels. Names say which columns
are read: a prompt and its answer, a document, or two sides. Otherwise the table must have exactly as many text columns
as the model takes, and the names of a pair must give its direction. Whatever fits these rules only in part is refused.
"""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from transformer_jax.data import column_names as known
from transformer_jax.data.column_names import is_known, language, role, side
from transformer_jax.data.columns import ReadOptions, find_columns, spell_columns, split_columns
from transformer_jax.data.corpus_files import PLAIN_TEXT_ADVICE
from transformer_jax.data.tables import (
    COLUMNS_SETTING,
    HEADER_SETTING,
    ONE_COLUMN,
    DelimitedTable,
    Dialect,
    Layout,
    Picked,
    RecordTable,
    Row,
    Table,
    refuse_rows_in_one,
    sample,
)
from transformer_jax.errors import InputError

Cells = Sequence[Any]  # of one row or one column

TITLE_ROWS = 20
IDENTIFIER = re.compile(
    r"(?=\S*(?:[\d/_@]|\w\.\w))[\w.,:/#%@?&=~+-]*[\w/%]"  # one token such as 1.23, s1, a/b, x_y or a.wav
    r"|[-(\[$€£]*\d[\d.,]* ?[)\]€%]?|\d+[-/.]\d+[-/.]\d+ \d+:[\w:.+ -]+"  # an amount; date and time
    r"|(?:https?://|www\.)\S+|CC[- ]BY\b.*",  # ManyThings gives each pair its credits
    re.ASCII,
)
CONSTANT_ROWS = 5  # so many examples that share one sentence are no chance
PHRASE_REPEATS = 20  # more than a source has translations
EVERYDAY_WORDS = ("he", "hi", "it", "no")  # as well as the codes of languages


def guess_layout(table: Table, request: ReadOptions) -> Layout | None:
    """The layout that `request` and the first rows show, or None for an empty table. Refuses an unclear one."""
    if isinstance(table, RecordTable):
        if not (records := sample(table.records())):
            return None
        names = tuple(dict.fromkeys(name for _, fields in records for name in fields))
        if "+" in request.columns or any(role(name) in known.PROMPT_PARTS for name in names):
            # Rows may leave out parts of a prompt, so one can first appear anywhere.
            names = tuple(dict.fromkeys(name for _, fields in table.records() for name in fields))
        body: list[Cells] = [[fields.get(name) for name in names] for _, fields in records]
        all_records = ([fields.get(name) for name in names] for _, fields in table.records())
        return Layout(names, _pick(f"{table.name}, line {records[0][0]}", names, body, all_records, request))

    dialect = _csv_dialect(table, request) if table.is_csv else _tsv_dialect(table)
    if not (rows := [row for row in sample(table.rows(dialect)) if not re.fullmatch("sep=.?", "".join(row[1]))]):
        return None
    refuse_rows_in_one(table, rows[0])
    start, has_header = _find_start(table.name, rows, request)
    line, first = rows[start]
    if not (body := _padded([cells for _, cells in rows[start + has_header :]], len(first))):
        return None
    names = tuple(first) if has_header else ("",) * len(first)
    all_rows = (_padded([cells], len(first))[0] for number, cells in table.rows(dialect) if number >= line + has_header)
    picked = _pick(f"{table.name}, line {line}", names, body, all_rows, request)
    possible_header = () if any(map(_is_prose, first)) else tuple(first)
    return Layout(names, picked, dialect, line + has_header, possible_header=possible_header)


def refuse_table_as_text(table: DelimitedTable) -> None:
    """Refuses a file of running text whose lines all have the same tabs, and a column of ids or labels."""
    rows = table.rows(Dialect("\t", quoted=False))
    first = next(rows, None)
    if not first or len(first[1]) == 1:
        return
    body: list[Cells] = [cells for _, cells in (first, *sample(rows))]
    if len(body) == 1 or any(len(cells) != len(body[0]) for cells in body):
        return
    names = [""] * len(body[0])
    filled = sum(_mostly(str.strip, column) for column in zip(*body, strict=True))  # indentation is no column
    if filled > max(1, len(_text_columns(names, body))):
        problem = "tabs divide its lines into columns, and not all of them hold text"
        raise InputError(f"{table.name}, line {first[0]}: {problem}. {_list_columns(names, body)}. {PLAIN_TEXT_ADVICE}")


def quotes_every_cell(table: DelimitedTable) -> bool:
    head = [line for line in itertools.islice(table.lines(), TITLE_ROWS) if line.strip()]
    return len(head) > 1 and all(re.fullmatch('".*"', cell) for line in head for cell in line.split("\t"))


def _tsv_dialect(table: DelimitedTable) -> Dialect:
    """In a TSV quotes are text, unless they wrap every cell, or the tabs and line breaks that make its rows ragged."""
    plain, quoted = (sample(table.rows(Dialect("\t", quotes)), until_broken=True) for quotes in (False, True))
    plain_widths, quoted_widths = ({len(cells) for _, cells in rows} for rows in (plain, quoted))
    evens_rows = len(quoted_widths) == 1 and quoted_widths != plain_widths and quoted != plain[: len(quoted)]
    return Dialect("\t", quoted=evens_rows or quotes_every_cell(table), padded=False)


def _csv_dialect(table: DelimitedTable, request: ReadOptions) -> Dialect:
    """The delimiter that gives the most rows the same width, unless the header, or else most rows, lack it."""
    samples = {d: sample(table.rows(Dialect(d, padded=False)), until_broken=True) for d in ",;\t|"}
    widths = {d: [len(cells) for _, cells in rows if len(cells) > 1] for d, rows in samples.items()}
    agreeing = {d: max(map(widths[d].count, widths[d]), default=0) for d in samples}
    best, *tied = [d for d in samples if agreeing[d] == max(agreeing.values())]
    rows = [cells for _, cells in samples[best]]
    headers = [cells for cells in rows[:TITLE_ROWS] if request.find_by_name(cells) or any(map(_is_telling, cells))]
    headers = headers or (rows[:1] if request.header else [])
    is_divided = max(map(len, headers)) > 1 if headers else _mostly(lambda cells: len(_filled(cells)) > 1, rows)
    if 1 in request.counts and not is_divided:
        return ONE_COLUMN
    if tied and agreeing[best]:
        raise InputError(f"{table.name}, line 1: both {best!r} and {tied[0]!r} could divide the rows; add a header row")
    later_cells = [cell for cells in rows if len(_filled(cells)) > 1 for cell in cells[1:]]
    is_padded = all(cell.startswith(" ") for cell in later_cells[:1]) or any(c.startswith(' "') for c in later_cells)
    return Dialect(best, padded=is_padded)


def _find_start(name: str, rows: list[Row], request: ReadOptions) -> tuple[int, bool]:
    """The index of the first row below any titles, and whether it is a header. One that is half like one is refused."""
    body = _padded([cells for _, cells in rows], max(len(cells) for _, cells in rows))
    widths = [len(_filled(cells)) for cells in body]
    text = _text_columns([""] * len(body[0]), body)
    first_full_row = next(index for index, width in enumerate(widths) if width >= min(2, len(text), max(widths)))
    has_sentence = any(map(_is_sentence, body[0]))
    if request.header is False:
        return 0 if has_sentence else first_full_row, False

    if text and _filled(body[0]) == list(map(str, range(max(widths[0], len(text))))):  # as pandas names columns
        return 0, True

    columns = [_filled(column) for column in zip(*body[first_full_row:], strict=True)]
    # In a column of language codes, `eng` is a value and no name.
    is_all_names = all(map(is_known, _filled(body[first_full_row])))
    codes = [i for i, column in enumerate(columns) if _mostly(is_known, column) and not is_all_names]
    top = [
        ["" if i in codes and role(cell) not in known.METADATA else cell for i, cell in enumerate(cells)]
        for cells in body[:TITLE_ROWS]
    ]
    for index, cells in enumerate(top):
        has_document = 1 in request.counts and any(find_columns(document, cells) for document in known.DOCUMENTS)
        has_names = sum(map(is_known, cells)) > 1 or has_document or (max(widths) == 1 and _is_telling(cells[0]))
        if request.find_by_name(cells) or (has_names and max(widths[:index], default=0) < widths[index]):
            return index, True
        line = rows[index][0]
        if has_names and (line > index + 1 or any(map(_is_prose, itertools.chain(*top)))):  # a word list may hold any
            advice = f"If so, name its columns with {COLUMNS_SETTING}; if not, set data.header=false"
            raise InputError(f"{name}, line {line}: {_filled(cells)} may be a header. {advice}")
    if request.header:
        return first_full_row, True

    # A word stands out of a column of ids or labels as `Nr` does above numbers, or `sentiment` above `pos` and `neg`.
    unique = [cell for i, cell in enumerate(top[0]) if i not in text and columns[i].count(cell) == 1 < len(columns[i])]
    stands_out = any(c[0].isalpha() and not (_is_identifier(c) or _is_numbered(c) or language(c)) for c in unique)
    has_known_name = any(map(_is_telling, top[0]))
    hints_at_side = any(known.mentions_a_side(cell) and not _is_prose(cell) for cell in top[0])
    if has_sentence or not (stands_out or has_known_name or hints_at_side or first_full_row):
        return 0, False
    if stands_out and has_known_name:
        return 0, True
    advice = f"Say whether the table has a header with {HEADER_SETTING}"
    raise InputError(f"{name}, line {rows[0][0]}: {_filled(body[0])} may be a title, a header or an example. {advice}")


def _pick(
    where: str, names: Sequence[str], body: list[Cells], all_rows: Iterable[Cells], request: ReadOptions
) -> Picked:
    """The columns that are asked for or bound, or else those that their names and cells point to."""
    if picked := request.find(names):
        return picked
    if request.columns:
        missing = [column for column in split_columns(request.columns) if not find_columns(column, names)]
        shown = ", ".join(repr(name[:30]) for name in (names if any(names) else body[0])[:30])
        raise InputError(f"{where}: data.columns={missing[0]} is no single name or number (from 1) among {shown}")
    text = _text_columns(names, body)
    picked = _by_meaning(names, body, all_rows, text, request)
    if picked and not request.contradicts(spell_columns(picked, names)):
        return picked
    if picked:
        problem = f"these are not the columns that the model is trained on, {request.bound_names}"
    elif len(text) not in request.counts:
        wanted = " or ".join(map(str, request.counts))
        problem = f"it is not clear what to read, as {len(text)} column(s) hold text and this model takes {wanted}"
    elif len(text) == 1:
        problem = f"column {text[0] + 1} holds text, but it is not clear whether others belong to the example"
    else:
        problem = "the names do not settle which columns the model is given and which it learns to write"
    raise InputError(f"{where}: {problem}. {_list_columns(names, body)}")


def _list_columns(names: Sequence[str], body: list[Cells]) -> str:
    samples = [next((row[i] for row in body if row[i] not in (None, "")), "") for i in range(len(names))]
    listed = [f"{i + 1}{f' {name!r}' if name else ''}: {samples[i]!r:.40}" for i, name in enumerate(names[:30])]
    return f"Pick by name or number with {COLUMNS_SETTING}: {'; '.join(listed)}"


def _by_meaning(
    names: Sequence[str], body: list[Cells], all_rows: Iterable[Cells], text: list[int], request: ReadOptions
) -> Picked | None:
    """A named prompt and answer, a named document, two named sides, or else all the columns that hold `text`."""
    counts = request.counts
    roles = [role(name) for name in names]
    is_chat = any(found in known.ASSISTANTS for found in roles)
    parts = [part for part in known.PROMPT_PARTS if is_chat or part not in known.USERS]
    prompt = [i for part in parts for i, found in enumerate(roles) if found == part]
    answers = [i for i, found in enumerate(roles) if found in known.ANSWERS and 2 in counts]
    targets = answers or [i for i in text if roles[i] in known.TARGETS and 2 in counts]
    if prompt and len(targets) == 1 and set(text) <= {*prompt, *targets}:
        # A task or the choices of a question may look like labels. `source` says where a row is from.
        others = [i for i, name in enumerate(names) if name and i not in prompt + targets]
        unknown = [i for i in others if roles[i] not in (*known.METADATA, "source")]
        varies = unknown and any(row[i] != body[0][i] for row in all_rows for i in unknown)
        return None if varies else (tuple(prompt), tuple(targets))

    for name in known.DOCUMENTS if 1 in counts else ():
        if document := find_columns(name, names):
            at_stake = answers if name == "text" else targets
            if all(str(row[i]) in str(row[document[0][0]]) for row in body for i in at_stake):
                return document  # no answer is lost
    if prompt and targets:
        return None

    sides = [i for i in text if language(names[i]) or roles[i] in known.SOURCES + known.TARGETS]
    if len(sides) == 2:
        text = sides
    # A decoder takes one text or two, so only its name can tell a label beside a text from a short answer.
    filled = [i for i in range(len(names)) if any(row[i] not in (None, "") for row in body)]
    usable = [i for i in filled if i in text or roles[i] not in known.METADATA]
    if len(text) not in counts or len(text) < min(len(usable), max(counts)):
        return None
    text = sorted(text, key=lambda i: side(names[i]))
    chosen = [names[i] for i in text]
    # With data.header=true, a translator reads on below a header of foreign words as it would with none.
    is_skipped = request.header and 1 not in counts and not any(map(known.mentions_a_side, chosen))
    return tuple((i,) for i in text) if len(text) == 1 or is_skipped or known.give_direction(*chosen) else None


def _text_columns(names: Sequence[str], body: list[Cells]) -> list[int]:
    distinct = {repr(cells): cells for cells in body}.values()
    columns = [_filled([cells[i] for cells in distinct]) for i in range(len(names))]
    text = [i for i, name in enumerate(names) if _holds_text(name, columns[i])]
    return [i for i in text if not _mostly(_is_numbered, columns[i])] or text  # `Room 1,Zimmer 1` is a pair


def _holds_text(name: str, cells: list[str]) -> bool:
    """False for ids, numbers, URLs, language codes, constants and labels."""
    different = len(set(cells))
    is_constant = different == 1 and len(cells) >= CONSTANT_ROWS
    if is_constant or _mostly(known.LANGUAGE_CODES.get, cells) or 2 * sum(map(_is_identifier, cells)) >= len(cells):
        return False
    if role(name) in known.METADATA:
        return _mostly(_is_sentence, cells)  # `id` is also Indonesian
    return len(cells) <= 2 or len(cells) < different * (PHRASE_REPEATS if _mostly(_is_prose, cells) else 2)


def _is_telling(cell: str) -> bool:
    """Whether a cell by itself suggests a header."""
    return is_known(cell) and cell.strip().casefold() not in EVERYDAY_WORDS


def _is_identifier(cell: str) -> bool:
    return len(cell) < 2000 and bool(IDENTIFIER.fullmatch(cell))


def _is_numbered(cell: str) -> bool:
    """Whether half of a cell's words have digits, as in a date or `Genesis 1:1`."""
    words = cell.split(maxsplit=12)
    return 1 < len(words) <= 2 * sum(bool(re.search(r"\d", word)) for word in words) and not _is_sentence(cell)


def _is_sentence(cell: str) -> bool:
    """Whether a cell ends in punctuation, in any script."""
    return unicodedata.category(cell.rstrip()[-1:] or " ") in ("Po", "Pi", "Pf")


def _is_prose(cell: str) -> bool:
    return _is_sentence(cell) or len(cell.split(maxsplit=3)) > 3


def _mostly(test: Callable[[Any], object], cells: Cells) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def _filled(cells: Cells) -> list[str]:
    """The cells that are not blank. A JSON list, such as a conversation, counts: it must not be passed over."""
    return [str(cell).strip() for cell in cells if isinstance(cell, str | list) and str(cell).strip()]


def _padded(rows: list[Cells], width: int) -> list[Cells]:
    return [[*cells, *[""] * (width - len(cells))] for cells in rows]
