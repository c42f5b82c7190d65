"""Examples as token ids, in one flat array."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from transformer_jax.tokenizers.base import Tokenizer

NO_GAPS = np.zeros((0, 2), np.int64)

Lengths = Int[np.ndarray, "examples 2"]  # of each context and target


@dataclasses.dataclass(frozen=True)
class Summary:
    """What tokenising found out about a corpus, or about a part of one."""

    paired: bool = False  # whether its examples have several texts, and so are never cut
    text_bytes: int = 0  # of the text that is scored
    empty: int = 0  # examples left out for having no text
    too_long: int = 0  # and for their length
    cut: int = 0  # examples that lost the end of their text
    examples: int = 0  # that were kept
    tokens: int = 0
    scored_tokens: int = 0  # those that lie in a target, and in no gap

    @property
    def examples_read(self) -> int:
        return self.examples + self.empty + self.too_long

    def __add__(self, other: "Summary") -> "Summary":
        counts = {name: count + getattr(other, name) for name, count in vars(self).items() if name != "paired"}
        return Summary(paired=self.paired or other.paired, **counts)


@dataclasses.dataclass(frozen=True)
class TokenStore:
    """A token store is some examples end to end. Each is a context, and then a target that is scored."""

    tokens: Int[np.ndarray, " tokens"]
    lengths: Lengths
    summary: Summary
    # The start and stop, in `tokens`, of each stretch within a target that is not scored after all.
    gaps: Int[np.ndarray, "gaps 2"] = dataclasses.field(default_factory=lambda: NO_GAPS)

    @functools.cached_property
    def offsets(self) -> Int[np.ndarray, " examples"]:
        """Where each example starts in `tokens`."""
        return _offsets(self.lengths)

    def is_in_gap(self, indices: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """A token is in a gap if an odd number of the gaps' edges lie at or before it."""
        return np.searchsorted(self.gaps.ravel(), indices, side="right") % 2 == 1


class Index(NamedTuple):
    """All that is known of some examples but their tokens. Nothing in it depends on where an example lies."""

    lengths: Lengths
    text_bytes: Int[np.ndarray, " examples"]
    gap_counts: Int[np.ndarray, " examples"]
    gaps: Int[np.ndarray, "gaps 2"]  # each is counted from the start of its example

    @classmethod
    def joined(cls, parts: Sequence["Index"]) -> "Index":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def summary(self, paired: bool) -> Summary:
        return Summary(
            paired=paired,
            text_bytes=int(self.text_bytes.sum(dtype=np.int64)),
            examples=len(self.lengths),
            tokens=int(self.lengths.sum(dtype=np.int64)),
            scored_tokens=int(self.lengths[:, 1].sum(dtype=np.int64) - np.diff(self.gaps).sum()),
        )

    def store(self, tokens: Int[np.ndarray, " tokens"], summary: Summary) -> TokenStore:
        """These examples with their tokens."""
        gaps = self.gaps + np.repeat(_offsets(self.lengths), self.gap_counts)[:, None]
        return TokenStore(tokens, self.lengths, summary, gaps)


def _offsets(lengths: Lengths) -> Int[np.ndarray, " examples"]:
    sizes = lengths.sum(axis=1, dtype=np.int64)
    return sizes.cumsum() - sizes


def input_sizes(lengths: Lengths) -> Int[np.ndarray, " examples"]:
    """How many positions of a row each example takes, if its last token is only a label."""
    return lengths.sum(axis=1, dtype=np.int32) - 1


def longest_examples(lengths: Lengths) -> Lengths:
    """The lengths of the example with the longest context, that with the longest target, and the longest in all."""
    if not len(lengths):
        return lengths
    contexts, targets = lengths.astype(np.int64).T
    # The second length breaks ties, so that the order of the examples does not matter.
    rankings = (contexts << 32) + targets, (targets << 32) + contexts, ((contexts + targets) << 32) + contexts
    return lengths[[ranking.argmax() for ranking in rankings]]


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    """The narrowest type in which a store can hold this tokenizer's ids."""
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4")
