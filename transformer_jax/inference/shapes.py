"""Texts of any length as arrays of the few shapes that get compiled."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int


def padded(
    sequences: Sequence[Sequence[int]], rows: int, length: int
) -> tuple[Int[np.ndarray, "rows length"], Int[np.ndarray, " rows"]]:
    """The sequences in one array, and their lengths. Spare rows have length 0."""
    tokens = np.zeros((rows, length), np.int32)
    lengths = np.zeros(rows, np.int32)
    for row, ids in enumerate(sequences):
        tokens[row, : len(ids)] = ids
        lengths[row] = len(ids)
    return tokens, lengths
