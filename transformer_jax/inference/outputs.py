"""A decoded text, with the reason why it ended."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from transformer_jax.engine import FinishReason
from transformer_jax.errors import InputError
from transformer_jax.inference.checks import OVERFLOW


class Output(NamedTuple):
    """What `translate`, `generate`, `chat` and their streams give in place of each string, with `details=True`."""

    text: str
    finish_reason: FinishReason | Literal["stop_string", "skipped"] | None  # None in a stream, but for its last part


SKIPPED = Output("", "skipped")


class NBest(NamedTuple):
    """The best translations of a line, all different, in the order in which the search ranks them."""

    translations: list[str]
    scores: list[float]  # the `log_prob` that `score` gives each, or NaN if it is too long to be scored


def text_of(output: Output) -> str:
    """The plain text. It could not tell of a numerical failure, so that is raised."""
    if output.finish_reason == "numerical_failure":
        raise InputError(OVERFLOW)
    return output.text


def worst_reason(reasons: Iterable[str | None]) -> FinishReason:
    """The reason for a text that was decoded in parts."""
    found = set(reasons)
    if "numerical_failure" in found:
        return "numerical_failure"
    return "length_limit" if "length_limit" in found else "end_token"
