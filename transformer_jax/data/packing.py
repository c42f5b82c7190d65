"""Packing: which examples share a row, so that little of a batch is padding.

It works on lengths alone, and once for each group of a corpus. There are three ways to do it:

    pack_whole      pairs, conversations and labelled texts, which are never cut
    pack_running    documents for training, end to end across rows
    pack_windows    documents for evaluation, each cut in the same places whatever its neighbours
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Sizes = Int[np.ndarray, " examples"]  # the positions that each example takes in a row

FILL_EXAMPLES = 2**17  # are fitted into rows at a time, which bounds memory
TRIAL_EXAMPLES = 2**14  # are packed on trial, to choose the length of a row of sources
CANDIDATES = 8  # examples of one size that are tried for the end of a row
FULL = 0.97  # a row that is this full gains less from being longer than its attention then costs


class Packing(NamedTuple):
    """A packing is a list of segments, divided into rows. A segment is an example or a stretch of one."""

    example: Int[np.ndarray, " segments"]  # which example each segment is from
    skip: Int[np.ndarray, " segments"]  # how many of that example's tokens come before it
    size: Int[np.ndarray, " segments"]  # how many positions it takes
    row_starts: Int[np.ndarray, " rows+1"]  # row r holds the segments from row_starts[r] up to row_starts[r + 1]
    row_length: int
    source_length: int  # of a row of sources, or 0 if there are none


class RowShape(NamedTuple):
    """The lengths of a batch's rows."""

    length: int
    source_length: int = 0  # of a row of sources, or 0 if there are none
    is_window: bool = False  # documents are cut to this length, so it is the model's limit and must not grow


def common_shape(shapes: Sequence[RowShape]) -> RowShape:
    """One shape for several corpora, from the one that suits each. Rows of sources grow with their rows."""
    if windows := [shape for shape in shapes if shape.is_window]:
        return windows[0]  # it holds any pair too, as the longer ones were dropped
    length = max(shape.length for shape in shapes)
    source_length = max(_round_length(shape.source_length * length / shape.length) for shape in shapes)
    return RowShape(length, source_length)


