"""Stop strings: a text ends just before the first of them."""

import reprlib
from collections.abc import Iterable

from transformer_jax.errors import InputError
from transformer_jax.inference.checks import checked_text

Stop = str | Iterable[str] | None  # as a user gives them


def checked(stop: Stop) -> tuple[str, ...]:
    if stop is None:
        return ()
    if isinstance(stop, bytes) or not isinstance(stop, Iterable):
        raise InputError(f"stop must be a string or a list of strings, not {reprlib.repr(stop)}")
    strings = tuple(checked_text(text, "a stop string") for text in ([stop] if isinstance(stop, str) else stop))
    if "" in strings:
        raise InputError("a stop string cannot be empty")
    return strings


def find(text: str, strings: Iterable[str]) -> int | None:
    """Where the first stop string starts, if the text has one.

    The first is the one that is complete first, so that it makes no difference in what parts the text arrives.
    """
    found = [(start + len(string), start) for string in strings if (start := text.find(string)) >= 0]
    if not found:
        return None
    _, start = min(found)
    return start


def settled_length(text: str, strings: Iterable[str]) -> int:
    """The length of the text without an ending that may yet grow into a stop string."""
    begun = (length for string in strings for length in range(1, len(string)) if text.endswith(string[:length]))
    return len(text) - max(begun, default=0)
