"""Fitting texts of any length into the few shapes that get compiled."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

from transformer_jax.data.store import MAX_TOKEN_CHARACTERS
from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import Tokenizer

Where = Callable[[int], str]  # names the text at an index, for messages
SMALLEST_BUCKET = 32


def line_number(index: int) -> str:
    return f"line {index + 1}"


def bucket(length: int, limit: int) -> int:
    return min(max(SMALLEST_BUCKET, 1 << (length - 1).bit_length()), limit)


def encode_within(tokenizer: Tokenizer, texts: Sequence[str], limit: int, where: Where) -> list[list[int]]:
    """Refuses a text of more than `limit` tokens."""
    cut = (limit + 1) * MAX_TOKEN_CHARACTERS
    encoded = tokenizer.encode([text[:cut] for text in texts])
    for index, (text, ids) in enumerate(zip(texts, encoded, strict=True)):
        if len(ids) > limit or len(text) > cut:
            size = f"{len(text):,} characters" if len(text) > cut else f"{len(ids):,} tokens"
            raise InputError(f"{where(index)}: {size}, but the model has room for {limit:,} tokens; split it")
    return encoded


def padded(
    sequences: Sequence[Sequence[int]], rows: int, width: int
) -> tuple[Int[np.ndarray, "rows width"], Int[np.ndarray, " rows"]]:
    """The sequences in one array, and their lengths. Spare rows have length 0."""
    tokens, lengths = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32)
    for row, ids in enumerate(sequences):
        tokens[row, : len(ids)], lengths[row] = ids, len(ids)
    return tokens, lengths
