"""What the log says about how a corpus is read: what was assumed, and the settings that change it."""

import logging
from collections.abc import Sequence

from transformer_jax.data.columns import ReadOptions
from transformer_jax.data.layout import CorpusLayout, Form, TableLayout
from transformer_jax.data.locations import Location

log = logging.getLogger(__name__)

LISTED_COLUMNS = 10
LISTED_LAYOUTS = 5


def log_layout(location: Location, layout: CorpusLayout, options: ReadOptions) -> None:
    """Logs how a corpus is read. Shards that are read alike get one line."""
    if location.is_aligned:
        log.info(f"{location.name}: {_describe_aligned(options)}")
        return
    first_names: dict[str, str] = {}  # by description
    for name, file in zip(location.part_names, layout.files, strict=True):
        if file.table:
            first_names.setdefault(_describe_table(file.table, options), name)
    for description, name in list(first_names.items())[:LISTED_LAYOUTS]:
        log.info(f"{name}: {description}")
    if len(first_names) > LISTED_LAYOUTS:
        log.info(f"{location.name}: the other files have {len(first_names) - LISTED_LAYOUTS:,} more layout(s).")
    documents = sum(file.form == Form.TEXT for file in layout.files)
    if documents and (options.legacy or not first_names):  # text among tables is an empty file
        log.info(f"{location.name}: {documents:,} file(s) of running text, each read as a document.")


def _describe_aligned(options: ReadOptions) -> str:
    assert options.example_format.pair_roles
    first, second = options.example_format.pair_roles
    description = f"aligned files. Line n of the first is the {first}, and line n of the second its {second}."
    if options.example_format.takes_documents:
        description += " For two running texts, use a * pattern."
    return description


def _describe_table(layout: TableLayout, options: ReadOptions) -> str:
    description = _describe_columns(layout, options)
    if layout.dialect and layout.dialect.delimiter in (";", "|"):
        description = f"dividing rows at {layout.dialect.delimiter!r}, {description}"
    if options.legacy:
        return f"{description}, as when this run began."
    description += "." if options.columns else "; data.columns picks others."
    if layout.dialect and options.header is None:
        description += f" {_describe_header(layout)}"
    return description


def _describe_columns(layout: TableLayout, options: ReadOptions) -> str:
    def labels(columns: Sequence[int]) -> list[str]:
        return [repr(layout.names[i][:30]) if layout.names[i] else f"column {i + 1}" for i in columns]

    pair_roles = options.example_format.pair_roles
    roles = pair_roles if pair_roles and len(layout.picked) == 2 else ("text",)
    if layout.holds_conversations:
        roles = ("conversation",)
    uses = [f"{' + '.join(labels(parts))} as the {role}" for parts, role in zip(layout.picked, roles, strict=True)]
    if layout.label is not None:
        uses.append(f"{labels([layout.label])[0]} as the label")
    description = f"reading {' and '.join(uses)}"

    used = {column for parts in layout.picked_and_label for column in parts}
    if unused := [column for column in range(len(layout.names)) if column not in used]:
        description += f", and leaving out {', '.join(labels(unused[:LISTED_COLUMNS]))}"
        if len(unused) > LISTED_COLUMNS:
            description += " ..."
    return description


def _describe_header(layout: TableLayout) -> str:
    if layout.has_names:
        return f"Assuming that line {layout.first_line - 1} is a header; data.header=false reads it too."
    return f"Assuming no header, so examples start at line {layout.first_line}; data.header=true skips it."
