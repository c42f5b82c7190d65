"""Which examples share a row. This works on lengths alone, and once per corpus."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Sizes = Int[np.ndarray, " examples"]

WINDOW = 2**17  # examples packed together; it bounds memory
TRIAL = 2**14  # examples packed to choose the widths
CANDIDATES = 8  # examples of the right length to try for the end of a row


class Packing(NamedTuple):
    """Row r holds the pieces row_starts[r] to row_starts[r + 1]. A piece is `size` slots of an example from `skip`."""

    example: Int[np.ndarray, " pieces"]
    skip: Int[np.ndarray, " pieces"]
    size: Int[np.ndarray, " pieces"]
    row_starts: Int[np.ndarray, " rows+1"]
    width: int
    source_width: int


def _round_width(width: float) -> int:
    """Wide rows are for the kernels, whose tiles have 64 rows. Narrow ones are for CPUs, which pay for every slot."""
    multiple = 64 if width > 256 else 16
    return int(-(-width // multiple) * multiple)


def row_widths(sizes: Sizes, source_sizes: Sizes) -> tuple[int, int]:
    """Rows that hold the longest example and a few usual ones, with the narrowest source that lets the target fill."""
    width = _round_width(max(sizes.max(), 4 * sizes.mean()))
    even = _round_width(max(source_sizes.max(), width * source_sizes.sum() / sizes.sum()))
    trial = slice(None, None, -(-len(sizes) // TRIAL))
    source_widths = [_round_width(even + extra) for extra in (0, 16, even // 4)]
    rows = [len(_fill_rows(sizes[trial].tolist(), source_sizes[trial].tolist(), width, w)) for w in source_widths]
    return width, next(w for w, count in zip(source_widths, rows, strict=True) if count <= 1.02 * min(rows))


def pack_whole(sizes: Sizes, source_sizes: Sizes, width: int, source_width: int) -> Packing:
    """Shuffles the examples into rows without cutting any."""
    order = np.random.default_rng(0).permutation(len(sizes))
    examples, counts = [], []
    for window in np.array_split(order, -(-len(order) // WINDOW)):
        rows = _fill_rows(sizes[window].tolist(), source_sizes[window].tolist(), width, source_width)
        examples.append(window[list(itertools.chain.from_iterable(rows))].astype(np.int32))
        counts.append(np.fromiter(map(len, rows), np.int64))
    example = np.concatenate(examples)
    return Packing(
        example, np.zeros_like(example), sizes[example], np.r_[0, np.concatenate(counts).cumsum()], width, source_width
    )


def _fill_rows(sizes: list[int], source_sizes: list[int], width: int, source_width: int) -> list[list[int]]:
    """Starts a row with the longest example left, adds random ones, and ends it with the closest fit."""
    free = [True] * len(sizes)
    by_size: list[list[int]] = [[] for _ in range(width + 1)]
    for i, size in enumerate(sizes):
        by_size[size].append(i)
    usual = sorted(sizes)[len(sizes) // 4]

    def closest(room: int, source_room: int) -> int | None:
        for stack in by_size[room:0:-1]:
            while stack and not free[stack[-1]]:
                stack.pop()
            for i in stack[: -CANDIDATES - 1 : -1]:
                if free[i] and source_sizes[i] <= source_room:
                    return i
        return None

    rows, cursor = [], 0
    for first in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if not free[first]:
            continue
        row, room, source_room = [], width, source_width
        chosen: int | None = first
        while chosen is not None:
            row.append(chosen)
            free[chosen] = False
            room, source_room = room - sizes[chosen], source_room - source_sizes[chosen]
            while cursor < len(sizes) and not free[cursor]:
                cursor += 1
            leaves_room = cursor < len(sizes) and sizes[cursor] + usual <= room and source_sizes[cursor] <= source_room
            chosen = cursor if leaves_room else closest(room, source_room)
        rows.append(row)
    return rows


def pack_running(sizes: Sizes, width: int, overhead: int) -> Packing:
    """Shuffles documents and lays them end to end. One that passes a row's end goes on in the next.

    Each piece takes `overhead` slots more than its text.
    """
    pieces: list[int] = []
    row_starts, room = [0], width
    for example in np.random.default_rng(0).permutation(len(sizes)).tolist():
        skip, total = 0, int(sizes[example])
        while skip < total:
            if room <= overhead:
                row_starts.append(len(pieces) // 3)
                room = width
            size = min(total - skip, room - overhead)
            pieces += example, skip, size + overhead
            skip, room = skip + size, room - size - overhead
    example_ids, skips, piece_sizes = np.array(pieces, np.int32).reshape(-1, 3).T
    return Packing(example_ids, skips, piece_sizes, np.array([*row_starts, len(skips)]), width, 0)


def pack_windows(sizes: Sizes, width: int, overhead: int) -> Packing:
    """Cuts each document into windows from its own start, so that its score does not depend on its neighbours."""
    step = width - overhead
    counts = -(-sizes // step)
    example = np.repeat(np.arange(len(sizes)), counts)
    skip = ramps(counts) * step
    size = np.minimum(sizes[example] - skip, step) + overhead
    packed = pack_whole(size, np.zeros_like(size), min(width, _round_width(size.max())), 0)
    return packed._replace(example=example[packed.example], skip=skip[packed.example])


def ramps(counts: Int[np.ndarray, " n"]) -> Int[np.ndarray, " total"]:
    """0, 1, ..., count - 1 for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
