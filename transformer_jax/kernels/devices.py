"""Which device the code being traced is for, and so which Pallas kernels suit it."""

import re
from typing import Any

import jax

interpreting = jax.make_user_context(None)  # "gpu" or "tpu" inside `interpret`; unlike a global, in jit's cache key


def target() -> Any:
    """The device that the code being traced is for. A mesh may name one that this host does not have."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def kernel_name() -> str | None:
    """Which Pallas kernels suit the target: "gpu", "tpu" or None."""
    if interpreting.value:
        return interpreting.value
    kind = target().device_kind
    if re.search(r"\bG?H(100|200|800|20)\b", kind):
        return "gpu"
    return "tpu" if re.match(r"TPU(?! v[23])", kind) else None
