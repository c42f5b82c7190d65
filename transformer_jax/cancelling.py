"""Ending long work, such as a validation, between two of its batches."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_is_requested = contextvars.ContextVar[Callable[[], bool]]("is_requested", default=lambda: False)


class CancelledError(Exception):
    """The work was ended at its caller's request."""


@contextlib.contextmanager
def when(is_requested: Callable[[], bool]) -> Iterator[None]:
    """Inside, and on this thread, `check` asks that function."""
    token = _is_requested.set(is_requested)
    try:
        yield
    finally:
        _is_requested.reset(token)


def is_requested() -> bool:
    return _is_requested.get()()


def check() -> None:
    """Raises CancelledError if the work is to end. Hosts that work in lockstep must all call it at the same places."""
    if is_requested():
        raise CancelledError
