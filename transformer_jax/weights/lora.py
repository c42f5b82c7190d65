"""LoRA's factors, which are stored and trained as plain arrays, and become `LowRank` weights for a module.

The factors of ".../query/kernel" lie beside it, as ".../query/lora_a" and ".../query/lora_b".
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import PRNGKeyArray, PyTree

from transformer_jax.errors import InputError
from transformer_jax.weights.low_rank import LowRank, merged
from transformer_jax.weights.roles import Use, roles

FACTORS = ("lora_a", "lora_b")


def factor_paths(kernel_path: str) -> tuple[str, str]:
    """The paths of a matrix's A and B."""
    module = kernel_path.removesuffix("kernel")
    return module + FACTORS[0], module + FACTORS[1]


def is_factor(path: str) -> bool:
    return path.endswith(FACTORS)


def target_paths(params: PyTree, targets: Sequence[str]) -> list[str]:
    """The paths of the matrices to adapt: those that have a target as a part, or with none, all those of the layers.

    A target is one or more names in a row, such as "query" or "decoder/layers/feed_forward". Experts are not adapted.
    """
    arrays = traverse_util.flatten_dict(params, sep="/")
    role_of = traverse_util.flatten_dict(roles(params), sep="/")
    of_layers = [path for path, role in role_of.items() if role.is_layer_matrix and not role.is_of_experts]
    of_experts = [path for path, role in role_of.items() if role.is_of_experts]
    others = [path for path, role in role_of.items() if role.use is Use.MATRIX and arrays[path].ndim == 2]
    matrices = sorted(of_layers + others)
    listed = ", ".join(path.removesuffix("/kernel") for path in matrices)
    if not targets:
        if not of_layers:
            raise InputError(f"this model has no stacked layers: name its matrices in train.lora_targets ({listed})")
        return sorted(of_layers)

    chosen: set[str] = set()
    for target in targets:
        named = [path for path in matrices if f"/{target}/" in f"/{path}/"]
        if not named and any(f"/{target}/" in f"/{path}/" for path in of_experts):
            raise InputError(f"train.lora_targets has {target!r}, but LoRA does not adapt experts, only {listed}")
        if not named:
            raise InputError(f"train.lora_targets has {target!r}, which is part of no matrix's path: {listed}")
        chosen.update(named)
    return sorted(chosen)


def new_factors(shapes: PyTree, paths: Sequence[str], rank: int, key: PRNGKeyArray) -> PyTree:
    """Factors for the matrices at `paths`. B is zero, so the model starts as it was."""
    matrices = traverse_util.flatten_dict(shapes, sep="/")
    factors = {}
    for number, path in enumerate(paths):
        *layers, inputs, outputs = matrices[path].shape
        a_path, b_path = factor_paths(path)
        bound = inputs**-0.5  # as in PEFT
        a_key = jax.random.fold_in(key, number)
        factors[a_path] = jax.random.uniform(a_key, (*layers, inputs, rank), minval=-bound, maxval=bound)
        factors[b_path] = jnp.zeros((*layers, rank, outputs))
    return traverse_util.unflatten_dict(factors, sep="/")


def attached(params: PyTree, scale: float) -> PyTree:
    """The parameters as a module takes them: each matrix and its factors are one `LowRank`."""
    arrays = traverse_util.flatten_dict(params, sep="/")
    weights = {path: array for path, array in arrays.items() if not is_factor(path)}
    for path in weights:
        a_path, b_path = factor_paths(path)
        if a_path in arrays:
            weights[path] = LowRank(arrays[path], arrays[a_path], arrays[b_path], scale)
    return traverse_util.unflatten_dict(weights, sep="/")


def as_plain_arrays(params: PyTree) -> PyTree:
    """A training step's weights as a loaded model has them: stacked, and with the factors merged."""

    def is_by_layer(weight: object) -> bool:
        return isinstance(weight, tuple)

    def stacked(layers: tuple[Any, ...]) -> Any:
        return np.stack(layers) if isinstance(layers[0], np.ndarray) else jnp.stack(layers)

    return merged(jax.tree.map(lambda x: stacked(x) if is_by_layer(x) else x, params, is_leaf=is_by_layer))


def mean(adapters: Sequence[PyTree]) -> PyTree:
    """The adapter whose model is the mean of these adapters' models. Its rank is the sum of theirs.

    The mean of the products A B is not the product of the means, so the factors are put side by side.
    """

    def mean_of(path: tuple[jax.tree_util.DictKey, ...], *arrays: np.ndarray) -> np.ndarray:
        if path[-1].key == FACTORS[0]:
            return np.concatenate(arrays, axis=-1)
        if path[-1].key == FACTORS[1]:
            return np.concatenate(arrays, axis=-2) / len(arrays)
        return np.mean(arrays, axis=0, dtype=np.float64).astype(np.float32)

    return jax.tree.map_with_path(mean_of, *adapters)
