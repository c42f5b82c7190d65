"""The errors that are the user's to fix."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """A bad file, setting or argument. The commands print the message alone, with no traceback."""


class DeviceLostError(InputError):
    """A kernel has left the device stuck or broken, so that this process cannot use it again."""


class DifferentRunError(InputError):
    """A run folder holds another run than the one that was asked for."""

    def __init__(self, run_name: str, difference: str, advice: str) -> None:
        super().__init__(run_name, difference, advice)
        self.difference = difference

    def __str__(self) -> str:
        return "{} holds a different run: {}. {}".format(*self.args)


def first_line(error: BaseException) -> str:
    """Returns the start of a library's error message, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, InputError):  # it may quote XLA's words, and has its advice already
        return False
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory allocating" in str(error)


@contextlib.contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turns running out of memory into a message that says what helps."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"out of memory ({first_line(error)}). {advice}") from None
