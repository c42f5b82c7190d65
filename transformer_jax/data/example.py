"""What a corpus gives: one example at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformer_jax.data.conversations import Message


class Example(NamedTuple):
    """The texts of one example, and where it starts."""

    texts: Sequence[str]  # a pair, or one document
    origin: str
    line: int
    label: str = ""  # a classifier's
    messages: Sequence[Message] = ()  # a conversation's, whose `texts` are these `as_pair`
    unit: str = "line"  # what `line` counts: a file without lines has rows
    problem: str = ""  # why its row is broken, in a corpus that keeps such rows. Its texts are then blank

    @property
    def where(self) -> str:
        return f"{self.origin}, {self.unit} {self.line}"


Examples = Iterator[Example]
