"""The implementations of attention, and which of them can serve a call on the target device."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.kernels.attention.call import Call, Kernel
from transformer_jax.kernels.attention.ranges import Pattern
from transformer_jax.kernels.devices import interpreting, kernel_name, target

FUSED = ("pallas", "cudnn", "splash")
IMPLEMENTATIONS = ("auto", *FUSED, "xla")
XLA = Kernel("xla")

CUDNN_OVERTAKES = 4096  # on an H100, cuDNN was the faster on unsegmented rows from this length on


def candidates(requested: str, call: Call) -> list[Kernel]:
    """The kernels that can serve a call, with the best guess first.

    Raises:
        InputError: If an implementation is requested by name but cannot run. The message says why.
    """
    if requested not in IMPLEMENTATIONS:
        raise InputError(f"the attention implementation must be one of {', '.join(IMPLEMENTATIONS)}, not {requested!r}")
    if requested != "auto":
        if reason := unsupported(requested, call):
            raise InputError(f"attention implementation {requested!r} cannot run: {reason}")
        return _kernels_of(requested, call)
    if call.mask or (target().platform == "cpu" and not interpreting.value):
        return [XLA]
    names = [name for name in FUSED if not unsupported(name, call)]
    at_most_causal = call.pattern in (Pattern(), Pattern(causal=True))
    if "cudnn" in names and at_most_causal and call.keys >= CUDNN_OVERTAKES:
        names.remove("cudnn")
        names.insert(0, "cudnn")
    return [kernel for name in (*names, "xla") for kernel in _kernels_of(name, call)]


def _kernels_of(implementation: str, call: Call) -> list[Kernel]:
    if implementation == "xla":
        return [XLA]
    return [Kernel(implementation, variant) for variant in module(implementation).variants(call)]


def unsupported(implementation: str, call: Call) -> str | None:
    """The reason why an implementation cannot serve a call, or None if it can."""
    if implementation == "xla":
        return None
    if call.bias:
        return "only the XLA path takes a dense bias"
    if call.value_dim != call.head_dim:
        return "only the XLA path takes values of another head size than the keys"
    if implementation != "cudnn" and call.mask:
        return "the Pallas kernels take ranges (causal, window, segment_ids, prefix_lengths), not a dense mask"
    if implementation == "pallas" and kernel_name() is None:
        return f"the Pallas kernels need a Hopper GPU or a TPU from v4 on, not {target().device_kind}"
    return module(implementation).unsupported(call)


def module(implementation: str) -> ModuleType:
    """The module of a fused implementation. It loads on first use, because Pallas is slow to import.

    Each has `unsupported(call)`, `variants(call)` and `attend`.
    """
    name = kernel_name() if implementation == "pallas" else implementation
    if name == "gpu" and interpreting.value == "gpu":
        name = "gpu.interpreter"
    return importlib.import_module(f"{__package__}.{name}")


@contextlib.contextmanager
def interpret(name: str, **options: Any) -> Iterator[None]:
    """Runs the "gpu" or the "tpu" kernel in its CPU interpreter wherever "pallas" or "auto" is asked for.

    "gpu" covers the row kernels too, and "tpu" covers Splash.
    Both work on meshes and under `jax.checkpoint`. The GPU interpreter always looks for races.
    `interpret("tpu", detect_races=True)` takes a slower interpreter that does too, but not under `jax.checkpoint`.
    """
    if name not in ("gpu", "tpu"):
        raise ValueError(f"the kernel to interpret is 'gpu' or 'tpu', not {name!r}")
    with interpreting(name), module("pallas").interpreted(**options):
        yield
