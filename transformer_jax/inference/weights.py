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
from transformer_jax.parallel import sharding
from transformer_jax.weights.partitioning import state_shardings
from transformer_jax.weights.roles import Role, roles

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


def weak_references(params: PyTree) -> Mapping[str, np.ndarray]:
    """The NumPy arrays by path. One that a user replaces is not kept in memory by this."""
    by_path = traverse_util.flatten_dict(params, sep="/")
    return weakref.WeakValueDictionary({path: x for path, x in by_path.items() if isinstance(x, np.ndarray)})


def replaced(params: PyTree, originals: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """By path, the arrays that are not among the `originals`."""
    return {path: x for path, x in traverse_util.flatten_dict(params, sep="/").items() if x is not originals.get(path)}


def cast_on_mesh(params: PyTree, matmul_dtype: Any, mesh: Mesh) -> PyTree:
    """The variables of one of our models, with a tree per layer, and each array in the type that it is used in."""

    def unstacked(part: dict[str, PyTree]) -> dict[str, PyTree]:
        return part | {"layers": unstack(part["layers"])} if "layers" in part else part

    def cast_and_put(array: np.ndarray, role: Role, where: jax.NamedSharding) -> jax.Array:
        """One array at a time, so that the host never holds a second copy of the model."""
        return sharding.put(np.asarray(array, matmul_dtype if role.in_matmul else np.float32), where)

    params = jax.tree.map(np.asarray, params)
    variables = {"params": {name: unstacked(part) for name, part in params.items()}}
    return jax.tree.map(cast_and_put, variables, roles(variables), state_shardings(variables, mesh))


def on_mesh(params: PyTree, mesh: Mesh) -> PyTree:
    """A module's variables, of which each device holds its part."""
    variables = {"params": params}
    return sharding.put(variables, state_shardings(variables, mesh))


def with_output_matrix(variables: PyTree, tie_embeddings: bool, mesh: Mesh) -> PyTree:
    """Adds our models' output table as `[width, a round vocabulary]`, so that no step has to transpose or pad it."""
    params = variables["params"]
    table = params["embedding"]["tokens"] if tie_embeddings else params["head"]["unembedding"]
    shardings = state_shardings(jax.eval_shape(_output_matrix, table), mesh)
    return variables | {"decoding": jax.jit(_output_matrix, out_shardings=shardings)(table)}


def _output_matrix(table: jax.Array) -> PyTree:
    return {"output_matrix": jnp.pad(table, ((0, -len(table) % VOCABULARY_MULTIPLE), (0, 0))).T}
