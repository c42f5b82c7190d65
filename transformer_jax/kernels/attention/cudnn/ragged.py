"""cuDNN's ragged mode: each segment is a sequence of its own, found by its offset, and no mask is stored.

A call has room for a fixed number of segments. So the segments are dealt into *passes*, one call each. There is
usually one pass, and a batch with more segments than expected takes more. A pass writes only its own positions: all
else in its results is uninitialised memory, which is never let through.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Int

from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.cudnn import binding
from transformer_jax.kernels.attention.cudnn.binding import Options, Segments
from transformer_jax.kernels.attention.ranges import Ranges, Span

LEAST_ROOM = 2  # segments a row; with room for one, XLA drops the offsets
MOST_WORKSPACE = 4 * 2**30  # bytes


def sizes(call: Call, most_segments: int) -> list[int]:
    """The room worth timing, in segments a row. There is none if the 32-bit offsets cannot reach every element.

    Rows share the room, so half of what the fullest row needs is often enough. Unused room is not free: the backward
    pass may set aside a float32 gradient of a whole row for each possible segment.
    """
    elements = call.batch * max(call.queries, call.keys) * call.heads * call.head_dim
    if elements >= 2**31:
        return []
    room = min(most_segments, call.queries, MOST_WORKSPACE // max(4 * elements, 1))
    return sorted({max(size, LEAST_ROOM) for size in (room, -(-room // 2))}, reverse=True)


class Schedule(NamedTuple):
    """The pass in which each position takes part, or -1 for none."""

    query_pass: Int[Array, "batch queries"]
    key_pass: Int[Array, "batch keys"]
    opens: Bool[Array, "batch queries"]  # the first query of each segment
    closes: Bool[Array, "batch queries"]  # and the last
    visible: Span  # [batch, queries]
    passes: Int[Array, ""]

    def segments(self, number: Array | int, room: int) -> Segments:
        """Those of one pass."""
        batch, keys = self.key_pass.shape
        first, last = (
            jnp.flatnonzero(edge & (self.query_pass == number), size=room, fill_value=edge.size)
            for edge in (self.opens, self.closes)
        )
        lo, hi = ((bound + keys * jnp.arange(batch)[:, None]).ravel() for bound in self.visible)
        kv_start = lo.at[first].get(mode="fill", fill_value=batch * keys)
        kv_end = hi.at[last].get(mode="fill", fill_value=batch * keys)
        q_length = jnp.where(first < self.opens.size, last + 1 - first, 0)
        return Segments(*(x.astype(jnp.int32) for x in (first, q_length, kv_start, kv_end - kv_start)))


def make_schedule(ranges: Ranges, room: int) -> Schedule:
    """Deals the segments that have both queries and keys into passes of at most `room`."""
    assert ranges.segment_ids is not None
    ids = jnp.pad(ranges.segment_ids, ((0, 0), (1, 1)))
    sees = ranges.keys.lo < ranges.keys.hi
    opens = sees & (ids[:, 1:-1] != ids[:, :-2])
    closes = sees & (ids[:, 1:-1] != ids[:, 2:])

    # Offsets must ascend. If the keys have their segments in another order, a pass takes only one from each row.
    in_order = jnp.all(~opens | (ranges.keys.lo == lax.cummax(ranges.keys.lo, axis=1)))
    within_batch = opens.ravel().cumsum().reshape(opens.shape) - 1
    within_row = opens.cumsum(axis=1) - 1
    query_pass = jnp.where(sees, jnp.where(in_order, within_batch // room, within_row), -1)

    seen = ranges.queries.lo < ranges.queries.hi
    key_pass = jnp.where(seen, jnp.take_along_axis(query_pass, ranges.queries.lo, axis=1), -1)
    return Schedule(query_pass, key_pass, opens, closes, ranges.keys, query_pass.max() + 1)


def attend(q: Array, k: Array, v: Array, ranges: Ranges, segments_per_row: int, options: Options) -> Array:
    """Attention within segments. Padding gives zeros, and gets zero gradients."""
    room = len(q) * segments_per_row
    return _attend(q, k, v, make_schedule(ranges, room), room, options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(q: Array, k: Array, v: Array, schedule: Schedule, room: int, options: Options) -> Array:
    return sequential_vmap(functools.partial(_forward, room, options, False))(q, k, v, schedule)[0]


def _attend_and_save(
    q: Array, k: Array, v: Array, schedule: Schedule, room: int, options: Options
) -> tuple[Array, tuple]:
    out, statistics = sequential_vmap(functools.partial(_forward, room, options, True))(q, k, v, schedule)
    return out, (q, k, v, schedule, statistics, out)


def _gradients(room: int, options: Options, saved: tuple, d_out: Array) -> tuple[Array | None, ...]:
    return *sequential_vmap(functools.partial(_backward, room, options))(*saved, d_out), None


_attend.defvjp(_attend_and_save, _gradients)


def _forward(
    room: int, options: Options, for_backward: bool, q: Array, k: Array, v: Array, schedule: Schedule
) -> tuple[Array, Array | None]:
    """The output, and the statistics of the first pass."""

    def run(number: Array | int, earlier: Array) -> tuple[Array, Array | None]:
        segments = schedule.segments(number, room)
        out, statistics = binding.forward(q, k, v, None, segments, options, for_backward=for_backward)
        return _merge(schedule.query_pass == number, out, earlier), statistics

    out, statistics = run(0, jnp.zeros_like(q))
    return lax.fori_loop(1, schedule.passes, lambda number, out: run(number, out)[0], out), statistics


def _backward(
    room: int,
    options: Options,
    q: Array,
    k: Array,
    v: Array,
    schedule: Schedule,
    first_statistics: Array,
    out: Array,
    d_out: Array,
) -> tuple[Array, ...]:
    """The gradients of q, k and v. Passes after the first compute their statistics again."""

    def run(number: Array | int, earlier: tuple[Array, ...], statistics: Array | None = None) -> tuple[Array, ...]:
        inputs = q, k, v, None, schedule.segments(number, room)
        if statistics is None:
            _, statistics = binding.forward(*inputs, options, for_backward=True)
        gradients = binding.backward(*inputs, statistics, out, d_out, options)
        queries, keys = schedule.query_pass == number, schedule.key_pass == number
        return tuple(map(_merge, (queries, keys, keys), gradients, earlier))

    gradients = run(0, tuple(map(jnp.zeros_like, (q, k, v))), first_statistics)
    return lax.fori_loop(1, schedule.passes, run, gradients)


def _merge(written: Bool[Array, "batch length"], new: Array, earlier: Array) -> Array:
    return jnp.where(written[:, :, None, None], new, earlier)
