"""Attention masks as ranges: each query sees one run of keys, [lo, hi).

Causal masks, windows, padding and packed segments all have this form. It takes memory linear in the length, and it
tells a kernel which blocks of keys to skip. For a causal mask over two segments and padding:

    segment_ids   1 1 1 2 2 0
    lo            0 0 0 3 3 0
    hi            1 2 3 4 5 0
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Bool, Int

from transformer_jax.parallel.sharding import compiler_sharded

COMPARE_ALL_UP_TO = 512  # ids are matched pair by pair while the shorter side has no more than this

Segments = Literal["none", "self", "cross"]  # "self": queries and keys have the same segment ids


class Span(NamedTuple):
    """A half-open interval [lo, hi) for each position. An empty one is (0, 0)."""

    lo: Int[Array, "batch length"]
    hi: Int[Array, "batch length"]

    def covers(self, index: Int[Array, " columns"]) -> Bool[Array, "batch length columns"]:
        """The dense mask: whether each interval holds each index."""
        return (self.lo[..., None] <= index) & (index < self.hi[..., None])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pattern:
    """What is known of a mask while it is traced. The vendors' kernels have a mode for each, and take no ranges."""

    causal: bool = False
    window: int | None = None
    segments: Segments = "none"
    irregular: bool = False  # the fields above do not say it all, so only the ranges describe the mask


class Ranges(NamedTuple):
    """A mask as ranges, in both directions, as the backward pass also goes from keys to queries."""

    keys: Span  # [batch, queries]: the keys that each query sees
    queries: Span  # [batch, keys]: the queries that see each key
    pattern: Pattern = Pattern(irregular=True)
    segment_ids: Int[Array, "batch queries"] | None = None  # both are there unless `pattern.segments` is "none"
    kv_segment_ids: Int[Array, "batch keys"] | None = None

    def as_irregular(self) -> "Ranges":
        """The same ranges, for when the pattern no longer describes them."""
        return self._replace(pattern=dataclasses.replace(self.pattern, irregular=True))


def key_ranges(
    batch: int,
    queries: int,
    keys: int,
    *,
    causal: bool = False,
    window: int | Array | None = None,
    segment_ids: Int[ArrayLike, "batch queries"] | None = None,
    kv_segment_ids: Int[ArrayLike, "batch keys"] | None = None,
    prefix_lengths: Int[ArrayLike, "..."] | None = None,
) -> Ranges:
    """The ranges of a mask, to compute once and hand to every layer's `dot_product_attention`.

    The keywords are those of `dot_product_attention`.
    """
    if window is not None and not isinstance(window, jax.core.Tracer):
        if np.ndim(window) or not np.issubdtype(np.asarray(window).dtype, np.integer) or window < 1:
            raise ValueError(f"window must be a whole number of at least 1, not {window}")
        window = min(int(window), queries + keys)  # a larger one hides nothing more, and could overflow
    segment_ids = _list_as_array(segment_ids)
    kv_segment_ids = _list_as_array(kv_segment_ids)
    prefix_lengths = _list_as_array(prefix_lengths)
    if prefix_lengths is not None:
        _check_prefix_lengths(prefix_lengths, causal, batch, keys)

    segments: Segments = "none"
    if kv_segment_ids is not None:
        segments = "cross"
    elif segment_ids is not None:
        segments = "self"
    pattern = Pattern(
        causal=bool(causal),
        window=window if isinstance(window, int) else None,
        segments=segments,
        irregular=prefix_lengths is not None or isinstance(window, jax.core.Tracer),
    )
    if segment_ids is not None and kv_segment_ids is None:
        if queries != keys:
            raise ValueError(f"with {queries} queries and {keys} keys, segment_ids needs kv_segment_ids too")
        kv_segment_ids = segment_ids
    _check_ids("segment_ids", segment_ids, (batch, queries))
    _check_ids("kv_segment_ids", kv_segment_ids, (batch, keys), only_ones=segment_ids is None)
    return _sharded_ranges((batch, queries, keys, pattern), window, segment_ids, kv_segment_ids, prefix_lengths)


