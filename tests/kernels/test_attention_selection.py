import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from tests.kernels.attention_reference import ON_CPU, assert_close, jit, random_arrays, reference
from transformer_jax.kernels.attention import (
    api,
    cudnn,
    dense,
    dot_product_attention,
    gpu,
    interpret,
    selection,
    tpu,
    verified_choice,
)
from transformer_jax.kernels.attention.verify import output_and_gradients

USUAL = {"dtype": jnp.bfloat16, "head_dim": 64, "length": 32, "dropout": False, "dense_bias": False}
H100, A100, T4 = ("NVIDIA H100 80GB HBM3", 9.0), ("NVIDIA A100-SXM4-40GB", 8.0), ("Tesla T4", 7.5)
V5E, V3, CPU = ("TPU v5 lite", 0), ("TPU v3", 0), ("cpu", 0)
HOPPER_KERNEL = "cudnn" if gpu.unsupported(jnp.bfloat16, 64) else "pallas"  # older JAX cannot build it

cpu_only = pytest.mark.skipif(not ON_CPU, reason="stands in for an accelerator")


def choose_implementation(name, *, dtype, head_dim, length, dropout, dense_bias):
    return selection.choose(name, selection.Needs(dtype, head_dim, head_dim, length, length, dropout, bias=dense_bias))


@contextlib.contextmanager
def pretend(kind, capability):
    platform = "gpu" if capability else "tpu" if "TPU" in kind else "cpu"
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh), mock.patch.object(cudnn, "compute_capability", lambda: capability):
        yield


@pytest.mark.parametrize(
    ("device", "changes", "name", "reason"),
    [
        (CPU, {}, "xla", "need a GPU or a TPU"),
        (H100, {}, HOPPER_KERNEL, "GPU kernel"),
        (H100, {"length": 8192}, HOPPER_KERNEL, "GPU kernel"),
        (H100, {"dtype": jnp.float32}, "xla", "not float32"),
        (H100, {"head_dim": 256}, "xla", "not 256"),
        (A100, {}, "cudnn", "need a Hopper GPU"),
        (A100, {"dropout": True}, "xla", "dropout"),
        (A100, {"length": 33}, "xla", "even ones"),
        (A100, {"length": 32768}, "xla", "too large a mask"),
        (T4, {}, "xla", "from Ampere on"),
        (V5E, {"dropout": True, "dtype": jnp.float32}, "pallas", "TPU v5 lite"),
        (V5E, {"dense_bias": True}, "xla", "dense bias"),
        (V3, {}, "xla", "from v4 on"),
    ],
)
def test_auto_chooses_and_says_why(device, changes, name, reason):
    with pretend(*device):
        choice = choose_implementation("auto", **USUAL | changes)
    assert choice.name == name
    assert reason in choice.reason


def test_long_unsegmented_rows_take_cudnn_on_hopper():
    with pretend(*H100):
        for length, name in ((1024, HOPPER_KERNEL), (4096, "cudnn")):
            assert (
                selection.choose("auto", selection.Needs(jnp.bfloat16, 64, 64, length, length, plain=True)).name == name
            )


@pytest.mark.parametrize(
    ("device", "name", "changes", "reason"),
    [
        (CPU, "pallas", {}, "not cpu"),
        (CPU, "cudnn", {}, "needs an NVIDIA GPU"),
        (V5E, "pallas", {"dtype": jnp.float16}, "not float16"),
        (A100, "cudnn", {"head_dim": 20}, "multiples of 8"),
    ],
)
def test_asking_for_what_cannot_run_says_why(device, name, changes, reason):
    with pretend(*device), pytest.raises(ValueError, match=f"'{name}' cannot run: .*{reason}"):
        choose_implementation(name, **USUAL | changes)


def test_only_known_kernels_are_interpreted():
    with pytest.raises(ValueError, match="'gpu' or 'tpu'"), interpret("cpu"):
        pass


@pytest.mark.skipif(ON_CPU, reason="needs an accelerator")
@pytest.mark.parametrize("dropout", [False, True])
def test_this_accelerator_passes_verification(dropout):
    needs = USUAL | {"length": 1024, "dropout": dropout}
    choice = verified_choice("auto", **needs)
    assert choice.name == choose_implementation("auto", **needs).name, choice.reason


def forgets_the_key_gradient(q, k, v, ranges, seeds, **options):
    return dense.attend(q, jax.lax.stop_gradient(k), v, ranges.keys, seeds, None, None, **options)


def gives_nan(q, *_, **__):
    return q * jnp.nan


def does_not_compile(*_, **__):
    raise NotImplementedError("no such layout")


@cpu_only
@pytest.mark.parametrize(
    ("kernel", "name", "reason"),
    [
        (tpu.attend, "pallas", "matches the XLA path"),
        (forgets_the_key_gradient, "xla", "differs from the XLA path"),
        (gives_nan, "xla", "relative error nan"),
        (does_not_compile, "xla", "NotImplementedError: no such layout"),
    ],
)
def test_verification_leaves_a_faulty_kernel(kernel, name, reason):
    uncached = mock.patch.object(api, "_attend", api._attend.__wrapped__)  # or jit would remember the last kernel
    with interpret("tpu"), mock.patch.object(tpu, "attend", kernel), uncached:
        choice = verified_choice("auto", **USUAL | {"dropout": True})
    assert choice.name == name
    assert reason in choice.reason


@cpu_only
@pytest.mark.parametrize(
    ("keys", "options", "masked"),
    [
        (8, {"causal": True}, False),
        (12, {"causal": True}, True),
        (8, {"segment_ids": np.array([[1, 1, 1, 2, 2, 2, 0, 0]]), "mask": np.arange(8) != 1}, True),
    ],
)
def test_what_cudnn_is_asked_for_with_jaxs_plain_attention_in_its_place(keys, options, masked):
    arrays, real, calls = random_arrays(1, 8, keys, 2, 1, dim=8, dtype="bfloat16"), jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation, **options):
        calls.append((implementation, "mask" in options))
        return real(*arrays, **options)

    attend = functools.partial(dot_product_attention, implementation="cudnn", **options)
    with (
        mock.patch.object(cudnn, "compute_capability", lambda: 8.0),
        mock.patch("jax.nn.dot_product_attention", stand_in),
    ):
        got = jit(functools.partial(output_and_gradients, attend))(*arrays)
    assert calls == [("cudnn", masked)]
    assert_close(got, reference(*arrays, **options))
