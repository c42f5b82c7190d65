"""Parameters in the form that decodes fastest."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.kernels.loss import VOCABULARY_MULTIPLE
from transformer_jax.layers.stacked import unstack
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.parallel import sharding
from transformer_jax.storage.model_io import check_finite
from transformer_jax.weights.partitioning import state_shardings


class DeviceWeights:
    """A model's `params`, copied to its mesh.

    No edit of an array in place could reach the copy, so the arrays become read-only. `is_copy_of` sees all others.
    """

    def __init__(self, params: PyTree, config: ModelConfig, mesh: Mesh) -> None:
        _check_shapes(params, config)
        check_finite(params, "the model")
        self.variables = inference_variables(params, config, mesh)
        self._config = config
        self._mesh = mesh
        self._arrays, self._structure = jax.tree.flatten(params)
        for array in self._arrays:
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    def is_copy_of(self, params: PyTree, config: ModelConfig, mesh: Mesh) -> bool:
        arrays, structure = jax.tree.flatten(params)
        same_shape = (structure, config, mesh) == (self._structure, self._config, self._mesh)
        return same_shape and all(new is old for new, old in zip(arrays, self._arrays, strict=True))

    @functools.cached_property
    def decoding_variables(self) -> PyTree:
        return with_output_matrix(self.variables, self._config, self._mesh)


def _check_shapes(params: PyTree, config: ModelConfig) -> None:
    needed = traverse_util.flatten_dict(param_shapes(config), sep="/")
    found = traverse_util.flatten_dict(params, sep="/")
    for path in needed | found:
        if path not in needed:
            raise InputError(f"params has {path}, which is no weight of this model")
        shape = getattr(found.get(path), "shape", None)
        if shape != needed[path].shape:
            problem = "there is none" if shape is None else f"it has {shape}"
            raise InputError(f"params needs an array of the shape {needed[path].shape} at {path}, but {problem}")


def inference_variables(params: PyTree, config: ModelConfig, mesh: Mesh) -> PyTree:
    """On the mesh, a tree per layer, with everything already in the type that it is used in."""

    def cast(tree: PyTree, name: str = "", in_product: bool = False) -> PyTree:
        if isinstance(tree, Mapping):
            return {key: cast(part, key, "kernel" in tree) for key, part in tree.items()}
        return np.asarray(tree, config.compute_dtype if in_product or name in ("tokens", "unembedding") else np.float32)

    params = cast(params)
    params = {k: part | {"layers": unstack(part["layers"])} if "layers" in part else part for k, part in params.items()}
    return sharding.put({"params": params}, state_shardings({"params": params}, mesh))


def with_output_matrix(variables: PyTree, config: ModelConfig, mesh: Mesh) -> PyTree:
    """Adds the output table as `[width, a round vocabulary]`, so that no step has to transpose or pad it."""
    params = variables["params"]
    table = params["embedding"]["tokens"] if config.tie_embeddings else params["head"]["unembedding"]
    shardings = state_shardings(jax.eval_shape(_output_matrix, table), mesh)
    return variables | {"decoding": jax.jit(_output_matrix, out_shardings=shardings)(table)}


def _output_matrix(table: jax.Array) -> PyTree:
    return {"output_matrix": jnp.pad(table, ((0, -len(table) % VOCABULARY_MULTIPLE), (0, 0))).T}
