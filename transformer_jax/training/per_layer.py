"""A user's optimizer gets one array for each layer, as Optax's rules go by an array's rank or by its norm."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import PyTree


def per_layer(optimizer: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """An optimizer for stacked parameters, which shows `optimizer` each `layers` as `layers_0`, `layers_1`, ..."""

    def update(gradients: PyTree, state: PyTree, params: PyTree, *, value: Any, grad: PyTree, value_fn: Any) -> Any:
        updates, state = optimizer.update(
            _unstacked(gradients),
            state,
            _unstacked(params),
            value=value,
            grad=_unstacked(grad),
            value_fn=lambda unstacked: value_fn(_stacked(unstacked, like=params)),
        )
        return _stacked(updates, like=params), state

    return optax.GradientTransformationExtraArgs(lambda params: optimizer.init(_unstacked(params)), update)  # type: ignore[arg-type]


def _layer_count(name: str, tree: PyTree) -> int:
    """The number of layers if this is a stack, and 0 for anything else that a user may have called "layers"."""
    if name != "layers" or not isinstance(tree, dict):
        return 0
    arrays = traverse_util.flatten_dict(tree)
    kernels_are_stacked = all(array.ndim >= 3 for path, array in arrays.items() if path[-1] == "kernel")
    has_layer_axis = kernels_are_stacked and any(array.ndim >= 2 for array in arrays.values())
    lengths = {array.shape[:1] for array in arrays.values()}
    return lengths.pop()[0] if has_layer_axis and len(lengths) == 1 else 0


def _unstacked(tree: PyTree) -> PyTree:
    if not isinstance(tree, dict):
        return tree
    result: dict[str, PyTree] = {}
    for name, child in tree.items():
        if count := _layer_count(name, child):
            result |= {f"{name}_{i}": jax.tree.map(lambda x, i=i: x[i], child) for i in range(count)}
        else:
            result[name] = _unstacked(child)
    return result


def _stacked(tree: PyTree, like: PyTree) -> PyTree:
    if not isinstance(like, dict):
        return tree
    result: dict[str, PyTree] = {}
    for name, child in like.items():
        if count := _layer_count(name, child):
            layers = [tree[f"{name}_{i}"] for i in range(count)]
            result[name] = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)
        else:
            result[name] = _stacked(tree[name], child)
    return result
