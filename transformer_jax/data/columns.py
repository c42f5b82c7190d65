"""`data.columns`: how users name columns, and how the first header binds them for the files that follow.

To bind is to remember which columns a model learns from, so that its other shards, its validation corpus and
`evaluate` are read in the same direction. A binding is a string that runs store: the names, such as `de,en`, and then
the user's numbers if there were any, as in `de,en|2,1`. The numbers serve for files that lack those names.
A classifier's binding ends with its label's name or number, as in `premise,hypothesis||verdict`.
"""

import dataclasses
import re
from collections.abc import Sequence

from transformer_jax.data.column_names import PROMPT_PARTS, Side, language, role, side
from transformer_jax.data.example_format import ExampleFormat
from transformer_jax.data.layout import TableLayout
from transformer_jax.data.tables import Picked

ANY_PROMPT = "any prompt,its answer"  # binds no names, as each file may have other parts of a prompt
ANY_CONVERSATION = "any conversation"  # likewise, as files name their messages in several ways
BEFORE_LABEL = "||"
UNUSABLE_NAME = re.compile(r"^#?\d*$|[,|]")  # empty, a number, `#1` as in a JSON list, or with one of our separators


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How a corpus is to be read: the task's format, the user's settings, and what an earlier header bound."""

    example_format: ExampleFormat
    columns: str = ""
    header: bool | None = None
    encoding: str = "utf-8"
    legacy: bool = False  # by the rules of formats 1 and 2
    bound: str = ""
    label: str = ""  # the name or the number of the column of labels
    keeps_broken_rows: bool = False  # as examples that have a `problem`, in place of an error
    keeps_blank_rows: bool = False  # those of delimiters alone, as `paste` makes of two blank lines

    @property
    def bound_names(self) -> str:
        return names_of_binding(self.bound)

    @property
    def bound_label(self) -> str:
        return self.bound.partition(BEFORE_LABEL)[2]

    def bind(self, layout: TableLayout) -> str:
        """The binding of a table. It is empty if the table has no names and the user gave no numbers."""
        if layout.label is not None:
            label = spell_columns(((layout.label,),), layout.names) or str(layout.label + 1)
            return self._bind_texts(layout) + BEFORE_LABEL + label
        if not self.columns and layout.holds_conversations:
            return ANY_CONVERSATION
        first_name = layout.names[layout.picked[0][0]]
        if not self.columns and len(layout.picked) == 2 and role(first_name) in PROMPT_PARTS:
            return ANY_PROMPT
        return self._bind_texts(layout)

    def _bind_texts(self, layout: TableLayout) -> str:
        names = spell_columns(layout.picked, layout.names)
        numbers = self.columns if is_by_number(self.columns) else ""
        return "|".join(part for part in (names, numbers) if part)

    def find_by_name(self, names: Sequence[str]) -> Picked | None:
        """The columns that are bound or asked for by name. A bound language goes by any of its names."""
        for wanted in self.bound_names, self.columns:
            if not is_by_number(wanted) and (picked := find_columns(wanted, names)):
                return picked
        languages = [language(name) for name in split_columns(self.bound_names)]
        if all(languages) and len(set(languages)) == len(languages):
            return find_columns(",".join(languages), [language(name) for name in names])
        return None

    def find(self, names: Sequence[str]) -> Picked | None:
        """The columns that are bound or asked for: by name if they can be, and else by number."""
        bound_numbers = texts_of_binding(self.bound).rpartition("|")[2]
        return self.find_by_name(names) or find_columns(self.columns or bound_numbers, names)

    def is_header(self, cells: Sequence[str]) -> bool:
        """Whether a row has the names of the texts that are bound or asked for, or that of the label."""
        names_the_label = not is_by_number(self.label) and find_column(self.label, cells) is not None
        return names_the_label or bool(self.find_by_name(cells))

    def contradicts(self, columns: str) -> bool:
        """Whether a pair of columns is in other languages than the bound pair, or has its names the other way round."""
        pair = split_columns(columns.casefold())
        bound = split_columns(self.bound_names.casefold())
        if len(pair) != 2 or len(bound) != 2:
            return False
        if pair[0] == bound[1] or pair[1] == bound[0]:
            return True
        if all(map(language, pair + bound)):
            return list(map(language, pair)) != list(map(language, bound))
        # `output,input` after `source,target`: each name is of the side opposite to that of the bound one.
        opposite = {Side.INPUT, Side.OUTPUT}
        return all({side(name), side(bound_name)} == opposite for name, bound_name in zip(pair, bound, strict=True))


def names_of_binding(binding: str) -> str:
    return binding.partition("|")[0]


def texts_of_binding(binding: str) -> str:
    """A binding without its label."""
    return binding.partition(BEFORE_LABEL)[0]


def label_of_binding(binding: str) -> str:
    """A binding without its texts."""
    return binding.removeprefix(texts_of_binding(binding))


def split_columns(columns: str) -> tuple[str, ...]:
    """`A+B` and `C` for `A+B,C`: what makes each text of an example."""
    return tuple(column.strip() for column in columns.split(",") if column.strip())


def is_by_number(columns: str) -> bool:
    """Whether a `data.columns` holds no name. An empty one holds none."""
    return bool(re.fullmatch(r"[\d\s,+]*", columns))


def find_columns(columns: str, names: Sequence[str]) -> Picked | None:
    """The columns that `A,B` or `A+B,C` stands for, each a name or a number from 1. None if some are not there."""
    names = [name.strip().casefold() for name in names]
    picked = []
    for text in split_columns(columns.casefold()):
        parts = [text] if text in names else text.split("+")  # a name may hold a plus, as `C++` does
        indices = []
        for part in map(str.strip, parts):
            if part.isdecimal() and 1 <= int(part) <= len(names):
                indices.append(int(part) - 1)
            elif part and names.count(part) == 1:
                indices.append(names.index(part))
            else:
                return None
        picked.append(tuple(indices))
    return tuple(picked) or None


def find_column(column: str, names: Sequence[str]) -> int | None:
    """The one column of that name or number, if there is one."""
    match find_columns(column, names):
        case ((index,),):
            return index
    return None


def spell_columns(picked: Picked, names: Sequence[str]) -> str:
    """The `A+B,C` that finds those columns by name, or an empty string if their names cannot."""
    texts = [[names[column].strip() for column in parts] for parts in picked]
    if any(UNUSABLE_NAME.search(name) for parts in texts for name in parts):
        return ""
    return ",".join("+".join(parts) for parts in texts)
