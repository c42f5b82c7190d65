"""A corpus as token ids, in one flat array."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from transformer_jax.tokenizers.base import Tokenizer

NO_GAPS = np.zeros((0, 2), np.int64)


@dataclasses.dataclass(frozen=True)
class Summary:
    """What tokenising found out about a corpus."""

    paired: bool  # whether its examples have several texts, and so are never cut
    text_bytes: int  # of the text that is scored
    empty: int  # examples left out for having no text
    too_long: int  # and for their length
    unknown: str = ""  # names the characters that the tokenizer lacks
    cut: int = 0  # examples that lost the end of their text


@dataclasses.dataclass(frozen=True)
class TokenStore:
    """A token store is a corpus's examples end to end. Each is a context, and then a target that is scored."""

    tokens: Int[np.ndarray, " tokens"]
    lengths: Int[np.ndarray, "examples 2"]  # of each context and target
    summary: Summary
    # The start and stop, in `tokens`, of each stretch within a target that is not scored after all.
    gaps: Int[np.ndarray, "gaps 2"] = dataclasses.field(default_factory=lambda: NO_GAPS)

    @functools.cached_property
    def offsets(self) -> Int[np.ndarray, " examples"]:
        """Where each example starts in `tokens`."""
        sizes = self.lengths.sum(axis=1, dtype=np.int64)
        return sizes.cumsum() - sizes

    @property
    def scored_tokens(self) -> int:
        """How many tokens lie in a target, and in no gap."""
        return int(self.lengths[:, 1].sum(dtype=np.int64) - np.diff(self.gaps).sum())

    def is_in_gap(self, indices: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """A token is in a gap if an odd number of the gaps' edges lie at or before it."""
        return np.searchsorted(self.gaps.ravel(), indices, side="right") % 2 == 1


class StoreIndex(NamedTuple):
    """All of a `TokenStore` but its tokens."""

    lengths: Int[np.ndarray, "examples 2"]
    summary: Summary
    gaps: Int[np.ndarray, "gaps 2"]


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    """The narrowest type in which a store can hold this tokenizer's ids."""
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4")
