"""`data.train` and `data.val` as lists of corpora. docs/mixtures.md describes them."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from transformer_jax.field_types import NonNegative, Settings

_JSON_START = re.compile(r"""\s*(?:\[\s*[\]\[{"']|\{\s*["'])""")  # a pattern may start with a bracket too
_TAG = re.compile(r"<[^<>\s]+>|>>[^<>\s]+<<|\[[^\[\]\s]+\]|__\S+?__|\b[a-z]{2,3}_[A-Z][A-Za-z]{1,3}\b")


@dataclasses.dataclass(frozen=True)
class CorpusEntry(Settings):
    """One corpus of a mixture, or one of several validation sets."""

    corpus: str
    name: str = ""  # in the log and the metrics; default: its number in the list
    weight: NonNegative | None = None  # its share of the training tokens, or of the mean of the validation scores
    prefix: str | None = None  # goes before every source; default: `data.prefix`
    reverse: bool = False  # whether sources and targets change places
    columns: str = ""  # default: `data.columns`, or for a validation set those of the training corpus


CorpusList = Annotated[tuple[CorpusEntry, ...], Field(description="a list of corpora")]

_KEYS = [field.name for field in dataclasses.fields(CorpusEntry)]


def is_list(value: Any) -> bool:
    """Whether a setting's value is meant as a list of corpora: it is a list, one entry, or JSON text."""
    if isinstance(value, str):
        return bool(_JSON_START.match(value))
    return isinstance(value, list | tuple) or hasattr(value, "items")


def read_list(setting: str, value: Any) -> tuple[CorpusEntry, ...]:
    """The checked entries of `setting`, which is "train" or "val". A ValueError starts with that name."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (json.JSONDecodeError, RecursionError) as error:
            example = """'[{"corpus": "a.tsv", "weight": 3}, {"corpus": "b.tsv"}]'"""
            raise ValueError(f"{setting} is not JSON ({error}). Write a list as {example}") from None
    items = [value] if hasattr(value, "items") else value
    if not items:
        raise ValueError(f"{setting} is an empty list")

    entries = []
    for number, item in enumerate(items, 1):
        try:
            entries.append(_read_entry(item))
            if setting == "train" and entries[-1].weight == 0:
                raise ValueError("weight must be above 0")
        except ValueError as error:
            raise ValueError(f"{setting} has a bad entry {number}: {error}") from None
    if all(entry.weight == 0 for entry in entries):
        raise ValueError(f"{setting} needs an entry with a weight above 0, to pick the best checkpoint")
    names = entry_names(entries)
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{setting} has two entries with the name {repeated[0]!r}")
    return tuple(entries)


def _read_entry(item: Any) -> CorpusEntry:
    if isinstance(item, CorpusEntry):
        return item
    if isinstance(item, str | os.PathLike):
        item = {"corpus": item}
    if not hasattr(item, "items"):
        raise ValueError(f'it must be a corpus, or a dict such as {{"corpus": "a.tsv"}}, not {item!r}')
    fields = dict(item.items())
    for key in fields:
        if key not in _KEYS:
            similar = difflib.get_close_matches(str(key), _KEYS, n=1)
            advice = f"did you mean {similar[0]}?" if similar else f"the keys are {', '.join(_KEYS)}"
            raise ValueError(f"there is no key {key!r}; {advice}")
    if not fields.get("corpus"):
        raise ValueError("it names no corpus")
    if isinstance(fields["corpus"], os.PathLike):
        fields["corpus"] = os.fspath(fields["corpus"])
    return CorpusEntry(**fields)


def as_entries(value: str | float | tuple[CorpusEntry, ...], default_prefix: str) -> tuple[CorpusEntry, ...]:
    """The corpora that a setting names, in any of its forms."""
    if not value or isinstance(value, float):
        return ()
    entries = (CorpusEntry(value),) if isinstance(value, str) else value
    if not default_prefix:
        return entries
    return tuple(
        dataclasses.replace(entry, prefix=default_prefix) if entry.prefix is None else entry for entry in entries
    )


def entry_names(entries: Sequence[CorpusEntry]) -> list[str]:
    return [entry.name or str(number) for number, entry in enumerate(entries, 1)]


def tags_in(prefix: str) -> list[str]:
    """The tags that a prefix is made of, such as `<2de>` or `>>fr<<`. One with other words, as T5's, has none."""
    return [] if _TAG.sub("", prefix).strip() else _TAG.findall(prefix)
