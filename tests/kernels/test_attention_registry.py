import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from tests.kernels.attention_reference import call
from transformer_jax.kernels.attention import (
    cudnn,
    gpu,
    interpret,
    registry,
)
from transformer_jax.kernels.attention.ranges import Pattern

PACKED = {"pattern": Pattern(causal=True, segments="self")}
H100, A100, T4 = ("NVIDIA H100 80GB HBM3", 9.0), ("NVIDIA A100-SXM4-40GB", 8.0), ("Tesla T4", 7.5)
V5E, V3, CPU = ("TPU v5 lite", 0), ("TPU v3", 0), ("cpu", 0)
HOPPER_KERNEL = [] if gpu.unsupported(call()) else ["pallas"]  # older JAX cannot build it


@contextlib.contextmanager
def pretend(kind, capability):
    platform = "gpu" if capability else "tpu" if "TPU" in kind else "cpu"
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh), mock.patch.object(cudnn, "compute_capability", lambda: capability):
        yield


@pytest.mark.parametrize(
    ("device", "changes", "names"),
    [
        (CPU, {}, []),
        (H100, {}, [*HOPPER_KERNEL, "cudnn"]),
        (H100, {"length": 8192}, [*HOPPER_KERNEL, "cudnn"]),
        (H100, {"length": 1024, "pattern": Pattern(causal=True)}, [*HOPPER_KERNEL, "cudnn"]),
        (H100, {"length": 4096, "pattern": Pattern(causal=True)}, ["cudnn", *HOPPER_KERNEL]),
        (H100, {"dtype": jnp.float32}, []),
        (H100, {"dim": 512}, []),
        (H100, {"mask": True}, []),
        (A100, {}, ["cudnn"]),
        (A100, {"dropout_rate": 0.1}, []),
        (T4, {}, []),
        (V5E, {}, ["pallas", "splash"]),
        (V5E, {"dropout_rate": 0.1, "dtype": jnp.float32}, ["pallas"]),
        (V5E, {"pattern": Pattern(irregular=True)}, ["pallas"]),
        (V5E, {"bias": True}, []),
        (V3, {}, []),
    ],
)
def test_the_candidates_of_auto_come_in_the_likeliest_order(device, changes, names):
    with pretend(*device):
        found = registry.candidates("auto", call(**PACKED | changes))
    assert list(dict.fromkeys(kernel.implementation for kernel in found)) == [*names, "xla"]
    assert len(set(map(str, found))) == len(found)


@pytest.mark.parametrize(
    ("device", "name", "changes", "reason"),
    [
        (CPU, "pallas", {}, "not cpu"),
        (CPU, "cudnn", {}, "needs an NVIDIA GPU"),
        (CPU, "splash", {}, "needs a TPU"),
        (V5E, "pallas", {"dtype": jnp.float16}, "not float16"),
        (V5E, "splash", {"dropout_rate": 0.1}, "no dropout"),
        (A100, "cudnn", {"dim": 20}, "multiples of 8"),
    ],
)
def test_asking_for_what_cannot_run_says_why(device, name, changes, reason):
    with pretend(*device), pytest.raises(ValueError, match=f"'{name}' cannot run: .*{reason}"):
        registry.candidates(name, call(**PACKED | changes))


def test_only_known_kernels_are_interpreted():
    with pytest.raises(ValueError, match="'gpu' or 'tpu'"), interpret("cpu"):
        pass
