"""Arrays that are padded with zeros, so that `mesh.fsdp` can split them over any number of devices.

JAX splits the arguments and results of a program only into equal parts, while inside a program the last part may be
shorter. So a width of 4,096 lies on 48 devices as 48 x 86 = 4,128, and a program first cuts the padding off. That
moves no data, and all its arithmetic sees the true shapes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """An array of the given `shape`, which lies at the start of a larger one."""

    array: Any  # or in a tree that mirrors the arrays, what stands for one, such as its sharding
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def is_padded(node: object) -> bool:
    return isinstance(node, Padded)


def unpadded(tree: PyTree) -> PyTree:
    """The arrays in their true shapes. Call it under `jit`, or else each device gets the padded ones whole."""

    def cut(node: Any) -> Any:
        return node.array[tuple(map(slice, node.shape))] if is_padded(node) else node

    return jax.tree.map(cut, tree, is_leaf=is_padded)


def padded_like(tree: PyTree, like: PyTree) -> PyTree:
    """The inverse of `unpadded`. `like` has the padded shapes."""

    def pad(target: Any, array: Any) -> Any:
        if not is_padded(target):
            return array
        widths = [(0, padded - size) for padded, size in zip(target.array.shape, target.shape, strict=True)]
        return Padded(jnp.pad(array, widths), target.shape)

    return jax.tree.map(pad, like, tree, is_leaf=is_padded)


def unwrapped(tree: PyTree) -> PyTree:
    """The tree with the content of each `Padded` in its place."""
    return jax.tree.map(lambda node: node.array if is_padded(node) else node, tree, is_leaf=is_padded)
