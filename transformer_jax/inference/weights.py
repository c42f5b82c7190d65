"""Parameters in the form that decodes fastest."""

import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.kernels.loss import VOCABULARY_MULTIPLE
from transformer_jax.layers.layer_runner import unstack
from transformer_jax.weights.lazy import LazyArray
from transformer_jax.weights.padding import Padded
from transformer_jax.weights.partitioning import device_layout
from transformer_jax.weights.placement import computed, place
from transformer_jax.weights.roles import Role, Use, roles

Shapes = dict[str, tuple[int, ...] | None]  # by path


def shapes_of(params: PyTree) -> Shapes:
    """The shape of each array, and None for whatever else is there."""
    return {path: getattr(x, "shape", None) for path, x in traverse_util.flatten_dict(params, sep="/").items()}


def check_shapes(params: PyTree, needed: Shapes) -> None:
    """Refuses parameters that a user's edit has left with an array too many, too few, or of another shape."""
    found = shapes_of(params)
    for path in needed | found:
        if path not in needed:
            raise InputError(f"params has {path}, which is no weight of this model")
        shape = found.get(path)
        if shape != needed[path]:
            problem = "there is none" if shape is None else f"it has {shape}"
            raise InputError(f"params needs an array of the shape {needed[path]} at {path}, but {problem}")


def weak_references(params: PyTree) -> Mapping[str, Any]:
    """The arrays by path. One that a user replaces is not kept in memory by this."""
    by_path = traverse_util.flatten_dict(params, sep="/")
    array_types = np.ndarray, jax.Array, LazyArray, Padded
    return weakref.WeakValueDictionary({path: x for path, x in by_path.items() if isinstance(x, array_types)})


def replaced(params: PyTree, originals: Mapping[str, Any]) -> dict[str, Any]:
    """By path, the arrays that are not among the `originals`."""
    return {path: x for path, x in traverse_util.flatten_dict(params, sep="/").items() if x is not originals.get(path)}


def cast_on_mesh(params: PyTree, matmul_dtype: Any, mesh: Mesh) -> PyTree:
    """The variables of one of our models, with a tree per layer, and each array in the type that it is used in."""
    if _is_split_over(mesh, params):
        return computed(_cast, mesh, params, (matmul_dtype,))
    variables = _by_layer(on_host(params))
    return place(variables, device_layout(shapes_in_use(variables, matmul_dtype), mesh))


def on_host(params: PyTree) -> PyTree:
    """The parameters as NumPy arrays, but for those that are still in their files."""
    return jax.tree.map(lambda x: x if isinstance(x, LazyArray) else np.asarray(x), params)


def shapes_in_use(variables: PyTree, matmul_dtype: Any) -> PyTree:
    """Each array's shape, and the type that our layers use it in."""
    types = _types_in_use(variables, matmul_dtype)
    return jax.tree.map(lambda x, dtype: jax.ShapeDtypeStruct(x.shape, dtype), variables, types)


def on_mesh(params: PyTree, mesh: Mesh) -> PyTree:
    """A module's variables, of which each device holds its part."""
    variables = {"params": params}
    return variables if _is_split_over(mesh, params) else place(variables, device_layout(variables, mesh))


def with_output_matrix(variables: PyTree, tie_embeddings: bool, mesh: Mesh) -> PyTree:
    """Adds our models' output table as `[width, a round vocabulary]`, so that no step has to transpose or pad it."""
    params = variables["params"]
    table = params["embedding"]["tokens"] if tie_embeddings else params["head"]["unembedding"]
    return variables | {"decoding": computed(_output_matrix, mesh, table)}


def _is_split_over(mesh: Mesh, params: PyTree) -> bool:
    """Whether the parameters are on this mesh of several devices already, as those of a run in training are."""
    meshes = [getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(params)]
    return mesh.size > 1 and all(found == mesh for found in meshes)


def _by_layer(params: PyTree) -> PyTree:
    def unstacked(part: dict[str, PyTree]) -> dict[str, PyTree]:
        return part | {"layers": unstack(part["layers"])} if "layers" in part else part

    return {"params": {name: unstacked(part) for name, part in params.items()}}


def _types_in_use(variables: PyTree, matmul_dtype: Any) -> PyTree:
    def type_of(role: Role) -> Any:
        if role.use is Use.INTEGERS:
            return np.int8
        return matmul_dtype if role.in_matmul else np.float32

    return jax.tree.map(type_of, roles(variables))


def _cast(params: PyTree, matmul_dtype: Any) -> PyTree:
    variables = _by_layer(params)
    return jax.tree.map(jnp.astype, variables, _types_in_use(variables, matmul_dtype))


def _output_matrix(table: jax.Array) -> PyTree:
    return {"output_matrix": jnp.pad(table, ((0, -len(table) % VOCABULARY_MULTIPLE), (0, 0))).T}
