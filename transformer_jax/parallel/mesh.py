"""The device mesh."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from transformer_jax.errors import InputError

AXES = ("data", "fsdp", "expert", "context", "tensor")  # the last ones talk most, so they get the nearest devices


def make_mesh(
    data: int = -1,
    fsdp: int = 1,
    context: int = 1,
    tensor: int = 1,
    devices: Sequence[Any] | None = None,
    expert: int = 1,
) -> Mesh:
    """A mesh over all devices. One axis may be -1, which takes the devices that the others leave."""
    devices = jax.devices() if devices is None else devices
    sizes = {"data": data, "fsdp": fsdp, "expert": expert, "context": context, "tensor": tensor}
    shape = _mesh_shape(sizes, len(devices))
    grid = _device_grid(shape, devices)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _device_grid(shape: list[int], devices: Sequence[Any]) -> np.ndarray:
    """The devices in that shape. The slow network between TPU slices, or GPU nodes, goes to the first axes."""
    slice_sizes = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slice_sizes) == 1 or len(set(slice_sizes.values())) > 1:  # only GPU nodes can differ in size
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)

    slices_left = len(slice_sizes)
    across_slices = []
    for size in shape:
        across_slices.append(math.gcd(size, slices_left))
        slices_left //= across_slices[-1]
    within_slice = [size // across for size, across in zip(shape, across_slices, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within_slice, across_slices, devices, allow_split_physical_axes=True)


def _mesh_shape(sizes: dict[str, int], device_count: int) -> list[int]:
    """The sizes with -1 filled in. Refuses those that do not multiply to the number of devices."""
    remaining = device_count // math.prod(size for size in sizes.values() if size != -1)
    shape = [remaining if size == -1 else size for size in sizes.values()]
    if math.prod(shape) == device_count:
        return shape

    asked = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size != 1) or "a mesh of 1"
    model_shards = sizes["fsdp"] * sizes["expert"] * sizes["context"] * sizes["tensor"]
    others_fit = model_shards > 0 and device_count % model_shards == 0
    fix = "mesh.data=-1" if others_fit else "mesh.data=-1 with the other axes at 1"
    raise InputError(f"{asked} does not fit {device_count} device(s): the axes must multiply to that. Try {fix}.")
