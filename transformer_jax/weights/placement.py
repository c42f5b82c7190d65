"""Moving weights from their files, or from the host's memory, to the shards that this host's devices hold."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.weights import lazy
from transformer_jax.weights.lazy import HostArray, LazyArray
from transformer_jax.weights.padding import Padded, is_padded, padded_like, unpadded
from transformer_jax.weights.partitioning import device_layout, shardings_of

Bounds = tuple[tuple[int, int], ...]  # where a shard starts and ends along each axis


def place(weights: PyTree, layout: PyTree) -> PyTree:
    """The weights on the devices, in the types, shardings and padding of a `partitioning.device_layout`.

    Besides one tensor, the host holds only its own shards of one weight at a time.
    """

    def place_one(like: Any, weight: HostArray) -> Any:
        if is_padded(like):
            return Padded(_by_tensor(weight, like.array), like.shape)
        if isinstance(weight, LazyArray):
            return _by_tensor(weight, like)
        array = np.asarray(weight)
        return jax.make_array_from_callback(like.shape, like.sharding, lambda at: np.asarray(array[at], like.dtype))

    def place_and_wait(like: Any, weight: HostArray) -> Any:
        return jax.block_until_ready(place_one(like, weight))  # or the host's buffers would queue up

    return jax.tree.map(place_and_wait, layout, weights, is_leaf=is_padded)


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def computed(function: Callable[..., PyTree], mesh: Mesh, weights: PyTree, settings: tuple[Any, ...] = ()) -> PyTree:
    """`function(weights, *settings)` for weights on the mesh. Each device gets only its part of the new ones."""
    result = function(unpadded(weights), *settings)
    layout = device_layout(result, mesh)
    return jax.lax.with_sharding_constraint(padded_like(result, layout), shardings_of(layout))


def _by_tensor(weight: HostArray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Reads each tensor once, and copies its parts into the shards. What lies beyond the weight stays zero."""

    def bounds_of(slices: Any) -> Bounds:
        return tuple(part.indices(size)[:2] for part, size in zip(slices, like.shape, strict=True))

    own_bounds = set(map(bounds_of, like.sharding.addressable_devices_indices_map(like.shape).values()))
    shards = {bounds: np.zeros(like.sharding.shard_shape(like.shape), like.dtype) for bounds in own_bounds}
    for index, tensor in lazy.tensors(weight):
        for bounds, shard in shards.items():
            outer = list(zip(index, bounds, strict=False))
            if all(start <= number < end for number, (start, end) in outer):
                part = tensor[tuple(slice(start, end) for start, end in bounds[len(index) :])]
                in_shard: Any = (*(number - start for number, (start, _) in outer), *map(slice, part.shape))
                shard[in_shard] = part
    return jax.make_array_from_callback(like.shape, like.sharding, lambda slices: shards[bounds_of(slices)])
