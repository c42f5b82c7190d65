"""The one place that guesses how a table is laid out: its delimiter, title rows, header and columns."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformer_jax.data import columns
from transformer_jax.data.columns import find_columns, is_known_name, language, role
from transformer_jax.data.tables import (
    COLUMNS_SETTING,
    ONE_COLUMN,
    DelimitedTable,
    Dialect,
    Layout,
    Picked,
    RecordTable,
    Row,
    Table,
)
from transformer_jax.errors import InputError

SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 2**22
TITLE_ROWS = 20
TEXT_COUNTS = {"encoder-decoder": (2,), "decoder": (1, 2), "encoder": (1,)}


@dataclasses.dataclass(frozen=True)
class Request:
    """What is known of a table before it is looked at."""

    kind: str  # of the model
    columns: str = ""
    header: bool | None = None
    bound: str = ""  # the columns that an earlier header bound: alternatives, as in `de,en|2,1`
    first_shard: Layout | None = None
    first_row: tuple[str, ...] = ()  # of the first file, which may be a header of unknown words

    @property
    def counts(self) -> tuple[int, ...]:
        """How many texts an example may have."""
        return TEXT_COUNTS[self.kind]

    def find_by_name(self, names: Sequence[str]) -> Picked | None:
        """The columns that are bound, or else that are asked for, if that is by name and they are among `names`."""
        for wanted, loosely in (self.bound.partition("|")[0], True), (self.columns, False):
            if not columns.is_by_number(wanted) and (picked := find_columns(wanted, names, loosely)):
                return picked
        return None


def guess_layout(table: Table, request: Request) -> Layout | None:
    """The layout that `request` and the first rows show, or None for an empty table. Refuses an unclear one."""
    if isinstance(table, RecordTable):
        if not (records := sample(table.records())):
            return None
        names = tuple(dict.fromkeys(key for _, fields in records for key in fields))
        body: list[Sequence[Any]] = [[fields.get(name) for name in names] for _, fields in records]
        return Layout(names, _pick(f"{table.name}, line {records[0][0]}", names, body, request))

    dialect = _csv_dialect(table, request) if table.is_csv else _tsv_dialect(table)
    if not (rows := _without_titles(sample(table.rows(dialect)), request)):
        return None
    line, first = rows[0]
    where = f"{table.name}, line {line}"
    if _is_several_rows(first):
        raise InputError(f"{where}: rows end in CR alone; save the file with LF or CRLF line ends")
    body = [[*cells, *[""] * (len(first) - len(cells))] for _, cells in rows]
    has_header = _is_header(body, request) if request.header is None else request.header
    if has_header and len(rows) == 1:
        return None
    is_reordered = tuple(first) != request.first_row and sorted(first) == sorted(request.first_row)
    if is_reordered and not has_header and request.header is None and not any(map(columns.is_prose, first)):
        raise InputError(f"{where}: {first} may be the first file's header in another order; set data.header")
    names = tuple(first) if has_header else ("",) * len(first)
    picked = _pick(where, names, body[1:] if has_header else body, request)
    return Layout(names, picked, dialect, first_line=line + 1 if has_header else line, first_row=tuple(first))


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


def quotes_every_cell(table: DelimitedTable) -> bool:
    head = [line for line in itertools.islice(table.lines(), TITLE_ROWS) if line.strip()]
    return len(head) > 1 and all(re.fullmatch('".*"', cell) for line in head for cell in line.split("\t"))


def _tsv_dialect(table: DelimitedTable) -> Dialect:
    """In a TSV quotes are text, unless they wrap every cell, or the tabs and line breaks that make its rows ragged."""
    plain = sample(table.rows(Dialect("\t", quoted=False)), until_broken=True)
    if len({len(cells) for _, cells in plain}) > 1:
        quoted = sample(table.rows(Dialect("\t")), until_broken=True)
        if len({len(cells) for _, cells in quoted}) == 1 and quoted != plain[: len(quoted)]:
            return Dialect("\t")
    return Dialect("\t", quoted=quotes_every_cell(table))


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _is_several_rows(cells: Sequence[str]) -> bool:
    """Whether the CRs in a row divide it into rows of equal width."""
    widths = [len(row.split("\0")) for row in "\0".join(cells).split("\r") if row and row[0] != "\n"]
    return len(widths) > 1 and min(widths) == max(widths) > 1


def _is_named(cells: Sequence[str], request: Request) -> bool:
    return bool(request.find_by_name(cells)) or all(map(is_known_name, _filled(cells)[:2]))


def _csv_dialect(table: DelimitedTable, request: Request) -> Dialect:
    """The delimiter that shows a header, or else that gives the most rows the same number of cells."""

    def head(dialect: Dialect) -> list[Sequence[str]]:
        return [cells for _, cells in _without_titles(sample(table.rows(dialect), until_broken=True), request)]

    scores = {}
    divided = 0  # the most rows that any delimiter divides
    for delimiter in ",;\t|":
        rows = head(Dialect(delimiter))
        widths = [len(cells) for cells in rows if len(_filled(cells)) > 1]
        has_header = bool(rows) and len(rows[0]) > 1 and _is_named(rows[0], request)
        scores[delimiter] = has_header, max(map(widths.count, set(widths)), default=0)
        divided = max(divided, len(widths))
    has_header, agreeing = max(scores.values())
    best = [delimiter for delimiter, score in scores.items() if score == (has_header, agreeing)]
    if 1 in request.counts and not has_header and (lines := head(ONE_COLUMN)):
        is_one_name = set(scores).isdisjoint(lines[0][0]) and (request.header or _is_named(lines[0], request))
        is_irregular = 2 * agreeing <= len(lines) and divided < len(lines)
        if is_one_name or (is_irregular and len(columns.split_columns(request.columns)) < 2):
            return ONE_COLUMN
    if len(best) > 1 and agreeing:
        raise InputError(
            f"{table.name}, line 1: both {best[0]!r} and {best[1]!r} could separate the columns; add a header row"
        )
    rows = head(Dialect(best[0], padded=False))
    pads_first_row = all(cell.startswith(" ") for cells in rows[:1] for cell in cells[1:])
    return Dialect(best[0], padded=pads_first_row or any(cell.startswith(' "') for cells in rows for cell in cells))


def _without_titles(rows: list[Row], request: Request) -> list[Row]:
    """Drops what stands above the table: a title, comments, the names of groups of columns, or Excel's `sep=;`."""
    if rows and re.fullmatch("sep=.?", "".join(rows[0][1]).strip()):
        rows = rows[1:]
    width = min(2, max((len(_filled(cells)) for _, cells in rows), default=0))
    for index, (line, cells) in enumerate(rows[:TITLE_ROWS]):
        if len(_filled(cells)) < width:
            continue
        above = [row for _, row in rows[:index]]
        widest = max((len(_filled(row)) for row in above), default=0)
        is_titled = 0 < widest < width
        has_sentences = any(columns.is_sentence(row[0]) for row in above)
        is_set_apart = not has_sentences and (all(row[0][:1] == "#" for row in above) or line > rows[index - 1][0] + 1)
        if request.header is not False and _is_named(cells, request):
            if is_titled or is_set_apart or (not has_sentences and widest < len(_filled(cells))):
                return rows[index:]
        elif is_titled and (is_set_apart or (request.header and 1 not in request.counts)):
            return rows[index:]
    return rows


