"""Keeping a pretrained translator's start vector at zero while it is fine-tuned.

Marian's decoder starts from a zero vector, which transformers stores as the embedding of `<pad>`. Training would move
that row like any other, but CTranslate2 drops it and starts from zero, so it would translate with another model.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

EMBEDDING = "embedding/tokens"


def keeping_zero_row(
    optimizer: optax.GradientTransformationExtraArgs, row: int
) -> optax.GradientTransformationExtraArgs:
    """The optimizer, with the same state, that leaves one row of the embedding alone if that row is all zero."""

    def masked(path: jax.tree_util.KeyPath, update: Array, weight: Array) -> Array:
        if jax.tree_util.keystr(path, simple=True, separator="/") != EMBEDDING:
            return update
        is_held = (jnp.arange(len(weight)) == row) & ~weight.any(axis=-1)
        return jnp.where(is_held[:, None], 0, update)

    def update(gradients: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        updates, state = optimizer.update(gradients, state, params, **extra)
        return jax.tree.map_with_path(masked, updates, params), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)  # type: ignore[arg-type]
