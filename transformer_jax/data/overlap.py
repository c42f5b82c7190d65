"""Validation text that is also in the training text, and so flatters its scores.

Only the validation text is held in memory. Case and surrounding space are ignored, and so is a pair's direction.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from transformer_jax.data.example import Example

SEARCHED_CHARACTERS = 2**31  # of the training text, so that a huge corpus does not hold up its run
MOST_LINES = 2**17  # of each validation set are looked for
SHORTEST_LINE = 40  # characters. A shorter line of a document, such as a heading, is often repeated by right

Key = tuple[str, ...]


class Overlap(NamedTuple):
    """What the training text holds of one validation set."""

    found: int  # of its lines
    lines: int
    first: str  # where the example with the first of those is, if there are any


def find_overlaps(
    validation_sets: Sequence[Iterable[Example]], training: Sequence[Iterable[Example]]
) -> tuple[list[Overlap], bool]:
    """Each set's overlap with the training corpora, and whether those were small enough to be searched whole."""
    lines_by_set = [list(itertools.islice(_lines(examples), MOST_LINES)) for examples in validation_sets]
    wanted = {key for lines in lines_by_set for key, _ in lines}
    found: set[Key] = set()
    is_complete = True
    for examples in training:
        characters = 0
        for example in examples:
            if characters > SEARCHED_CHARACTERS // len(training):
                is_complete = False
                break
            found.update(wanted.intersection(_keys(example)))
            characters += sum(map(len, example.texts))

    overlaps = []
    for lines in lines_by_set:
        places = [where for key, where in lines if key in found]
        overlaps.append(Overlap(len(places), len(lines), places[0] if places else ""))
    return overlaps, is_complete


def _lines(examples: Iterable[Example]) -> Iterator[tuple[Key, str]]:
    return ((key, example.where) for example in examples for key in _keys(example))


def _keys(example: Example) -> Iterator[Key]:
    """What is compared: a pair, a text of one line, or each long line of a longer document."""
    texts = [text.strip().casefold() for text in example.texts]
    if len(texts) == 1 and "\n" in texts[0]:
        lines = map(str.strip, texts[0].split("\n"))
        yield from ((line,) for line in lines if len(line) >= SHORTEST_LINE)
    elif all(texts):
        yield tuple(sorted(texts))