@functools.partial(jax.jit, static_argnums=0)
def _sharded_ranges(static: tuple[int, int, int, Pattern], *arrays: Any) -> Ranges:
    """`_key_ranges`, whose rows are split over a mesh's Explicit axes as those of the arguments are."""
    batch_axes = next((jax.typeof(x).sharding.spec[0] for x in arrays if x is not None and x.ndim), None)
    return compiler_sharded(functools.partial(_key_ranges, *static), P(batch_axes), *arrays)


def _key_ranges(
    batch: int,
    queries: int,
    keys: int,
    pattern: Pattern,
    window: Array | None,
    q_ids: Array | None,
    k_ids: Array | None,
    prefix: Array | None,
) -> Ranges:
    """Starts from each token's segment, and narrows that by the causal mask and the window.

    A query sees the keys [key_lo, key_hi), and a key is visible to the queries [query_lo, query_hi).
    No step gathers single elements, which a TPU does slowly.
    """
    if k_ids is None:
        key_segments = Span(jnp.asarray(0), jnp.asarray(keys))
        key_lo, key_hi = jnp.asarray(0), jnp.asarray(keys)
        query_lo, query_hi = jnp.asarray(0), jnp.asarray(queries)
    elif pattern.segments == "self":
        q_ids = k_ids = k_ids.astype(jnp.int32)
        key_segments = _segment_spans(k_ids)
        key_lo, key_hi = key_segments
        query_lo, query_hi = key_segments
    else:
        k_ids = k_ids.astype(jnp.int32)
        key_segments = _segment_spans(k_ids)
        if q_ids is None:  # a padding mask: every query has id 1, so one stands for all
            q_ids = jnp.ones_like(k_ids, shape=(batch, 1))
            query_lo, query_hi = jnp.asarray(0), jnp.where(k_ids == 1, queries, 0)
        else:
            q_ids = q_ids.astype(jnp.int32)
            query_lo, query_hi = _look_up(k_ids, q_ids, *_segment_spans(q_ids))
        key_lo, key_hi = _look_up(q_ids, k_ids, *key_segments)

    # The diagonal runs through the last query and the last key.
    diagonal_key = jnp.arange(queries) + keys - queries  # for each query
    diagonal_query = jnp.arange(keys) + queries - keys  # for each key
    if pattern.causal:
        causal_key_hi = diagonal_key + 1
        causal_query_lo = diagonal_query
        if prefix is not None:
            prefix = jnp.broadcast_to(prefix[:, None] if prefix.ndim == 1 else prefix, (batch, keys))
            prefix_end = prefix + key_segments.lo
            if q_ids is None or k_ids is None:
                causal_key_hi = jnp.maximum(causal_key_hi, prefix_end[:, :1])
            elif pattern.segments == "self":
                causal_key_hi = jnp.maximum(causal_key_hi, prefix_end)
            else:
                causal_key_hi = jnp.maximum(causal_key_hi, *_look_up(q_ids, k_ids, prefix_end))
            causal_query_lo = jnp.where(jnp.arange(keys) < prefix_end, 0, causal_query_lo)
        key_hi = jnp.minimum(key_hi, causal_key_hi)
        query_lo = jnp.maximum(query_lo, causal_query_lo)
    if window is not None:
        key_lo = jnp.maximum(key_lo, diagonal_key - window + 1)
        key_hi = jnp.minimum(key_hi, diagonal_key + window)
        query_lo = jnp.maximum(query_lo, diagonal_query - window + 1)
        query_hi = jnp.minimum(query_hi, diagonal_query + window)
    if q_ids is not None:
        q_ids = jnp.broadcast_to(q_ids, (batch, queries))
    visible_keys = span(key_lo, key_hi, (batch, queries))
    visible_queries = span(query_lo, query_hi, (batch, keys))
    return Ranges(visible_keys, visible_queries, pattern, q_ids, k_ids)


def span(lo: ArrayLike, hi: ArrayLike, shape: tuple[int, ...]) -> Span:
    """A `Span` of that shape in which every empty interval is (0, 0)."""
    return Span(*(jnp.broadcast_to(jnp.where(jnp.less(lo, hi), x, 0), shape).astype(jnp.int32) for x in (lo, hi)))


