"""Runs attention on each device's own share of the batch, the heads and the queries.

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

HEAD_AXIS = re.compile(r"model|tensor|head|^[tm]p$", re.IGNORECASE)


class Operands(NamedTuple):
    """The arrays of one call. A mask and a bias have four axes."""

    q: Array
    k: Array
    v: Array
    ranges: Ranges | None
    seeds: Array | None  # [batch, heads]
    mask: Array | None
    bias: Array | None


class Layout(NamedTuple):
    """The mesh axes that split each axis of q."""

    mesh: AbstractMesh
    batch: Axes
    queries: Axes
    heads: Axes
    guessed: bool


def find_layout(q: Array, *others: Array) -> Layout | None:
    """How to split a call over the devices, or None if there is nothing to split it over."""
    mesh = mesh_of(q, *others)
    if not mesh.explicit_axes and (not mesh.auto_axes or mesh.size == 1):
        return None
    if sharding.on_our_mesh():
        batch, queries, heads = (_axes(entry) for entry in sharding.fit(tuple(sharding.QUERIES), q.shape, mesh)[:3])
        return Layout(mesh, batch, queries, heads, guessed=False)
    explicit = [_axes(entry) for entry in jax.typeof(q).sharding.spec[:3]]
    batch, queries, heads = _place_auto_axes(mesh, explicit, q.shape)
    return Layout(mesh, batch, queries, heads, guessed=bool(mesh.auto_axes))


def _place_auto_axes(mesh: AbstractMesh, explicit: list[Axes], shape: tuple[int, ...]) -> list[Axes]:
    """Adds each Auto axis to the batch or the heads, so that as many devices as possible share the work.

    Where such an axis really lies is settled only after tracing, so its name breaks ties. A wrong guess costs an
    exchange of shards.
    """
    orders = ((2, 0, None) if HEAD_AXIS.search(str(axis)) else (0, 2, None) for axis in mesh.auto_axes)
    choices = [order if mesh.shape[axis] > 1 else (None,) for axis, order in zip(mesh.auto_axes, orders, strict=True)]
    splits = (
        [(*explicit[dim], *(a for a, at in zip(mesh.auto_axes, places, strict=True) if at == dim)) for dim in range(3)]
        for places in itertools.product(*choices)
    )
    even = (split for split in splits if all(shape[dim] % _size(mesh, split[dim]) == 0 for dim in range(3)))
    return max(even, key=lambda split: _size(mesh, sum(split, ())))


def on_shards(attend: Callable[[Operands], Array], x: Operands, layout: Layout | None) -> Array:
    """`attend(x)`, computed shard by shard. Keys and values are gathered only along axes that split the queries."""
    if layout is None:
        return attend(_vary_together(x))
    mesh, (batch, queries, heads) = layout.mesh, (axes or None for axes in layout[1:4])
    group, head_shards = x.q.shape[2] // x.k.shape[2], _size(mesh, layout.heads)
    keys_split = x.k.shape[2] % head_shards == 0

    def local(x: Operands) -> Array:
        if not keys_split:  # fewer key heads than devices: each takes the ones that its query heads share
            count = x.q.shape[2]
            mine = (lax.axis_index(heads) * count + jnp.arange(0, count, math.gcd(count, group))) // group
            x = x._replace(k=x.k[:, :, mine], v=x.v[:, :, mine])
        if splits_queries(layout):
            x = _start_at(x, lax.axis_index(queries) * x.q.shape[1])
        return attend(x)

    def broadcast_spec(a: Array | None) -> Any:
        if a is None:
            return None
        return P(*(axes if size > 1 else None for axes, size in zip((batch, heads, queries), a.shape, strict=False)))

    q_spec, kv_spec = P(batch, queries, heads), P(batch, None, heads if keys_split else None)
    specs: Any = (
        q_spec,
        kv_spec,
        kv_spec,
        x.ranges and _ranges_specs(x.ranges, by_query=P(batch, queries), by_key=P(batch)),
        None if x.seeds is None else P(batch, heads),
        broadcast_spec(x.mask),
        broadcast_spec(x.bias),
    )
    specs = Operands(*specs)
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            x = jax.tree.map(lambda a, spec: jax.reshard(a, _only(spec, mesh.explicit_axes)), x, specs)
        free = {*mesh.auto_axes, *mesh.explicit_axes}
        return jax.shard_map(local, in_specs=(specs,), out_specs=q_spec, axis_names=free, check_vma=False)(x)


def _ranges_specs(ranges: Ranges, by_query: P, by_key: P) -> Ranges:
    keys, ids = jax.tree.map(lambda _: by_query, (ranges.keys, ranges.segment_ids))
    queries, kv_ids = jax.tree.map(lambda _: by_key, (ranges.queries, ranges.kv_segment_ids))
    return Ranges(keys, queries, ranges.pattern, ids, kv_ids)


def shard_shape(layout: Layout | None, q: Array, k: Array) -> tuple[int, int, int, int]:
    """The rows, queries, heads and key heads that `on_shards` gives each device."""
    if layout is None:
        return *q.shape[:3], k.shape[2]  # type: ignore[return-value]
    batch, queries, heads = (size // _size(layout.mesh, axes) for size, axes in zip(q.shape, layout[1:4], strict=False))
    return batch, queries, heads, heads // math.gcd(heads, q.shape[2] // k.shape[2])


def splits_queries(layout: Layout | None) -> bool:
    """Whether a device holds only some of a row's queries."""
    return layout is not None and _size(layout.mesh, layout.queries) > 1


def _start_at(x: Operands, row: Array) -> Operands:
    """Renumbers the queries for a shard whose first one is number `row`."""
    if x.ranges is not None:
        lo, hi = (jnp.clip(bound - row, 0, x.q.shape[1]) for bound in x.ranges.queries)
        x = x._replace(ranges=x.ranges._replace(queries=span(lo, hi, lo.shape)))
    return x if x.seeds is None else x._replace(seeds=skip_rows(x.seeds, row))


def _vary_together(x: Operands) -> Operands:
    """Inside a caller's `shard_map`, loops and custom gradients need all operands to vary over the same axes."""

    def varying(a: Array) -> frozenset[str]:
        return jax.typeof(a).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(x)))
    return jax.tree.map(lambda a: lax.pcast(a, tuple(axes - varying(a)), to="varying"), x) if axes else x


def _axes(entry: Any) -> Axes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _size(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _only(spec: P, axes: Axes) -> P:
    return P(*(tuple(axis for axis in _axes(entry) if axis in axes) or None for entry in spec))
