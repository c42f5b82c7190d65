"""A packed corpus, and how its tokens are laid out in rows.

A row holds several segments end to end, and then padding. A segment is an example, or a stretch of a long document.
Segment ids number a row's segments from 1, and are 0 on padding.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int

from transformer_jax.data.batches import Batch, RowNumbers
from transformer_jax.data.packing import Packing, ramps
from transformer_jax.data.store import TokenStore

Tokens = Int[np.ndarray, "rows length"]
PerSegment = Int[np.ndarray, " segments"]


@dataclasses.dataclass(frozen=True)
class PackedCorpus:
    """A packed corpus is a token store, the plan of its rows, and a function that makes a batch of some of them."""

    store: TokenStore
    packing: Packing
    make_batch: Callable[["PackedRows"], Batch]

    def __len__(self) -> int:
        return len(self.packing.row_starts) - 1

    @property
    def row_length(self) -> int:
        return self.packing.row_length

    @property
    def source_length(self) -> int:
        """The length of a row of sources, or 0 if there are none."""
        return self.packing.source_length

    @property
    def fill(self) -> float:
        """The share of all positions that are not padding."""
        return float(self.packing.size.sum() / (len(self) * self.row_length))

    @property
    def scored_share(self) -> float:
        """The share of the positions, without padding, that are scored."""
        return self.store.summary.scored_tokens / int(self.packing.size.sum())

    def batch(self, rows: RowNumbers) -> Batch:
        """The rows with these numbers. Those past the end are all padding."""
        return self.make_batch(PackedRows(self, rows))


class PackedRows:
    """Some rows of a packed corpus. The arrays `[rows, length]` that it gives are new, with 0 on padding."""

    def __init__(self, corpus: PackedCorpus, rows: RowNumbers) -> None:
        packing = corpus.packing
        first_segments = packing.row_starts[np.minimum(rows, len(corpus))]
        counts = packing.row_starts[np.minimum(rows + 1, len(corpus))] - first_segments
        segments = np.repeat(first_segments, counts) + ramps(counts)
        examples = packing.example[segments]

        self._corpus = corpus
        self._counts = counts
        self._layout = _Layout(counts, packing.size[segments], corpus.row_length)
        self._offsets = corpus.store.offsets[examples]
        self._context_lengths = corpus.store.lengths[examples, 0]
        self._example_lengths = corpus.store.lengths[examples].sum(axis=1)
        self._skips = packing.skip[segments]
        self.segment_ids = self._layout.segment_ids()

    def tokens(self, shift: int = 0) -> Tokens:
        """Each segment's stretch of its example. With `shift=1`, the token that follows each of those."""
        return self._layout.read(self._corpus.store.tokens, self._offsets + self._skips + shift)

    def is_scored(self, shift: int = 0) -> Bool[np.ndarray, "rows length"]:
        """Which of `tokens(shift)` lie in their example's target, and in none of its gaps."""
        layout = self._layout
        store = self._corpus.store
        first_scored = self._context_lengths - self._skips - shift
        is_scored = layout.positions >= np.repeat(first_scored, layout.sizes)
        if len(store.gaps):
            is_scored &= ~store.is_in_gap(layout.store_indices(self._offsets + self._skips + shift))
        return layout.place(is_scored) != 0

    def targets(self) -> Tokens:
        """Each example's target alone."""
        return self._layout.read(self._corpus.store.tokens, self._offsets + self._context_lengths)

    def final_tokens(self) -> PerSegment:
        """The last token of each segment's example, one for each segment."""
        return self._corpus.store.tokens[self._offsets + self._example_lengths - 1]

    def sources(self) -> tuple[Tokens, Tokens]:
        """Each example's context, in rows of their own, and the segment ids of those."""
        layout = _Layout(self._counts, self._context_lengths, self._corpus.source_length)
        return layout.read(self._corpus.store.tokens, self._offsets), layout.segment_ids()

    def with_first(self, tokens: Tokens, token: int | PerSegment) -> Tokens:
        """`tokens`, with `token` in place of each segment's first. Each segment may have its own."""
        return _replaced(tokens, self._layout.starts, token)

    def with_last(self, tokens: Tokens, token: int) -> Tokens:
        """`tokens`, with `token` in place of each segment's last."""
        return _replaced(tokens, self._layout.starts + self._layout.sizes - 1, token)


def _replaced(tokens: Tokens, flat_indices: PerSegment, token: int | PerSegment) -> Tokens:
    tokens = tokens.copy()
    tokens.flat[flat_indices] = token
    return tokens


class _Layout:
    """Where segments of the given `sizes` lie in a flattened array of rows. Row r has `counts[r]` of them."""

    def __init__(self, counts: Int[np.ndarray, " rows"], sizes: PerSegment, row_length: int) -> None:
        self.shape = (len(counts), row_length)
        self.sizes = sizes
        self.ranks = ramps(counts)  # of each segment within its row
        tokens_before = sizes.cumsum() - sizes
        tokens_before_row = tokens_before[np.arange(len(sizes)) - self.ranks]
        row_starts = np.repeat(np.arange(len(counts)) * row_length, counts)
        self.starts = row_starts + tokens_before - tokens_before_row
        self.positions = ramps(sizes)  # of each token within its segment
        self.indices = np.repeat(self.starts, sizes) + self.positions

    def place(self, values: np.ndarray) -> Tokens:
        """Rows that hold a value for each token of each segment."""
        flat = np.zeros(self.shape[0] * self.shape[1], np.int32)
        flat[self.indices] = values
        return flat.reshape(self.shape)

    def store_indices(self, offsets: PerSegment) -> Int[np.ndarray, " tokens"]:
        """Where each token of each segment lies in the store, if the segments start at these offsets."""
        return np.repeat(offsets, self.sizes) + self.positions

    def read(self, tokens: np.ndarray, offsets: PerSegment) -> Tokens:
        """Rows in which each segment holds `tokens` from its offset on."""
        return self.place(tokens[self.store_indices(offsets)])

    def segment_ids(self) -> Tokens:
        return self.place(np.repeat(self.ranks + 1, self.sizes))
