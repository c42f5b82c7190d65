"""A corpus as the token files of its shards, from which any ranges of examples are read into memory."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

from transformer_jax.data.checked import DamagedFileError
from transformer_jax.data.groups import Spans
from transformer_jax.data.store import Index, Lengths, Summary, TokenStore, longest_examples
from transformer_jax.data.token_file import TokenFile

Item = TypeVar("Item")
Result = TypeVar("Result")

READERS = 16  # reads that are under way at once, which hides a bucket's or a network disk's delay
MOST_BYTES_IN_MEMORY = 2**29  # only a run of format 1 or 2, whose corpus is always one group, reads more tokens


def read_each(read: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, with several reads under way at once."""
    if len(items) == 1:
        yield read(items[0])
        return
    with ThreadPoolExecutor(READERS) as pool:
        yield from pool.map(read, items)


class _Piece(NamedTuple):
    """A range of one shard's examples."""

    shard: int
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class TokenizedCorpus:
    """A corpus in the token cache. Its examples are numbered through all its shards in turn."""

    files: list[TokenFile]
    summary: Summary
    repair: Callable[[TokenFile], TokenFile]  # makes a damaged file again, with the same tokens

    @property
    def names(self) -> list[str]:
        """The names of the files, which stand for their content."""
        return [file.path.name for file in self.files]

    @property
    def longest(self) -> Lengths:
        """The `longest_examples` of the whole corpus."""
        return longest_examples(np.array([pair for file in self.files for pair in file.contents.longest], np.int32))

    def read_lengths(self, spans: Spans) -> Lengths:
        return np.concatenate([index.lengths for index, _ in read_each(self._read_index, self._pieces(spans))])

    def read(self, spans: Spans) -> TokenStore:
        pieces = self._pieces(spans)
        indexes, token_starts = zip(*read_each(self._read_index, pieces), strict=True)
        edges = np.cumsum([0, *(index.lengths.sum(dtype=np.int64) for index in indexes)])
        tokens = _room_for(int(edges[-1]), self.files[0].dtype)

        def read_tokens(number: int) -> None:
            out = tokens[edges[number] : edges[number + 1]]
            self._from_shard(pieces[number].shard, lambda file: file.read_tokens(token_starts[number], out))

        list(read_each(read_tokens, range(len(pieces))))
        index = Index.joined(indexes)
        return index.store(tokens, index.summary(self.summary.paired))

    def _read_index(self, piece: _Piece) -> tuple[Index, int]:
        return self._from_shard(piece.shard, lambda file: file.read_index(piece.start, piece.stop))

    def _from_shard(self, shard: int, read: Callable[[TokenFile], Result]) -> Result:
        file = self.files[shard]
        try:
            return read(file)
        except DamagedFileError:
            self.files[shard] = self.repair(file)
            return read(self.files[shard])

    def _pieces(self, spans: Spans) -> list[_Piece]:
        """The spans, cut where a shard ends."""
        edges = self._shard_edges
        pieces = []
        for start, stop in spans.tolist():
            while start < stop:
                shard = int(np.searchsorted(edges, start, side="right")) - 1
                first, end = edges[shard : shard + 2].tolist()
                pieces.append(_Piece(shard, start - first, min(stop, end) - first))
                start = end
        return pieces

    @functools.cached_property
    def _shard_edges(self) -> Int[np.ndarray, " shards+1"]:
        return np.cumsum([0, *(file.contents.examples for file in self.files)])


def _room_for(tokens: int, dtype: np.dtype) -> np.ndarray:
    if tokens * dtype.itemsize <= MOST_BYTES_IN_MEMORY:
        return np.empty(tokens, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=tokens))
