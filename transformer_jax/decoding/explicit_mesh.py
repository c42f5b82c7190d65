"""Decoding on a mesh with Explicit axes, where a model's rows may be split over devices.

Such a mesh would need a sharding for each gather and loop of a search. So the search keeps its own arrays whole on
every device, and only the model's cache stays split. On any other mesh, nothing here does anything.
"""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from transformer_jax.decoding.loop import Step
from transformer_jax.parallel.sharding import mesh_of


def whole(x: Array) -> Array:
    """The array, whole on every device."""
    mesh = mesh_of(x)
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else x


def with_whole_logits(step: Step) -> Step:
    """The model's step, with its logits whole on every device."""

    def wrapped(tokens: Array, cache: PyTree) -> Any:
        logits, cache = step(tokens, cache)
        return whole(logits), cache

    return wrapped
