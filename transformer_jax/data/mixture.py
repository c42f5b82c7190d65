"""A mixture of packed corpora, and its batches.

Each corpus gives an endless stream of rows, shuffled anew in every epoch. Every row has a time at which it is due: the
tokens that its corpus has given before it, over that corpus's share. The mixture takes all rows in the order of their
times, so the corpora keep to their shares of the tokens to within a few rows, however full each row is.

Tokens are counted only within a block of a stream, and a block is due as if its rows were of the mean size. So any
batch can be found from its number alone, with no count of what came before it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Float, Int

from transformer_jax.data.batches import Batch, RowNumbers, Rows, ShuffledRows

BLOCK_ROWS = 2**14  # so many that their mean size is close to the whole corpus's
CACHED_BLOCKS = 4  # for each corpus


class MixableRows(Rows, Protocol):
    """What a mixture asks of each of its packed corpora."""

    @property
    def row_length(self) -> int: ...

    @property
    def source_length(self) -> int: ...

    @property
    def fill(self) -> float: ...

    @property
    def most_segments(self) -> int: ...

    def row_tokens(self, rows: RowNumbers) -> Int[np.ndarray, " rows"]: ...


class Mixture:
    """Packed corpora with rows of one shape, each of which has a share of the tokens.

    `weights` are in proportion to those shares. With none, the shares follow the corpora's sizes.
    """

    def __init__(self, corpora: Sequence[MixableRows], weights: Sequence[float] | None = None) -> None:
        self.corpora = tuple(corpora)
        [(self.row_length, self.source_length)] = {(corpus.row_length, corpus.source_length) for corpus in corpora}
        self.most_segments = max(corpus.most_segments for corpus in corpora)

        self._rows = np.array([len(corpus) for corpus in corpora])
        self._fills = np.array([corpus.fill for corpus in corpora])
        self.token_shares = _as_shares(self._rows * self._fills if weights is None else np.array(weights, float))
        self.row_shares = _as_shares(self.token_shares / self._fills)
        self.fill = float(self.row_shares @ self._fills)

    def __len__(self) -> int:
        """The rows of an epoch, which has as many tokens as all the corpora together."""
        return max(1, round(self._rows @ self._fills / self.fill))

    def epochs(self, rows: int) -> Float[np.ndarray, " corpora"]:
        """How often each corpus is gone through in that many rows of the mixture."""
        return rows * self.row_shares / self._rows


def _as_shares(weights: Float[np.ndarray, " corpora"]) -> Float[np.ndarray, " corpora"]:
    return weights / weights.sum()


class _Stream:
    """The rows of one corpus, epoch after epoch. The mixture takes one row in each unit of time."""

    def __init__(self, corpus: MixableRows, row_share: float, seed: int) -> None:
        self.rows = ShuffledRows(corpus, seed)
        self._corpus = corpus
        self._block_rows = min(len(corpus), BLOCK_ROWS)
        self._block_duration = self._block_rows / row_share
        self._block_times = functools.lru_cache(CACHED_BLOCKS)(self._compute_block_times)

    def count_before(self, time: float) -> int:
        """How many rows are due before that time."""
        block = int(max(time, 0) / self._block_duration)
        return block * self._block_rows + int(np.searchsorted(self._block_times(block), time))

    def times(self, start: int, stop: int) -> Float[np.ndarray, " rows"]:
        """When each of the rows from `start` up to `stop` is due."""
        first_block, skipped = divmod(start, self._block_rows)
        blocks = [self._block_times(block) for block in range(first_block, stop // self._block_rows + 1)]
        return np.concatenate(blocks)[skipped:][: stop - start]

    def _compute_block_times(self, block: int) -> Float[np.ndarray, " rows"]:
        """A row is due at its middle token."""
        places = block * self._block_rows + np.arange(self._block_rows)
        tokens = self._corpus.row_tokens(self.rows.row_numbers(places)).astype(np.int64)
        return (block + (tokens.cumsum() - tokens / 2) / tokens.sum()) * self._block_duration


@dataclasses.dataclass(frozen=True)
class MixedBatches:
    """The batches of training on a mixture."""

    mixture: Mixture
    rows: int
    seed: int

    def batch(self, step: int, rows: RowNumbers | None = None) -> Batch:
        corpora, places = self._choose(step)
        if rows is not None:
            corpora = corpora[rows]
            places = places[rows]
        batches = [self._streams[corpus].rows.batch(places[corpora == corpus]) for corpus in np.unique(corpora)]
        positions = np.argsort(np.argsort(corpora, kind="stable"))  # of each row, in those batches end to end
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[positions], *batches)

    def _choose(self, step: int) -> tuple[Int[np.ndarray, " rows"], RowNumbers]:
        """Which corpus each row of a step's batch is from, and its place in that corpus's stream."""
        first = (step - 1) * self.rows
        starts, stops = self._places_around(first, first + self.rows)
        corpora = np.repeat(np.arange(len(self._streams)), np.subtract(stops, starts))
        places = np.concatenate(list(map(np.arange, starts, stops)))
        times = np.concatenate(list(map(_Stream.times, self._streams, starts, stops)))
        chosen = np.argsort(times, kind="stable")[first - sum(starts) :][: self.rows]
        return corpora[chosen], places[chosen]

    def _places_around(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        """Each stream's place at two times, between which the mixture's rows from `start` up to `stop` are due."""
        margin = len(self._streams)
        while True:
            starts = [stream.count_before(start - margin) for stream in self._streams]
            stops = [stream.count_before(stop + margin) for stream in self._streams]
            if sum(starts) <= start and stop <= sum(stops):
                return starts, stops
            margin *= 2

    @functools.cached_property
    def _streams(self) -> list[_Stream]:
        seeds = np.random.SeedSequence(self.seed).generate_state(len(self.mixture.corpora)).tolist()
        return list(map(_Stream, self.mixture.corpora, self.mixture.row_shares.tolist(), seeds))