def row_lengths(sizes: Sizes, source_sizes: Sizes) -> tuple[int, int]:
    """The length of a row, and of a row of sources.

    A row holds the longest example, or four usual ones. A row of sources is the shortest that lets the row fill up.
    """
    row_length = _round_length(max(sizes.max(), 4 * sizes.mean()))
    proportional = _round_length(max(source_sizes.max(), row_length * source_sizes.sum() / sizes.sum()))
    candidates = [_round_length(proportional + extra) for extra in (0, 16, proportional // 4)]

    stride = -(-len(sizes) // TRIAL_EXAMPLES)
    trial_sizes = sizes[::stride].tolist()
    trial_source_sizes = source_sizes[::stride].tolist()
    row_counts = [len(_fill_rows(trial_sizes, trial_source_sizes, row_length, length)) for length in candidates]
    good_enough = 1.02 * min(row_counts)
    source_length = next(length for length, count in zip(candidates, row_counts, strict=True) if count <= good_enough)
    return row_length, source_length


def _round_length(length: float) -> int:
    """Long rows are for the kernels, whose tiles have 64 tokens. Short ones are for CPUs, which pay for padding."""
    multiple = 64 if length > 256 else 16
    return int(-(-length // multiple) * multiple)


def pack_whole(sizes: Sizes, source_sizes: Sizes, row_length: int, source_length: int) -> Packing:
    """Shuffles the examples into rows without cutting any."""
    order = np.random.default_rng(0).permutation(len(sizes))
    examples = []
    counts = []  # of the examples in each row
    for part in np.array_split(order, -(-len(order) // FILL_EXAMPLES)):
        rows = _fill_rows(sizes[part].tolist(), source_sizes[part].tolist(), row_length, source_length)
        examples.append(part[list(itertools.chain.from_iterable(rows))].astype(np.int32))
        counts.append(np.fromiter(map(len, rows), np.int64))
    example = np.concatenate(examples)
    row_starts = np.concatenate([[0], *counts]).cumsum()
    return Packing(example, np.zeros_like(example), sizes[example], row_starts, row_length, source_length)


def tight_row_length(sizes: Sizes) -> int:
    """The length of the shortest rows that whole examples fill. It is at most twice the longest example."""
    trial_sizes = sizes[:: -(-len(sizes) // TRIAL_EXAMPLES)].tolist()
    no_sources = [0] * len(trial_sizes)
    fills = {}
    for length in sorted({_round_length(sizes.max() * factor) for factor in (1, 1.125, 1.25, 1.5, 1.75, 2)}):
        rows = _fill_rows(trial_sizes, no_sources, length, 0)
        fills[length] = sum(trial_sizes) / (len(rows) * length)
        if fills[length] >= FULL:
            break
    return max(fills, key=fills.__getitem__)


def _fill_rows(sizes: list[int], source_sizes: list[int], row_length: int, source_length: int) -> list[list[int]]:
    """The examples of each row. A row starts with the longest left, goes on in order, and ends with the best fit."""
    count = len(sizes)
    is_free = [True] * count
    by_size: list[list[int]] = [[] for _ in range(row_length + 1)]
    for example, size in enumerate(sizes):
        by_size[size].append(example)
    short_size = sorted(sizes)[count // 4]

    def closest_fit(room: int, source_room: int) -> int | None:
        for stack in by_size[room:0:-1]:
            while stack and not is_free[stack[-1]]:
                stack.pop()
            for example in stack[: -CANDIDATES - 1 : -1]:
                if is_free[example] and source_sizes[example] <= source_room:
                    return example
        return None

    rows = []
    next_free = 0
    for longest in sorted(range(count), key=sizes.__getitem__, reverse=True):
        if not is_free[longest]:
            continue
        row = []
        room = row_length
        source_room = source_length
        chosen: int | None = longest
        while chosen is not None:
            row.append(chosen)
            is_free[chosen] = False
            room -= sizes[chosen]
            source_room -= source_sizes[chosen]
            while next_free < count and not is_free[next_free]:
                next_free += 1
            # The next in order is taken only if it leaves room for a short one to end the row.
            if next_free < count and sizes[next_free] + short_size <= room and source_sizes[next_free] <= source_room:
                chosen = next_free
            else:
                chosen = closest_fit(room, source_room)
        rows.append(row)
    return rows


def pack_running(sizes: Sizes, row_length: int, overhead: int) -> Packing:
    """Shuffles documents and lays them end to end. One that passes a row's end goes on in the next.

    Each segment takes `overhead` positions more than its text.
    """
    order = np.random.default_rng(0).permutation(len(sizes))
    order = order[sizes[order] > 0]
    # The documents lie along one line, each with its overhead once. A segment runs from one cut in it to the next.
    edges = np.concatenate([[0], (sizes[order] + overhead).cumsum(dtype=np.int64)])
    row_cuts = _row_cuts(edges.tolist(), row_length, overhead)
    cuts = np.union1d(edges, row_cuts)
    document = np.searchsorted(edges, cuts[:-1], side="right") - 1
    skip = cuts[:-1] - edges[document]
    goes_on = cuts[1:] < edges[document + 1]
    size = np.diff(cuts) + overhead * goes_on
    row_starts = np.append(np.searchsorted(cuts, row_cuts), len(size))
    example, skip, size = (array.astype(np.int32) for array in (order[document], skip, size))
    return Packing(example, skip, size, row_starts, row_length, 0)


def _row_cuts(edges: list[int], row_length: int, overhead: int) -> Int[np.ndarray, " rows"]:
    """Where each row starts along the line of documents, whose `edges` are given."""
    if not overhead:
        return np.arange(0, max(edges[-1], 1), row_length)
    cuts = [0]
    while (row_end := cuts[-1] + row_length) < edges[-1]:
        last_edge = edges[bisect.bisect_right(edges, row_end) - 1]
        cuts.append(max(last_edge, row_end - overhead))  # a document is begun only if some of its text fits
    return np.array(cuts)


def pack_windows(sizes: Sizes, window: int, overhead: int, row_length: int | None = None) -> Packing:
    """Cuts each document into windows from its own start, so that its score does not depend on its neighbours.

    By default a row is just long enough for the longest window.
    """
    step = window - overhead
    counts = -(-sizes // step)
    example = np.repeat(np.arange(len(sizes)), counts)
    skip = ramps(counts) * step
    size = np.minimum(sizes[example] - skip, step) + overhead
    windows = pack_whole(size, np.zeros_like(size), row_length or min(window, _round_length(size.max())), 0)
    return windows._replace(example=example[windows.example], skip=skip[windows.example])


def ramps(counts: Int[np.ndarray, " n"]) -> Int[np.ndarray, " total"]:
    """0, 1, ..., count - 1 for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
