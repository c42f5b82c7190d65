"""The device mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from transformer_jax.errors import InputError

AXES = ("data", "fsdp", "context", "tensor")  # the last ones talk most, so they get the nearest devices


def make_mesh(
    data: int = -1, fsdp: int = 1, context: int = 1, tensor: int = 1, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh over all devices. One axis may be -1, which takes the devices that the others leave."""
    devices = jax.devices() if devices is None else devices
    sizes = dict(zip(AXES, (data, fsdp, context, tensor), strict=True))
    fixed = math.prod(size for size in sizes.values() if size != -1)
    shape = [len(devices) // fixed if size == -1 else size for size in sizes.values()]
    if math.prod(shape) != len(devices):
        asked = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size != 1) or "a mesh of 1"
        split = fsdp * context * tensor
        fix = "mesh.data=-1" if split > 0 and len(devices) % split == 0 else "mesh.data=-1 with the other axes at 1"
        raise InputError(f"{asked} does not fit {len(devices)} device(s): the axes must multiply to that. Try {fix}.")
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices > 1 and shape[0] % slices == 0:
        grid = mesh_utils.create_hybrid_device_mesh([shape[0] // slices, *shape[1:]], [slices, 1, 1, 1], devices)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))
