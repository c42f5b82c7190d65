"""How activations are split over the mesh."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from transformer_jax.parallel.mesh import AXES

BATCH = ("data", "fsdp")

ROWS = P(BATCH)  # a batch, as it arrives
RESIDUAL = P(BATCH, "context", None)  # [batch, length, width]
WIDE = P(BATCH, "context", "tensor")  # [batch, length, feed-forward width]
LOGITS = P((*BATCH, "context"), None, None, "tensor")  # [token shards, passes, tokens, vocabulary]
TABLE = P("tensor", None)  # [vocabulary, width], while in use
TABLES = P((*BATCH, "context"), None, "tensor")  # [token shards, width, vocabulary]
QUERIES = P(BATCH, "context", "tensor", None)  # [batch, length, heads, head_dim]
KEYS = P(BATCH, None, "tensor", None)  # every query needs all the keys
CACHE = P(BATCH, "tensor", None, None)  # [batch, heads, slots, head_dim]


def fit(spec: P | Sequence[Any], shape: Sequence[int], mesh: Any) -> P:
    """`spec` for the last axes of `shape`, less the mesh axes that do not divide theirs."""

    def divides(axes: str | tuple[str, ...] | None, size: int) -> bool:
        return size % math.prod(mesh.shape[a] for a in ((axes,) if isinstance(axes, str) else axes or ())) == 0

    whole = [None] * (len(shape) - len(spec)) + list(spec)
    return P(*(axes if divides(axes, size) else None for axes, size in zip(whole, shape, strict=True)))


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
    return jax.tree.map(lambda x: constrain(x, CACHE if x.ndim == 4 else P(*(BATCH, None, None)[: x.ndim])), state)


def replicate(tree: PyTree) -> PyTree:
    """For results that every host reads."""
    return jax.tree.map(lambda x: constrain(x, P()), tree)


def row_shards(mesh: Mesh | None = None) -> int:
    """Over how many devices a mesh of ours, by default the one in force, spreads rows."""
    return math.prod((mesh or jax.sharding.get_abstract_mesh()).shape[axis] for axis in BATCH)


def token_shards(batch: int, length: int) -> tuple[int, int]:
    """Into how many parts our mesh cuts a batch's rows, and each row."""
    if not on_our_mesh():
        return 1, 1
    return math.gcd(batch, row_shards()), math.gcd(length, jax.sharding.get_abstract_mesh().shape["context"])


def put(tree: PyTree, shardings: PyTree) -> PyTree:
    """Arrays that every host has whole, of which each device takes its part."""
    return jax.tree.map(lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__), tree, shardings)


def mesh_of(*arrays: Any) -> AbstractMesh:
    """The mesh in force, or else the one that the arrays are on. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def compiler_sharded(function: Callable[..., Any], out_spec: P, *arrays: Any) -> Any:
    """`function(*arrays)`, with the shardings inside it left to the compiler. Call it under `jit`.

    On a mesh with Explicit axes, each ambiguous step of ordinary array code would otherwise need its sharding.
    """
    mesh = mesh_of(*arrays)
    if not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_spec)(*arrays)
