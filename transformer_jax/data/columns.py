"""`data.columns`: how users name columns, and how the first header binds them for the files that follow."""

import dataclasses
import re
from collections.abc import Sequence

from transformer_jax.data.column_names import PROMPT_PARTS, language, role, side
from transformer_jax.data.example_format import ExampleFormat
from transformer_jax.data.tables import Layout, Picked

ANY_PROMPT = "any prompt,its answer"  # binds no names, as each file may have other parts of a prompt


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How a corpus is to be read: the user's settings, and the columns that an earlier header bound."""

    example_format: ExampleFormat
    columns: str = ""
    header: bool | None = None
    encoding: str = "utf-8"
    legacy: bool = False
    bound: str = ""  # what `bind` gave

    @property
    def counts(self) -> tuple[int, ...]:
        """How many texts an example may have."""
        return self.example_format.text_counts

    @property
    def bound_names(self) -> str:
        return self.bound.partition("|")[0]

    def find_by_name(self, names: Sequence[str]) -> Picked | None:
        """The columns that are bound or asked for by name. A bound language goes by any of its names."""
        for wanted in self.bound_names, self.columns:
            if not is_by_number(wanted) and (picked := find_columns(wanted, names)):
                return picked
        codes = [language(name) for name in split_columns(self.bound_names)]
        if all(codes) and len(set(codes)) == len(codes):
            return find_columns(",".join(codes), [language(name) for name in names])
        return None

    def find(self, names: Sequence[str]) -> Picked | None:
        """The columns that are bound or asked for: by name if they can be, and else by number."""
        return self.find_by_name(names) or find_columns(self.columns or self.bound.rpartition("|")[2], names)

    def contradicts(self, columns: str) -> bool:
        """Whether a pair of columns is in other languages than the bound pair, or has its names the other way round."""
        ours, theirs = split_columns(columns.casefold()), split_columns(self.bound_names.casefold())
        if len(ours) != 2 or len(theirs) != 2:
            return False
        if ours[0] == theirs[1] or ours[1] == theirs[0]:
            return True
        if all(map(language, ours + theirs)):
            return list(map(language, ours)) != list(map(language, theirs))
        return all(side(our) * side(their) == -1 for our, their in zip(ours, theirs, strict=True))

    def bind(self, layout: Layout) -> str:
        """The names in use, and then the user's numbers, which serve for files that lack those names: `de,en|2,1`."""
        if not self.columns and role(layout.names[layout.picked[0][0]]) in PROMPT_PARTS and len(layout.picked) == 2:
            return ANY_PROMPT
        numbers = self.columns if is_by_number(self.columns) else ""
        return "|".join(filter(None, (spell_columns(layout.picked, layout.names), numbers)))


def split_columns(columns: str) -> tuple[str, ...]:
    return tuple(column.strip() for column in columns.split(",") if column.strip())


def is_by_number(columns: str) -> bool:
    return bool(re.fullmatch(r"[\d\s,+]*", columns))


def find_columns(columns: str, names: Sequence[str]) -> Picked | None:
    """The columns that `A,B` or `A+B,C` stands for, each a name or a number from 1. None if some are not there."""
    folded = [name.strip().casefold() for name in names]
    picked = []
    for text in split_columns(columns.casefold()):
        parts = []
        for part in [text] if text in folded else map(str.strip, text.split("+")):
            if part.isdecimal() and 1 <= int(part) <= len(names):
                parts.append(int(part) - 1)
            elif part and folded.count(part) == 1:
                parts.append(folded.index(part))
            else:
                return None
        picked.append(tuple(parts))
    return tuple(picked) or None


def spell_columns(picked: Picked, names: Sequence[str]) -> str:
    """The `A+B,C` that finds those columns by name, or nothing if their names cannot. A JSON list's are `#1`, `#2`."""
    used = [names[column].strip() for parts in picked for column in parts]
    if any(re.search(r"^#?\d*$|[,|]", name) for name in used):
        return ""
    return ",".join("+".join(names[column].strip() for column in parts) for parts in picked)
