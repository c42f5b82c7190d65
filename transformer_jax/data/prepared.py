"""A training corpus of any size as packed rows. It is packed a group at a time, and two groups are in memory."""

import functools
import io
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from transformer_jax.data.batches import Batch, RowNumbers
from transformer_jax.data.groups import Groups
from transformer_jax.data.packed import PackedCorpus, PackedRows
from transformer_jax.data.packing import Packing, RowShape
from transformer_jax.data.store import Lengths
from transformer_jax.data.token_cache import TokenCache, file_name
from transformer_jax.data.tokenized import TokenizedCorpus

LOADED_GROUPS = 2  # the one in use, and the next
PACKING_ARRAYS = ("example", "skip", "size", "row_starts")


class _GroupCounts(NamedTuple):
    rows: int
    positions: int
    most_segments: int


class PreparedCorpus:
    """The rows of a corpus, numbered through its groups in turn. It is `GroupedRows`, for `ShuffledRows`.

    Attributes:
        summary: Of the whole corpus.
        row_length: The length of a row.
        source_length: The length of a row of sources, or 0 if there are none.
        group_rows: How many rows each group has.
        positions: How many positions of all the rows are not padding.
        most_segments: The largest number of segments in any row.
    """

    def __init__(
        self,
        corpus: TokenizedCorpus,
        groups: Groups,
        shape: RowShape,
        pack: Callable[[Lengths], Packing],
        make_batch: Callable[[PackedRows], Batch],
        cache: TokenCache,
    ) -> None:
        """Packs the groups that the cache lacks. The hosts share that work."""
        self._corpus = corpus
        self._groups = groups
        self._pack = pack
        self._make_batch = make_batch
        self._cache = cache
        self.summary = corpus.summary
        self.row_length = shape.length
        self.source_length = shape.source_length

        counts_name = file_name("counts", corpus.names, groups, shape)
        self._names = [file_name("rows", counts_name, group) for group in range(groups.size)]
        cache.fill(self._names, cache.maker(lambda name: self._packed_bytes(self._names.index(name))))
        counts = [_GroupCounts(*values) for values in json.loads(cache.load(counts_name, self._counted_bytes))]
        self.group_rows = tuple(group.rows for group in counts)
        self.positions = sum(group.positions for group in counts)
        self.most_segments = max(group.most_segments for group in counts)
        self._row_edges = np.cumsum([0, *self.group_rows])

        self._row_tokens_of = functools.lru_cache(LOADED_GROUPS)(self._read_row_tokens)
        self._loaded: dict[int, Future[PackedCorpus]] = {}  # the one last asked for comes last
        self._loaded_lock = threading.Lock()
        self._loader = ThreadPoolExecutor(1)

    def __len__(self) -> int:
        return int(self._row_edges[-1])

    @property
    def fill(self) -> float:
        """The share of all positions that are not padding."""
        return self.positions / (len(self) * self.row_length)

    @property
    def scored_share(self) -> float:
        """The share of the positions, without padding, that are scored."""
        return self.summary.scored_tokens / self.positions

    def batch(self, rows: RowNumbers) -> Batch:
        """The rows with these numbers. Those past the end are all padding."""
        groups, own_rows = self._locate(rows)
        used = np.unique(groups).tolist() or [0]
        parts = [self.group(group).batch(own_rows[groups == group]) for group in used]
        if len(parts) == 1:
            return parts[0]
        places = np.argsort(np.argsort(groups, kind="stable"))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[places], *parts)

    def row_tokens(self, rows: RowNumbers) -> Int[np.ndarray, " rows"]:
        """How many positions of each of these rows are not padding. No tokens are read for that."""
        groups, own_rows = self._locate(rows)
        tokens = np.zeros(len(rows), np.int64)
        for group in np.unique(groups).tolist():
            tokens[groups == group] = self._row_tokens_of(group)[own_rows[groups == group]]
        return tokens

    def group(self, group: int) -> PackedCorpus:
        """One group, in memory."""
        return self._load(group).result()

    def prefetch(self, group: int) -> None:
        """Starts to load a group that will soon be needed."""
        self._load(group)

    def _locate(self, rows: RowNumbers) -> tuple[RowNumbers, RowNumbers]:
        """Each row's group, and its number there."""
        groups = np.searchsorted(self._row_edges[:-1], rows, side="right") - 1
        return groups, rows - self._row_edges[groups]

    def _load(self, group: int) -> Future[PackedCorpus]:
        with self._loaded_lock:
            future = self._loaded.pop(group, None)
            if len(self._loaded) == LOADED_GROUPS:
                del self._loaded[next(iter(self._loaded))]
            self._loaded[group] = future or self._loader.submit(self._read_group, group)
            return self._loaded[group]

    def _read_group(self, group: int) -> PackedCorpus:
        return PackedCorpus(self._corpus.read(self._groups.spans(group)), self._read_packing(group), self._make_batch)

    def _read_row_tokens(self, group: int) -> Int[np.ndarray, " rows"]:
        packing = self._read_packing(group)
        return np.add.reduceat(packing.size, packing.row_starts[:-1])

    def _read_packing(self, group: int) -> Packing:
        data = self._cache.load(self._names[group], functools.partial(self._packed_bytes, group))
        with np.load(io.BytesIO(data)) as stored:
            arrays = {name: stored[name] for name in PACKING_ARRAYS}
        return Packing(**arrays, row_length=self.row_length, source_length=self.source_length)

    def _packed_bytes(self, group: int) -> bytes:
        packing = self._pack(self._corpus.read_lengths(self._groups.spans(group)))
        out = io.BytesIO()
        np.savez(out, **{name: getattr(packing, name) for name in PACKING_ARRAYS})
        return out.getvalue()

    def _counted_bytes(self) -> bytes:
        counts = []
        for group in range(self._groups.size):
            packing = self._read_packing(group)
            segments = np.diff(packing.row_starts)
            counts.append(_GroupCounts(len(segments), int(packing.size.sum(dtype=np.int64)), int(segments.max())))
        return json.dumps(counts).encode()
