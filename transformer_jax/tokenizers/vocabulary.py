"""What a new vocabulary is asked to hold, and the size that suits a script."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

CHARACTER_COVERAGE = 0.9999  # the commonest characters that make up this share of the text get tokens of their own
BYTE_TOKENS = 256
# Merges get at least this share of the room that the bytes leave in a recipe's size. More are rare in a small corpus.
MERGE_SHARE = 0.5
SIZE_MULTIPLE = 128  # a size that has grown is a multiple of this, so that the usual meshes divide it
BLOCK_LINES = 1000  # are counted at a time


@dataclasses.dataclass(frozen=True)
class VocabularyPlan:
    """The settings for training a tokenizer."""

    size: int  # the most tokens to learn. A small corpus may support fewer
    may_grow: bool = False  # whether `size` is only a recipe's, which was picked for a small alphabet
    symbols: tuple[str, ...] = ()  # each is one token, wherever a text spells it

    def size_for(self, lines: Sequence[str]) -> int:
        """The size for this sample. One that may grow keeps room for merges beside a large alphabet, as Chinese has."""
        if not self.may_grow:
            return self.size
        needed = BYTE_TOKENS + alphabet_size(lines) + MERGE_SHARE * (self.size - BYTE_TOKENS)
        if needed <= self.size:
            return self.size
        return math.ceil(needed / SIZE_MULTIPLE) * SIZE_MULTIPLE


def alphabet_size(lines: Sequence[str]) -> int:
    """How many characters get a token of their own."""
    counts: collections.Counter[int] = collections.Counter()
    for start in range(0, len(lines), BLOCK_LINES):
        block = "".join(lines[start : start + BLOCK_LINES])
        by_code = np.bincount(np.frombuffer(block.encode("utf-32-le"), "<u4"))
        codes = np.flatnonzero(by_code)
        counts.update(dict(zip(codes.tolist(), by_code[codes].tolist(), strict=True)))
    covered = np.cumsum(sorted(counts.values(), reverse=True))
    return int(np.searchsorted(covered, CHARACTER_COVERAGE * covered[-1])) + 1
