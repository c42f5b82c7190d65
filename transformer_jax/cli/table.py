"""Rows of figures as aligned text."""

from collections.abc import Mapping, Sequence
from typing import Any


def cell(value: Any) -> str:
    """Returns a value as text, with three significant digits or with separators between thousands."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    if type(value) is int:  # and not a bool
        return f"{value:,}"
    return str(value)


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns the rows in aligned columns, under a header of their keys."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header] + [[cell(row.get(name)) for name in header] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
