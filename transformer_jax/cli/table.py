"""Rows of figures as aligned text."""

from collections.abc import Mapping, Sequence
from typing import Any


def show(value: Any) -> str:
    """A value as a cell."""
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """The rows under a header of their keys."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [names, *([show(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
