"""Lets ordinary array code run on a mesh with Explicit axes, where each ambiguous step would need its sharding."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P


def mesh_of(*arrays: Any) -> AbstractMesh:
    """The mesh in force, or else the one that the arrays are on. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def compiler_sharded(function: Callable[..., Any], out_spec: P, *arrays: Any) -> Any:
    """`function(*arrays)`, with the shardings inside it left to the compiler. Call it under `jit`."""
    mesh = mesh_of(*arrays)
    if not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_spec)(*arrays)