def _segment_spans(ids: Int[Array, "batch length"]) -> Span:
    """The run of equal ids that each token lies in. Padding gets an empty interval."""
    length = ids.shape[1]
    index = jnp.arange(length)
    starts = ids != jnp.pad(ids[:, :-1], ((0, 0), (1, 0)))
    ends = ids != jnp.pad(ids[:, 1:], ((0, 0), (0, 1)))
    lo = lax.cummax(jnp.where(starts, index, 0), axis=1)
    hi = lax.cummin(jnp.where(ends, index + 1, length), axis=1, reverse=True)
    return span(lo, jnp.where(ids == 0, 0, hi), ids.shape)


def _look_up(
    ids: Int[Array, "batch length"], among: Int[Array, "batch others"], *columns: Int[Array, "batch others"]
) -> list[Int[Array, "batch length"]]:
    """Looks each id up in a table whose keys are `among`, and returns its value in each of the table's `columns`.

    An id with several entries gets their maximum. No result is under 0, which is what an absent id gets.
    """
    length = ids.shape[1]
    others = among.shape[1]
    if min(length, others) <= COMPARE_ALL_UP_TO:
        same = ids[:, :, None] == among[:, None]
        return [jnp.where(same, column[:, None], 0).max(-1, initial=0) for column in columns]

    # A sort puts each id after its equals in `among`. Their values spread to it, and a second sort takes it back.
    def spread(left: list[Array], right: list[Array]) -> list[Array]:
        same = left[0] == right[0]
        return [right[0], *(jnp.maximum(jnp.where(same, a, 0), b) for a, b in zip(left[1:], right[1:], strict=True))]

    all_ids = jnp.concatenate([among, ids], axis=1)
    position = jnp.broadcast_to(jnp.arange(others + length), all_ids.shape)
    values = [jnp.pad(column, ((0, 0), (0, length))) for column in columns]
    all_ids, position, *values = lax.sort([all_ids, position, *values], num_keys=2)
    _, *values = lax.associative_scan(spread, [all_ids, *values], axis=1)
    _, *values = lax.sort([position, *values])
    return [x[:, others:] for x in values]


def _list_as_array(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, list | tuple) else x


def _check_prefix_lengths(lengths: ArrayLike, causal: bool, batch: int, keys: int) -> None:
    if not causal:
        raise ValueError("prefix_lengths opens up a causal mask, so it needs causal=True")
    shape = jnp.shape(lengths)
    dtype = jnp.result_type(lengths)
    if shape not in ((), (batch,), (batch, 1), (batch, keys)) or not jnp.issubdtype(dtype, jnp.integer):
        allowed = f"(), {(batch,)} or {batch, keys}"
        raise ValueError(f"prefix_lengths must be integers of shape {allowed}, not {dtype}{shape}")


def _check_ids(name: str, ids: ArrayLike | None, shape: tuple[int, int], only_ones: bool = False) -> None:
    if ids is None:
        return
    if jnp.shape(ids) != shape:
        raise ValueError(f"{name} has shape {jnp.shape(ids)}, not {shape}")
    if jnp.issubdtype(jnp.result_type(ids), jnp.inexact):
        raise ValueError(f"{name} must be integers, not {jnp.result_type(ids)}")
    if isinstance(ids, jax.core.Tracer) or not getattr(ids, "is_fully_addressable", True):
        return  # the values cannot be read here
    values = np.asarray(ids)
    if only_ones and not np.isin(values, (0, 1)).all():
        raise ValueError(f"{name} without segment_ids is a padding mask, so it may hold only 0 and 1")
    run_ids = np.sort(np.where(np.diff(values, prepend=0) != 0, values, 0))
    repeated = np.argwhere((np.diff(run_ids) == 0) & (run_ids[:, 1:] != 0))
    if len(repeated):
        row, column = repeated[0]
        raise ValueError(f"{name}: segment {run_ids[row, column]} of row {row} is not one contiguous run")


def block_bounds(intervals: Span, tile: int) -> Span:
    """For each run of `tile` positions, the smallest interval that holds their non-empty ones: `[batch, tiles]`."""
    lo, hi = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % tile))).reshape(len(x), -1, tile) for x in intervals)
    lowest = jnp.where(lo < hi, lo, jnp.iinfo(jnp.int32).max).min(-1)
    return span(lowest, hi.max(-1), lo.shape[:2])
