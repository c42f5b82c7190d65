"""Masks as ranges: query i sees the keys [lo, hi), and key j is seen by the queries [lo, hi)."""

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


class Span(NamedTuple):
    """Half-open intervals. An empty one is (0, 0)."""

    lo: Int[Array, "batch length"]
    hi: Int[Array, "batch length"]

    def covers(self, index: Int[Array, " columns"]) -> Bool[Array, "batch length columns"]:
        return (self.lo[..., None] <= index) & (index < self.hi[..., None])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pattern:
    """What is known of a mask while it is traced. The vendors' kernels have a mode for each, and take no ranges."""

    causal: bool = False
    window: int | None = None
    segments: Literal["none", "self", "cross"] = "none"  # "self": queries and keys have the same ids
    irregular: bool = False  # the fields above do not say it all, so only the ranges describe the mask


class Ranges(NamedTuple):
    """One mask, both ways: the backward pass walks from keys to queries. The rest says what it was made of."""

    keys: Span  # [batch, queries]
    queries: Span  # [batch, keys]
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

    The keywords mean what they mean there.
    """
    if window is not None and not isinstance(window, jax.core.Tracer):
        if np.ndim(window) or not np.issubdtype(np.asarray(window).dtype, np.integer) or window < 1:
            raise ValueError(f"window must be a whole number of at least 1, not {window}")
        window = min(int(window), queries + keys)  # a wider one hides nothing more, and could overflow
    segment_ids, kv_segment_ids, prefix_lengths = (
        np.asarray(x) if isinstance(x, list | tuple) else x for x in (segment_ids, kv_segment_ids, prefix_lengths)
    )
    if prefix_lengths is not None:
        if not causal:
            raise ValueError("prefix_lengths opens up a causal mask, so it needs causal=True")
        shape, dtype = jnp.shape(prefix_lengths), jnp.result_type(prefix_lengths)
        if shape not in ((), (batch,), (batch, 1), (batch, keys)) or not jnp.issubdtype(dtype, jnp.integer):
            raise ValueError(
                f"prefix_lengths must be integers of shape (), {(batch,)} or {batch, keys}, not {dtype}{shape}"
            )
    pattern = Pattern(
        causal=bool(causal),
        window=window if isinstance(window, int) else None,
        segments="cross" if kv_segment_ids is not None else "none" if segment_ids is None else "self",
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
    """On a mesh with Explicit axes, the rows of the result are split as those of the arguments are."""
    rows = next((jax.typeof(x).sharding.spec[0] for x in arrays if x is not None and x.ndim), None)
    return compiler_sharded(functools.partial(_key_ranges, *static), P(rows), *arrays)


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
    # No step here gathers single elements, which a TPU does slowly.
    if k_ids is None:
        k_runs = Span(jnp.asarray(0), jnp.asarray(keys))
        lo, hi, first, last = map(jnp.asarray, (0, keys, 0, queries))
    elif pattern.segments == "self":
        q_ids = k_ids = k_ids.astype(jnp.int32)
        lo, hi = first, last = k_runs = _runs(k_ids)
    else:
        k_ids = k_ids.astype(jnp.int32)
        k_runs = _runs(k_ids)
        if q_ids is None:  # a padding mask: every query has id 1, so one stands for all
            q_ids = jnp.ones_like(k_ids, shape=(batch, 1))
            first, last = jnp.asarray(0), jnp.where(k_ids == 1, queries, 0)
        else:
            q_ids = q_ids.astype(jnp.int32)
            first, last = _look_up(k_ids, q_ids, *_runs(q_ids))
        lo, hi = _look_up(q_ids, k_ids, *k_runs)

    # The last query stands level with the last key.
    level_key, level_query = jnp.arange(queries) + keys - queries, jnp.arange(keys) + queries - keys
    if pattern.causal:
        reach, earliest = level_key + 1, level_query
        if prefix is not None:
            prefix = jnp.broadcast_to(prefix[:, None] if prefix.ndim == 1 else prefix, (batch, keys))
            prefix_end = prefix + k_runs.lo
            if q_ids is None or k_ids is None:
                reach = jnp.maximum(reach, prefix_end[:, :1])
            elif pattern.segments == "self":
                reach = jnp.maximum(reach, prefix_end)
            else:
                reach = jnp.maximum(reach, *_look_up(q_ids, k_ids, prefix_end))
            earliest = jnp.where(jnp.arange(keys) < prefix_end, 0, earliest)
        hi, first = jnp.minimum(hi, reach), jnp.maximum(first, earliest)
    if window is not None:
        lo, hi = jnp.maximum(lo, level_key - window + 1), jnp.minimum(hi, level_key + window)
        first, last = jnp.maximum(first, level_query - window + 1), jnp.minimum(last, level_query + window)
    q_ids = None if q_ids is None else jnp.broadcast_to(q_ids, (batch, queries))
    return Ranges(span(lo, hi, (batch, queries)), span(first, last, (batch, keys)), pattern, q_ids, k_ids)


def span(lo: ArrayLike, hi: ArrayLike, shape: tuple[int, ...]) -> Span:
    """A `Span` of that shape in which every empty interval is (0, 0)."""
    return Span(*(jnp.broadcast_to(jnp.where(jnp.less(lo, hi), x, 0), shape).astype(jnp.int32) for x in (lo, hi)))


def _runs(ids: Int[Array, "batch length"]) -> Span:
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
    """For each id, the largest value that each column has where `among` has that id, or 0 if that is larger."""
    length, others = ids.shape[1], among.shape[1]
    if min(length, others) <= COMPARE_ALL_UP_TO:
        same = ids[:, :, None] == among[:, None]
        return [jnp.where(same, column[:, None], 0).max(-1, initial=0) for column in columns]

    # A sort puts each id after its equals in `among`. Their values spread to it, and a second sort takes it back.
    def spread(left: list[Array], right: list[Array]) -> list[Array]:
        same = left[0] == right[0]
        return [right[0], *(jnp.maximum(jnp.where(same, a, 0), b) for a, b in zip(left[1:], right[1:], strict=True))]

    both = jnp.concatenate([among, ids], axis=1)
    place = jnp.broadcast_to(jnp.arange(others + length), both.shape)
    values = [jnp.pad(column, ((0, 0), (0, length))) for column in columns]
    both, place, *values = lax.sort([both, place, *values], num_keys=2)
    _, *values = lax.associative_scan(spread, [both, *values], axis=1)
    return [x[:, others:] for x in lax.sort([place, *values])[1:]]


def _check_ids(name: str, ids: ArrayLike | None, shape: tuple[int, int], only_ones: bool = False) -> None:
    if ids is None:
        return
    if jnp.shape(ids) != shape:
        raise ValueError(f"{name} has shape {jnp.shape(ids)}, not {shape}")
    if jnp.issubdtype(jnp.result_type(ids), jnp.inexact):
        raise ValueError(f"{name} must be integers, not {jnp.result_type(ids)}")
    if isinstance(ids, jax.core.Tracer) or not getattr(ids, "is_fully_addressable", True):
        return
    values = np.asarray(ids)
    if only_ones and not np.isin(values, (0, 1)).all():
        raise ValueError(f"{name} without segment_ids is a padding mask, so it may hold only 0 and 1")
    run_ids = np.sort(np.where(np.diff(values, prepend=0) != 0, values, 0))
    repeated = np.argwhere((np.diff(run_ids) == 0) & (run_ids[:, 1:] != 0))
    if len(repeated):
        row, column = repeated[0]
        raise ValueError(f"{name}: segment {run_ids[row, column]} of row {row} is not one contiguous run")


def block_bounds(bounds: Span, rows: int) -> Span:
    """For each tile of `rows` rows, the smallest interval that holds all their non-empty ones: `[batch, tiles]`."""
    lo, hi = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % rows))).reshape(len(x), -1, rows) for x in bounds)
    return span(jnp.where(lo < hi, lo, jnp.iinfo(jnp.int32).max).min(-1), hi.max(-1), lo.shape[:2])
