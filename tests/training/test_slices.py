"""Meshes over several TPU slices or GPU nodes, on stand-ins for their devices."""

import dataclasses
import itertools

import numpy as np
import pytest

from transformer_jax.parallel.mesh import AXES, make_mesh


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    coords: tuple[int, int, int] = (0, 0, 0)
    device_kind: str = "NVIDIA H100"
    platform: str = "gpu"
    core_on_chip: int = 0
    process_index: int = 0


def tpu_slices(count, kind="TPU v6 lite", shape=(4, 4, 1)):
    places = itertools.product(range(count), itertools.product(*map(range, shape)))
    return [Chip(number, index, coords, kind, "tpu") for number, (index, coords) in enumerate(places)]


def gpu_nodes(*sizes):
    return [Chip(number, int(node)) for number, node in enumerate(np.repeat(range(len(sizes)), sizes))]


@pytest.mark.parametrize(
    ("devices", "sizes", "crossing"),
    [
        (tpu_slices(2), {"tensor": 2}, ["data"]),
        (tpu_slices(2), {"fsdp": 8}, ["data"]),
        (tpu_slices(2, "TPU v5 lite"), {"fsdp": 16, "tensor": 2}, ["fsdp"]),
        (tpu_slices(4, "TPU v4", (2, 2, 4)), {"fsdp": 4, "expert": 2, "tensor": 4}, ["data", "fsdp"]),
        (tpu_slices(3), {"fsdp": 48}, ["fsdp"]),
        (gpu_nodes(8, 8), {"fsdp": 2, "tensor": 8}, ["fsdp"]),
        (gpu_nodes(8, 4), {"tensor": 2}, ["data"]),
    ],
)
def test_only_the_first_axes_cross_the_slow_network(devices, sizes, crossing):
    mesh = make_mesh(**sizes, devices=devices)
    assert sorted(device.id for device in mesh.devices.flat) == list(range(len(devices)))
    assert sizes.items() <= mesh.shape.items()
    slices = np.vectorize(lambda device: device.slice_index)(mesh.devices)
    assert [axis for index, axis in enumerate(AXES) if np.diff(slices, axis=index).any()] == crossing