def _text_columns(names: Sequence[str], body: list[Sequence[Any]]) -> list[int]:
    distinct = {repr(cells): cells for cells in body}.values()
    return [i for i, name in enumerate(names) if columns.holds_text(name, [cells[i] for cells in distinct])]


def _is_header(rows: list[Sequence[Any]], request: Request) -> bool:
    """Whether the first row has the names that were asked for, well-known ones, or a word above numbers or labels."""
    first, *body = rows

    def mostly(test: Callable[[str], object], column: int) -> bool:
        return 2 * sum(bool(test(cells[column])) for cells in body) > len(body)

    if any(language(cell) and len(first) > 2 and mostly(language, i) for i, cell in enumerate(first)):
        return False  # a column of language codes
    if request.find_by_name(first) or all(map(is_known_name, _filled(first))):
        return True
    if any(columns.is_sentence(cell) and not is_known_name(cell.rstrip("#.:")) for cell in first):
        return False
    if request.first_shard and set(_filled(first)) & set(request.first_shard.names):
        return True
    text = _text_columns([""] * len(first), body)
    if sum(is_known_name(first[i]) for i in text) > 1 or (1 in request.counts and "text" in map(role, first)):
        return True
    if any(map(columns.is_prose, first)):
        return False
    prose = [i for i in text if mostly(columns.is_prose, i)]
    for i, name in enumerate(first):
        if i in prose:  # `hi`, `no` and `it` are words too
            is_sign = name == "en" or (bool(language(name)) and len(name) > 2)
        else:
            is_sign = role(name) in columns.METADATA and (i not in text or bool(prose))
            is_sign |= name[:1].isalpha() and mostly(columns.is_identifier, i)
        if is_sign and not columns.is_identifier(name):
            return True
    return False


