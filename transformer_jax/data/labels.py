"""A classifier's labels: how a table spells them, and which of a model's each one is."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(?:\.0+)?", re.ASCII)
LISTED = 12  # in a message
FINAL_PERIOD = re.compile(r"(?<=\w)\.$")
UNNAMED_PREFIX = "label_"  # transformers calls the classes that were given no names LABEL_0, LABEL_1, ...


def spelt_plainly(label: str) -> str:
    """A label without the spaces around it, and without the `.0` that pandas may put after a whole number."""
    label = label.strip()
    number = WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label


def count_labels(labels: Iterable[str]) -> collections.Counter[str]:
    """How often each label occurs. The ways of typing one count together, under the commonest of them."""
    spellings: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for label, count in collections.Counter(labels).most_common():
        counts[spellings.setdefault(_folded(label), label)] += count
    return counts


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Labels in the order of their logits: by value if all are whole numbers, and otherwise alphabetically."""
    alphabetical = sorted(labels)
    if all(map(WHOLE_NUMBER.fullmatch, alphabetical)):
        return tuple(sorted(alphabetical, key=int))
    return tuple(alphabetical)


def find_label(label: str, names: Sequence[str]) -> int | None:
    """Which of a model's labels this is: the one spelt so, or else the only one that is typed nearly so."""
    if label in names:
        return names.index(label)
    alike = [index for index, name in enumerate(names) if _folded(name) == _folded(label)]
    return alike[0] if len(alike) == 1 else None


def listed(labels: Sequence[str], counts: Mapping[str, int] | None = None) -> str:
    """The first labels, for a message."""
    shown = [f"{label!r:.40} ({counts[label]:,})" if counts else f"{label!r:.40}" for label in labels[:LISTED]]
    others = f" and {len(labels) - LISTED:,} others" if len(labels) > LISTED else ""
    return (", ".join(shown) or "none") + others


def _folded(label: str) -> str:
    """What the ways of typing one label have in common, as `Good`, `good.` and its full-width form do."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    return FINAL_PERIOD.sub("", plain).removeprefix(UNNAMED_PREFIX)
