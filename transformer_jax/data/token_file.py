"""One shard's tokens in the cache. It is written in one pass, and any range of its examples can be read alone.

tokens    of all the examples, end to end
entries   one of zeros, and then an `ENTRY` for each example
gaps      two numbers for each
footer    JSON, and then its length
"""

import dataclasses
import json
import tempfile
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Int

from transformer_jax.data import checked
from transformer_jax.data.store import Index, Lengths, longest_examples

# The stops count from the start of the shard, so an example starts where the entry before it stops.
ENTRY = np.dtype([("token_stop", "<i8"), ("gap_stop", "<i8"), ("context", "<i4"), ("text_bytes", "<i4")])
GAP = np.dtype(("<i4", 2))
LENGTH_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a token file holds."""

    examples: int
    tokens: int
    gaps: int
    longest: list[list[int]]  # see `longest_examples`
    checksum: int  # of the tokens, which shows whether a file that is made again has the same ones


def write_examples(file: checked.Writer, blocks: Iterable[tuple[np.ndarray, Index]]) -> Contents:
    """Writes all but the footer, from the tokens and the index of each block of examples."""
    example_count = 0
    token_count = 0
    gap_count = 0
    checksum = 0
    longest: Lengths = np.zeros((0, 2), np.int32)
    with tempfile.TemporaryFile() as entries_file, tempfile.TemporaryFile() as gaps_file:
        entries_file.write(bytes(ENTRY.itemsize))
        for tokens, index in blocks:
            entries = np.zeros(len(index.lengths), ENTRY)
            entries["token_stop"] = token_count + index.lengths.sum(axis=1, dtype=np.int64).cumsum()
            entries["gap_stop"] = gap_count + index.gap_counts.cumsum(dtype=np.int64)
            entries["context"] = index.lengths[:, 0]
            entries["text_bytes"] = index.text_bytes
            file.write(tokens.tobytes())
            entries_file.write(entries.tobytes())
            gaps_file.write(index.gaps.astype(GAP.base).tobytes())
            example_count += len(entries)
            token_count += len(tokens)
            gap_count += len(index.gaps)
            checksum = zlib.crc32(tokens.data, checksum)
            longest = longest_examples(np.concatenate([longest, index.lengths]))
        for section in entries_file, gaps_file:
            section.seek(0)
            while chunk := section.read(2**20):
                file.write(chunk)
    return Contents(example_count, token_count, gap_count, longest.tolist(), checksum)


def write_footer(file: checked.Writer, contents: Contents, notes: Any) -> None:
    """`notes` is any JSON that the writer wants to find again."""
    footer = json.dumps({"contents": dataclasses.asdict(contents), "notes": notes}).encode()
    file.write(footer + len(footer).to_bytes(LENGTH_BYTES, "little"))


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """A token file whose footer has been read. It keeps nothing open. Every read may raise `DamagedFileError`."""

    path: epath.Path
    dtype: np.dtype
    size: int
    contents: Contents

    @classmethod
    def open(cls, path: epath.Path, dtype: np.dtype) -> tuple["TokenFile", Any]:
        """The file, and its writer's notes."""
        size = checked.size(path)
        footer_stop = size - LENGTH_BYTES
        footer_bytes = int.from_bytes(checked.read(path, footer_stop, size, size), "little")
        footer = json.loads(checked.read(path, footer_stop - footer_bytes, footer_stop, size))
        return cls(path, dtype, size, Contents(**footer["contents"])), footer["notes"]

    def read_index(self, start: int, stop: int) -> tuple[Index, int]:
        """The index of a range of examples, and where their tokens start."""
        entries_offset = self.contents.tokens * self.dtype.itemsize
        gaps_offset = entries_offset + (self.contents.examples + 1) * ENTRY.itemsize
        entries = self._read(entries_offset, ENTRY, start, stop + 1)
        token_stops = entries["token_stop"]
        gap_stops = entries["gap_stop"]
        contexts = entries["context"][1:]
        index = Index(
            lengths=np.stack([contexts, np.diff(token_stops) - contexts], axis=1, dtype=np.int32),
            text_bytes=entries["text_bytes"][1:].copy(),
            gap_counts=np.diff(gap_stops).astype(np.int32),
            gaps=self._read(gaps_offset, GAP, int(gap_stops[0]), int(gap_stops[-1])),
        )
        return index, int(token_stops[0])

    def read_tokens(self, start: int, out: Int[np.ndarray, " tokens"]) -> None:
        """Fills `out` with the tokens from `start` on."""
        step = checked.CHUNK_BYTES // self.dtype.itemsize
        for done in range(0, len(out), step):
            chunk = out[done : done + step]
            chunk[:] = self._read(0, self.dtype, start + done, start + done + len(chunk))

    def _read(self, offset: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        """A range of the array that begins `offset` bytes into the file."""
        data = checked.read(self.path, offset + start * dtype.itemsize, offset + stop * dtype.itemsize, self.size)
        return np.frombuffer(data, dtype)
