"""The few shapes of a `FixedEngine`'s batch.

A step computes every row and reads every slot of the cache, so the batch takes the smallest shape that holds what is
in it now. With 16 rows and a context of 2,048 tokens, a language model has these:

    length      256   512   1,024   2,048
    1 row              x              x
    4 rows             x              x
    16 rows      x     x      x       x
"""

import dataclasses
import functools
import math
from typing import NamedTuple

SHORTEST_FOR_PROMPTS = 256
SHORTEST_FOR_SOURCES = 32
ROWS_RATIO = 4  # between a number of rows and the next


class Shape(NamedTuple):
    """The size of a batch. Of two shapes, the lesser has the quicker steps."""

    rows: int
    length: int  # the tokens that a row's cache has room for: in each beam, and in its source


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The shapes for up to `rows` requests of up to `context` tokens."""

    rows: int
    context: int
    reads_source: bool
    row_shards: int  # how many devices share out the rows

    @functools.cached_property
    def lengths(self) -> list[int]:
        """Powers of two, and then the context."""
        shortest = SHORTEST_FOR_SOURCES if self.reads_source else SHORTEST_FOR_PROMPTS
        doublings = (shortest << n for n in range(self.context.bit_length()))
        return [*(length for length in doublings if length < self.context), self.context]

    @functools.cached_property
    def all(self) -> list[Shape]:
        """In order. Fewer rows have less cache to read, so every second length is enough for them."""
        per_device = math.ceil(self.rows / self.row_shards)
        shapes = [Shape(per_device * self.row_shards, length) for length in self.lengths]
        while per_device > 1:
            per_device = math.ceil(per_device / ROWS_RATIO)
            shapes += [Shape(per_device * self.row_shards, length) for length in self.lengths[::-2]]
        return sorted(shapes)

    def length_for(self, tokens: int) -> int:
        return next(length for length in self.lengths if length >= tokens)

    def smallest(self, rows: int, tokens: int) -> Shape:
        """The least shape for that many requests, of which the longest needs room for `tokens`."""
        return next(shape for shape in self.all if shape.rows >= rows and shape.length >= min(tokens, self.context))
