"""cuDNN's ragged mode: each segment is a sequence of its own, found by its offset, and no mask is stored.

A call takes a fixed number of segments, its *capacity*. So the segments are divided into *passes*, one call each.
There is usually one pass, and a batch with more segments than expected takes more. A pass writes only the positions
of its segments: all else in its results is uninitialised memory, which is never let through.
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

MIN_CAPACITY = 2  # segments a row; with one, XLA drops the offsets
MAX_WORKSPACE = 4 * 2**30  # bytes


def capacities(call: Call, most_segments: int) -> list[int]:
    """The capacities to time, in segments a row. There are none if the 32-bit offsets cannot reach every element.

    Rows share the capacity, so half of what the fullest row needs is often enough. Unused capacity is not free:
    the backward pass may set aside a float32 gradient of a whole row for each possible segment.
    """
    elements = call.batch * max(call.queries, call.keys) * call.heads * call.head_dim
    if elements >= 2**31:
        return []
    capacity = min(most_segments, call.queries, MAX_WORKSPACE // max(4 * elements, 1))
    half = (capacity + 1) // 2
    return sorted({max(capacity, MIN_CAPACITY), max(half, MIN_CAPACITY)}, reverse=True)


class Schedule(NamedTuple):
    """The pass in which each position takes part, or -1 for none."""

    query_pass: Int[Array, "batch queries"]
    key_pass: Int[Array, "batch keys"]
    is_first: Bool[Array, "batch queries"]  # the first query of each segment
    is_last: Bool[Array, "batch queries"]  # and the last
    visible_keys: Span  # [batch, queries]
    passes: Int[Array, ""]

    def segments(self, number: Array | int, capacity: int) -> Segments:
        """The segments of one pass."""
        batch, keys = self.key_pass.shape
        first, last = (
            jnp.flatnonzero(edge & (self.query_pass == number), size=capacity, fill_value=edge.size)
            for edge in (self.is_first, self.is_last)
        )
        lo, hi = ((bound + keys * jnp.arange(batch)[:, None]).ravel() for bound in self.visible_keys)
        kv_start = lo.at[first].get(mode="fill", fill_value=batch * keys)
        kv_end = hi.at[last].get(mode="fill", fill_value=batch * keys)
        q_length = jnp.where(first < self.is_first.size, last + 1 - first, 0)
        return Segments(*(x.astype(jnp.int32) for x in (first, q_length, kv_start, kv_end - kv_start)))


def make_schedule(ranges: Ranges, capacity: int) -> Schedule:
    """Divides the segments that have both queries and keys into passes of at most `capacity`."""
    assert ranges.segment_ids is not None
    ids = jnp.pad(ranges.segment_ids, ((0, 0), (1, 1)))
    sees_a_key = ranges.keys.lo < ranges.keys.hi
    is_first = sees_a_key & (ids[:, 1:-1] != ids[:, :-2])
    is_last = sees_a_key & (ids[:, 1:-1] != ids[:, 2:])

    # Offsets must ascend. If the keys have their segments in another order, a pass takes only one from each row.
    in_order = jnp.all(~is_first | (ranges.keys.lo == lax.cummax(ranges.keys.lo, axis=1)))
    within_batch = is_first.ravel().cumsum().reshape(is_first.shape) - 1
    within_row = is_first.cumsum(axis=1) - 1
    query_pass = jnp.where(sees_a_key, jnp.where(in_order, within_batch // capacity, within_row), -1)

    is_visible = ranges.queries.lo < ranges.queries.hi
    key_pass = jnp.where(is_visible, jnp.take_along_axis(query_pass, ranges.queries.lo, axis=1), -1)
    return Schedule(query_pass, key_pass, is_first, is_last, ranges.keys, query_pass.max() + 1)


def attend(q: Array, k: Array, v: Array, ranges: Ranges, segments_per_row: int, options: Options) -> Array:
    """Attention within segments. Padding gives zeros, and gets zero gradients."""
    capacity = len(q) * segments_per_row
    return _attend(q, k, v, make_schedule(ranges, capacity), capacity, options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(q: Array, k: Array, v: Array, schedule: Schedule, capacity: int, options: Options) -> Array:
    return sequential_vmap(functools.partial(_forward, capacity, options, False))(q, k, v, schedule)[0]


def _attend_forward(
    q: Array, k: Array, v: Array, schedule: Schedule, capacity: int, options: Options
) -> tuple[Array, tuple]:
    out, statistics = sequential_vmap(functools.partial(_forward, capacity, options, True))(q, k, v, schedule)
    return out, (q, k, v, schedule, statistics, out)


def _attend_backward(capacity: int, options: Options, residuals: tuple, d_out: Array) -> tuple[Array | None, ...]:
    return *sequential_vmap(functools.partial(_backward, capacity, options))(*residuals, d_out), None


_attend.defvjp(_attend_forward, _attend_backward)


def _forward(
    capacity: int, options: Options, for_backward: bool, q: Array, k: Array, v: Array, schedule: Schedule
) -> tuple[Array, Array | None]:
    """The output, and the statistics of the first pass."""

    def run(number: Array | int, earlier: Array) -> tuple[Array, Array | None]:
        segments = schedule.segments(number, capacity)
        out, statistics = binding.forward(q, k, v, None, segments, options, for_backward=for_backward)
        return _merge(schedule.query_pass == number, out, earlier), statistics

    out, statistics = run(0, jnp.zeros_like(q))
    return lax.fori_loop(1, schedule.passes, lambda number, out: run(number, out)[0], out), statistics


def _backward(
    capacity: int,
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
        inputs = q, k, v, None, schedule.segments(number, capacity)
        if statistics is None:
            _, statistics = binding.forward(*inputs, options, for_backward=True)
        gradients = binding.backward(*inputs, statistics, out, d_out, options)
        written_queries = schedule.query_pass == number
        written_keys = schedule.key_pass == number
        return tuple(map(_merge, (written_queries, written_keys, written_keys), gradients, earlier))

    gradients = run(0, tuple(map(jnp.zeros_like, (q, k, v))), first_statistics)
    return lax.fori_loop(1, schedule.passes, run, gradients)


def _merge(written: Bool[Array, "batch length"], new: Array, earlier: Array) -> Array:
    return jnp.where(written[:, :, None, None], new, earlier)
