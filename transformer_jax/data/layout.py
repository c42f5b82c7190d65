"""A layout is all that was decided about how to read a corpus. A run stores it, so that a resume guesses nothing."""

import dataclasses
import enum
import itertools
from typing import Any

from transformer_jax.data.tables import Dialect, Picked

Json = dict[str, Any]


class Form(enum.StrEnum):
    """What a file holds. Runs store these values."""

    TEXT = "text"  # running text, which is one document
    CSV = "csv"
    TSV = "tsv"
    JSON_LINES = "json_lines"
    JSON_VALUES = "json_values"  # values that may span lines, or the items of an array
    PARQUET = "parquet"
    ARROW = "arrow"  # an IPC file or stream
    DATASET = "dataset"  # no file: TensorFlow Datasets or the demo


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """How the examples of one table are read. Runs store these fields, so a new one needs a default."""

    names: tuple[str, ...]  # of every column; empty strings where there is no header
    picked: Picked
    dialect: Dialect | None = None  # None for a table of records
    first_line: int = 1  # titles and the header stand above it
    skips_stray_rows: bool = True  # headers that `cat` left further down, and rows with nothing in the picked columns
    # The first row, unless it has prose. It is compared with that of other files, and changes no example.
    possible_header: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    holds_conversations: bool = False  # whether the picked columns hold lists of messages, which are joined
    label: int | None = None  # the column of a classifier's labels

    @property
    def has_names(self) -> bool:
        return any(self.names)

    @property
    def fingerprint_values(self) -> tuple[object, ...]:
        """What decides the examples. Stored runs hold a hash of these values' `repr`, so they must not change."""
        columns = self.picked_and_label
        if not self.dialect:
            return tuple(tuple(self.names[column] for column in parts) for parts in columns)
        return columns, *self.dialect, self.first_line

    @property
    def reading(self) -> tuple[object, ...]:
        """All that decides the examples. The fields of a record that are not read play no part."""
        rules = (self.holds_conversations, self.label is not None, self.skips_stray_rows)
        return self.fingerprint_values, rules, self.names if self.dialect else ()

    @property
    def picked_and_label(self) -> Picked:
        """All the columns that are read: the texts', and then the label's if there is one."""
        return self.picked if self.label is None else (*self.picked, (self.label,))

    def to_json(self) -> Json:
        return {
            "names": list(self.names),
            "picked": [list(parts) for parts in self.picked],
            "dialect": self.dialect._asdict() if self.dialect else None,
            "first_line": self.first_line,
            "skips_stray_rows": self.skips_stray_rows,
            "possible_header": list(self.possible_header),
            "holds_conversations": self.holds_conversations,
            "label": self.label,
        }

    @classmethod
    def from_json(cls, stored: Json) -> "TableLayout":
        layout = cls(
            names=tuple(stored["names"]),
            picked=tuple(tuple(parts) for parts in stored["picked"]),
            dialect=Dialect(**stored["dialect"]) if stored["dialect"] else None,
            first_line=stored["first_line"],
            skips_stray_rows=stored["skips_stray_rows"],
            possible_header=tuple(stored["possible_header"]),
            holds_conversations=stored.get("holds_conversations", False),
            label=stored.get("label"),
        )
        if not all(0 <= column < len(layout.names) for parts in layout.picked_and_label for column in parts):
            raise ValueError("it picks a column that is not there")
        return layout


@dataclasses.dataclass(frozen=True)
class FileLayout:
    """How one file is read."""

    form: Form
    table: TableLayout | None  # None for running text, and for a table with no examples

    @property
    def reading(self) -> tuple[object, ...]:
        """All that decides the examples, given the text."""
        return self.form.value, self.table.reading if self.table else None


@dataclasses.dataclass(frozen=True)
class CorpusLayout:
    """How all the files of a corpus are read."""

    files: tuple[FileLayout, ...]  # empty for aligned files, which are read line by line
    columns: str  # what the first header, or the names of aligned files, bound: see `ReadOptions.bind`
    first_table: TableLayout | None = None  # the one that bound the columns, or else the first of all

    def to_json(self) -> Json:
        """Shards that are laid out alike, of which there may be thousands, share one entry."""
        files = []
        for file, alike in itertools.groupby(self.files):
            table = file.table.to_json() if file.table else None
            files.append({"count": len(list(alike)), "form": file.form.value, "table": table})
        first_table = self.first_table.to_json() if self.first_table else None
        return {"files": files, "columns": self.columns, "first_table": first_table}

    @classmethod
    def from_json(cls, stored: Json) -> "CorpusLayout":
        files = []
        for entry in stored["files"]:
            table = TableLayout.from_json(entry["table"]) if entry["table"] else None
            files += [FileLayout(Form(entry["form"]), table)] * entry["count"]
        first_table = TableLayout.from_json(stored["first_table"]) if stored["first_table"] else None
        return cls(tuple(files), stored["columns"], first_table)