def _pick(where: str, names: Sequence[str], body: list[Sequence[Any]], request: Request) -> Picked:
    """The columns by name, by number, by their place in the first shard, or else by what they hold."""

    def refusal(problem: str) -> InputError:
        cells = [next((row[i] for row in body if row[i] not in (None, "")), "") for i in range(len(names))]
        listed = [f"{i + 1}{f' {name!r}' if name else ''}: {cells[i]!r:.40}" for i, name in enumerate(names[:30])]
        return InputError(f"{where}: {problem}. Pick by name or number with {COLUMNS_SETTING}: {'; '.join(listed)}")

    by_number = request.columns or request.bound.rpartition("|")[2]
    if picked := request.find_by_name(names) or find_columns(by_number, names):
        return picked
    text = _text_columns(names, body)
    shard = request.first_shard
    if shard and not any(names) and len(shard.names) == len(names):
        if request.columns or all(parts[0] in text for parts in shard.picked):
            return shard.picked
    elif shard and any(names) and request.bound and not request.columns:
        raise refusal(f"the first file's columns, {request.bound}, are not all here")
    if request.columns:
        missing = [column for column in columns.split_columns(request.columns) if not find_columns(column, names)]
        shown = ", ".join(repr(name[:30]) for name in (names if any(names) else body[0])[:30])
        raise InputError(f"{where}: data.columns={missing[0]} is no single name or number (from 1) among {shown}")
    if len(names) < min(request.counts):
        found = f"one column, {names[0] or body[0][0]!r:.60}" if names else "no column"
        raise InputError(f"{where}: {found}, where translation needs a source and a target")
    picked = _by_meaning(names, text, request.counts)
    if not picked:
        wanted = " or ".join(map(str, request.counts))
        raise refusal(f"it is not clear what to read, as {len(text)} column(s) hold text and this model takes {wanted}")
    if disagrees(columns.spell_columns(picked, names), request.bound):
        raise refusal(f"these are not the columns that the model is trained on, {request.bound.partition('|')[0]}")
    return picked


def _by_meaning(names: Sequence[str], text: list[int], counts: Sequence[int]) -> Picked | None:
    """A named prompt and answer, a named document, two named sides, or else all the columns that hold `text`."""
    roles = [role(name) for name in names]
    prompt = [i for part in columns.PROMPT_PARTS for i, found in enumerate(roles) if found == part]
    answers = [i for i, found in enumerate(roles) if found in columns.ANSWERS and 2 in counts]
    targets = answers or [i for i in text if roles[i] in columns.TARGETS and 2 in counts]
    if prompt and len(targets) == 1 and set(text) <= {*prompt, *targets}:
        return tuple(prompt), tuple(targets)
    folded = [name.strip().casefold() for name in names]
    for name in columns.DOCUMENTS:
        if 1 in counts and folded.count(name) == 1 and not (answers if name == "text" else targets):
            return ((folded.index(name),),)
    sides = [i for i in text if language(names[i]) or roles[i] in columns.SOURCES + columns.TARGETS]
    if len(sides) == 2:
        text = sides
    if len(text) not in counts or (text == [0] and 2 in counts and folded in (["", ""], ["#1", "#2"])):
        return None  # in the second case, a short answer cannot be told from a label
    is_reversed = (text[0] in targets or roles[text[-1]] in columns.SOURCES) and roles[text[0]] != roles[text[-1]]
    return tuple((i,) for i in (text[::-1] if is_reversed else text))


def disagrees(found: str, bound: str) -> bool:
    """Whether a pair of columns is in other languages than the bound pair, or has its names the other way round."""
    ours, theirs = (columns.split_columns(names.partition("|")[0].casefold()) for names in (found, bound))
    if len(ours) != 2 or len(theirs) != 2:
        return False
    if all(map(language, ours + theirs)):
        return list(map(language, ours)) != list(map(language, theirs))
    return ours[0] == theirs[1] or ours[1] == theirs[0]
