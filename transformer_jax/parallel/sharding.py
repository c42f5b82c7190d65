"""How arrays are split over the mesh: one table from logical to mesh axes, and the layouts that follow from it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from transformer_jax.parallel.mesh import AXES

BATCH = ("data", "fsdp", "expert")  # outside the experts, the devices of "expert" have rows of their own

# The mesh axes that split each logical axis of an array.
MESH_AXES: dict[str, str | tuple[str, ...]] = {
    "batch": BATCH,
    "length": "context",
    "tokens": (*BATCH, "context"),  # batch and length as one axis
    "embed": "fsdp",  # the model's width, in a stored matrix. FSDP gathers it for use.
    "heads": "tensor",
    "mlp": "tensor",  # the feed-forward width
    "vocab": "tensor",
    "experts": "expert",
}


def layout(*logical_axes: str | None) -> P:
    """The partition of an array with these axes. None stands for an axis that is not split."""
    return P(*(None if axis is None else MESH_AXES[axis] for axis in logical_axes))


ROWS = layout("batch")  # a batch, as it arrives
RESIDUAL = layout("batch", "length", None)
FEED_FORWARD = layout("batch", "length", "mlp")
QUERIES = layout("batch", "length", "heads", None)
KEYS = layout("batch", None, "heads", None)  # every query needs all the keys
CACHE = layout("batch", "heads", None, None)  # [batch, heads, slots, head_dim]
LOGITS = layout("tokens", None, None, "vocab")  # [token shards, passes, tokens, vocab]
TABLE = layout("vocab", None)  # the output table, while in use
TABLES = layout("tokens", None, "vocab")  # its gradient on each shard of the tokens: [token shards, width, vocab]
LOOKED_UP = P(tuple(axis for axis in BATCH if axis != "fsdp"), "context")  # token ids, beside a table that FSDP splits


def fit(spec: P | Sequence[Any], shape: Sequence[int], mesh: Any) -> P:
    """`spec` for the last axes of `shape`, without the mesh axes that do not divide theirs."""

    def divides(axes: str | tuple[str, ...] | None, size: int) -> bool:
        return size % math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes)) == 0

    for_every_axis = [None] * (len(shape) - len(spec)) + list(spec)
    return P(*(axes if divides(axes, size) else None for axes, size in zip(for_every_axis, shape, strict=True)))


def on_our_mesh() -> bool:
    """Whether the code being traced runs on a mesh from `make_mesh` with more than one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(mesh.auto_axes) == AXES and mesh.size > 1


def constrain(x: Array, spec: P) -> Array:
    """Pins an activation's layout on our mesh. On anyone else's mesh, or on none, it does nothing."""
    if not on_our_mesh():
        return x
    return jax.lax.with_sharding_constraint(x, fit(spec, x.shape, jax.sharding.get_abstract_mesh()))


def constrain_decoding(state: PyTree) -> PyTree:
    """Splits every array by rows, and the keys and values, `[batch, heads, slots, head_dim]`, by heads too."""

    def spec(rank: int) -> P:
        if rank == len(CACHE):
            return CACHE
        return P(BATCH, *[None] * (rank - 1)) if rank else P()

    return jax.tree.map(lambda x: constrain(x, spec(x.ndim)), state)


def replicate(tree: PyTree) -> PyTree:
    """The arrays, whole on every device, for results that every host reads."""
    return jax.tree.map(lambda x: constrain(x, P()), tree)


def row_shards(mesh: Mesh | None = None) -> int:
    """The number of parts into which our mesh, by default the one in force, cuts a batch's rows."""
    return math.prod((mesh or jax.sharding.get_abstract_mesh()).shape[axis] for axis in BATCH)


def token_shards(batch: int, length: int) -> tuple[int, int]:
    """The number of parts into which our mesh cuts the rows of a batch of this shape, and each row."""
    if not on_our_mesh():
        return 1, 1
    return math.gcd(batch, row_shards()), math.gcd(length, jax.sharding.get_abstract_mesh().shape["context"])


def put(tree: PyTree, shardings: PyTree) -> PyTree:
    """Puts arrays that every host has whole on the devices, each of which takes only its part."""
    return jax.tree.map(lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__), tree, shardings)


def mesh_of(*arrays: Any) -> AbstractMesh:
    """The mesh in force, or else the one that the arrays are on. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def split_like(x: Array, other: Array) -> Array:
    """`x`, with the layout of an array of the same rank. Only a mesh with Explicit axes needs to be told."""
    return jax.sharding.reshard(x, jax.typeof(other).sharding) if mesh_of(other).explicit_axes else x


def vary_together(tree: PyTree) -> PyTree:
    """Marks all arrays as varying over the same axes, as loops and custom gradients need in a `shard_map`."""

    def varying(x: Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree) if axes else tree


def compiler_sharded(function: Callable[..., Any], out_spec: P, *arrays: Any) -> Any:
    """`function(*arrays)`, with the shardings inside it left to the compiler. Call it under `jit`.

    On a mesh with Explicit axes, each ambiguous step of ordinary array code would otherwise need its sharding.
    """
    mesh = mesh_of(*arrays)
    if not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_spec)(*arrays)
