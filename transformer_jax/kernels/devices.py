"""Which device the code being traced is for, and so which Pallas kernels suit it."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import jax

interpreting = jax.make_user_context(None)  # "gpu" or "tpu" inside `interpret`; unlike a global, in jit's cache key

CPU_INFO = Path("/proc/cpuinfo")

# Merging the q, k and v matmuls costs a GPU more in slices and concatenations than it saves, and only cuBLAS
# adds a bias as part of its matmul.
GPU_STEP_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0, "xla_gpu_enable_triton_gemm": False}


def target() -> Any:
    """The device that the code being traced is for. A mesh may name one that this host does not have."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def kernel_name() -> str | None:
    """The name of the Pallas kernels that suit the target: "gpu", "tpu" or None."""
    if interpreting.value:
        return interpreting.value
    chip = target().device_kind
    if re.search(r"\bG?H(100|200|800|20)\b", chip):
        return "gpu"
    return "tpu" if re.match(r"TPU(?! v[23])", chip) else None


def compute_capability() -> float:
    """The compute capability of this host's NVIDIA GPU, or 0 without one."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version.lower() else 0.0


def prefers_bfloat16() -> bool:
    """Whether this is an accelerator that multiplies in bfloat16. Before Ampere, XLA converts to float32 and back."""
    return jax.default_backend() != "cpu" and not 0 < compute_capability() < 8


def multiplies_in_bfloat16() -> bool:
    """Whether this is such an accelerator, or a CPU with AVX-512 BF16. Only Linux tells of the latter."""
    return _cpu_has_bfloat16() if jax.default_backend() == "cpu" else prefers_bfloat16()


@functools.cache
def _cpu_has_bfloat16() -> bool:
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text().split()


def compiler_options() -> dict[str, Any]:
    """XLA's options for a training step: on a GPU, those of ours that this XLA knows and the user has not set."""
    if jax.default_backend() != "gpu":
        return {}
    user_flags = os.environ.get("XLA_FLAGS", "")
    unset = {name: value for name, value in GPU_STEP_OPTIONS.items() if name not in user_flags}
    return {name: value for name, value in unset.items() if _is_known(name, value)}


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:  # XLA drops options without notice
        return False
    return True
