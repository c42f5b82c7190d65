"""Runs attention on each device's shard of the batch, the heads and the queries.

The compiler cannot see into a kernel, so left alone it would gather the inputs onto every device.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from transformer_jax.kernels.attention.ranges import Ranges, span
from transformer_jax.kernels.dropout import skip_rows
from transformer_jax.parallel import sharding
from transformer_jax.parallel.sharding import mesh_of

Axes = tuple[str, ...]

HEAD_AXIS = re.compile(r"model|tensor|head|^[tm]p$", re.IGNORECASE)  # mesh axes that likely split the heads
BATCH, QUERIES, HEADS = range(3)  # the axes of q that can be split


class Operands(NamedTuple):
    """The arrays of one call. A mask and a bias have four axes."""

    q: Array
    k: Array
    v: Array
    ranges: Ranges | None
    seeds: Array | None  # [batch], and [batch, heads] once `dispatch` has given each head its own
    mask: Array | None
    bias: Array | None


class Layout(NamedTuple):
    """The mesh axes that split each axis of q."""

    mesh: AbstractMesh
    batch: Axes
    queries: Axes
    heads: Axes
    guessed: bool  # the mesh has Auto axes, and where they lie is not known while tracing


def find_layout(q: Array, *others: Array) -> Layout | None:
    """The layout of a call on the current mesh, or None if there is nothing to split it over."""
    mesh = mesh_of(q, *others)
    if not mesh.explicit_axes and (not mesh.auto_axes or mesh.size == 1):
        return None
    if sharding.on_our_mesh():
        spec = sharding.fit(tuple(sharding.QUERIES), q.shape, mesh)
        batch, queries, heads = map(_axes, spec[:3])
        return Layout(mesh, batch, queries, heads, guessed=False)
    explicit = [_axes(entry) for entry in jax.typeof(q).sharding.spec[:3]]
    batch, queries, heads = _place_auto_axes(mesh, explicit, q.shape)
    return Layout(mesh, batch, queries, heads, guessed=bool(mesh.auto_axes))


def _place_auto_axes(mesh: AbstractMesh, explicit: list[Axes], shape: tuple[int, ...]) -> list[Axes]:
    """Adds each Auto axis to the batch or the heads, so that as many devices as possible share the work.

    Where such an axis really lies is settled only after tracing, so its name breaks ties. A wrong guess costs an
    exchange of shards.
    """

    def places_for(axis: str) -> tuple[int | None, ...]:
        """The axes of q that it could split, the likeliest first. None leaves it unused."""
        if mesh.shape[axis] == 1:
            return (None,)
        return (HEADS, BATCH, None) if HEAD_AXIS.search(str(axis)) else (BATCH, HEADS, None)

    even_splits = []
    for places in itertools.product(*map(places_for, mesh.auto_axes)):
        split = list(explicit)
        for axis, place in zip(mesh.auto_axes, places, strict=True):
            if place is not None:
                split[place] += (axis,)
        if all(shape[dim] % _size(mesh, split[dim]) == 0 for dim in (BATCH, QUERIES, HEADS)):
            even_splits.append(split)
    return max(even_splits, key=lambda split: math.prod(_size(mesh, axes) for axes in split))


def on_shards(attend: Callable[[Operands], Array], x: Operands, layout: Layout | None) -> Array:
    """`attend(x)`, computed shard by shard. Keys and values are gathered only along axes that split the queries."""
    if layout is None:
        return attend(sharding.vary_together(x))
    mesh = layout.mesh
    batch = layout.batch or None
    queries = layout.queries or None
    heads = layout.heads or None
    group = x.q.shape[2] // x.k.shape[2]  # query heads for each key head
    splits_kv_heads = x.k.shape[2] % _size(mesh, layout.heads) == 0

    def on_one_shard(x: Operands) -> Array:
        if not splits_kv_heads:  # fewer key heads than devices: each takes the ones that its query heads share
            count = x.q.shape[2]
            kv_heads = (lax.axis_index(heads) * count + jnp.arange(0, count, math.gcd(count, group))) // group
            x = x._replace(k=x.k[:, :, kv_heads], v=x.v[:, :, kv_heads])
        if splits_queries(layout):
            x = _start_at(x, lax.axis_index(queries) * x.q.shape[1])
        return attend(x)

    def broadcast_spec(a: Array | None) -> Any:
        if a is None:
            return None
        return P(*(axes if size > 1 else None for axes, size in zip((batch, heads, queries), a.shape, strict=False)))

    q_spec = P(batch, queries, heads)
    kv_spec = P(batch, None, heads if splits_kv_heads else None)
    spec_of: dict[str, Any] = {
        "q": q_spec,
        "k": kv_spec,
        "v": kv_spec,
        "ranges": None if x.ranges is None else _ranges_specs(x.ranges, by_query=P(batch, queries), by_key=P(batch)),
        "seeds": None if x.seeds is None else P(batch, heads),
        "mask": broadcast_spec(x.mask),
        "bias": broadcast_spec(x.bias),
    }
    specs = Operands(**spec_of)
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            x = jax.tree.map(lambda a, spec: jax.reshard(a, _only(spec, mesh.explicit_axes)), x, specs)
        axes = {*mesh.auto_axes, *mesh.explicit_axes}
        return jax.shard_map(on_one_shard, in_specs=(specs,), out_specs=q_spec, axis_names=axes, check_vma=False)(x)


def _ranges_specs(ranges: Ranges, by_query: P, by_key: P) -> Ranges:
    keys, ids = jax.tree.map(lambda _: by_query, (ranges.keys, ranges.segment_ids))
    queries, kv_ids = jax.tree.map(lambda _: by_key, (ranges.queries, ranges.kv_segment_ids))
    return Ranges(keys, queries, ranges.pattern, ids, kv_ids)


def shard_shape(layout: Layout | None, q: Array, k: Array) -> tuple[int, int, int, int]:
    """The rows, queries, heads and key heads that `on_shards` gives each device."""
    if layout is None:
        return *q.shape[:3], k.shape[2]  # type: ignore[return-value]
    batch = q.shape[BATCH] // _size(layout.mesh, layout.batch)
    queries = q.shape[QUERIES] // _size(layout.mesh, layout.queries)
    heads = q.shape[HEADS] // _size(layout.mesh, layout.heads)
    group = q.shape[HEADS] // k.shape[HEADS]
    return batch, queries, heads, heads // math.gcd(heads, group)


def splits_queries(layout: Layout | None) -> bool:
    """Whether a device holds only some of a row's queries."""
    return layout is not None and _size(layout.mesh, layout.queries) > 1


def _start_at(x: Operands, first_query: Array) -> Operands:
    """Renumbers the queries for a shard whose first one is number `first_query` of its row."""
    if x.ranges is not None:
        lo, hi = (jnp.clip(bound - first_query, 0, x.q.shape[1]) for bound in x.ranges.queries)
        x = x._replace(ranges=x.ranges._replace(queries=span(lo, hi, lo.shape)))
    return x if x.seeds is None else x._replace(seeds=skip_rows(x.seeds, first_query))


def _axes(entry: Any) -> Axes:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def _size(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _only(spec: P, axes: Axes) -> P:
    """`spec` without any other mesh axes than these."""
    return P(*(tuple(axis for axis in _axes(entry) if axis in axes) or None for entry in spec))
