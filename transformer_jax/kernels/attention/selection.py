"""Which implementation serves a call, and why."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from jax.typing import DTypeLike

from transformer_jax.errors import InputError
from transformer_jax.kernels.attention import cudnn
from transformer_jax.kernels.devices import interpreting, kernel_name, target

IMPLEMENTATIONS = ("auto", "pallas", "cudnn", "xla")

CUDNN_OVERTAKES = 4096  # on an H100, cuDNN was the faster on unsegmented rows from this length on
LONGEST_CUDNN_MASK = 8192  # cuDNN takes ranges as a dense mask, whose size is quadratic


class Choice(NamedTuple):
    """An `implementation` for `dot_product_attention`, and a phrase for the log that says why."""

    name: str
    reason: str


class Needs(NamedTuple):
    """What a call asks of an implementation."""

    dtype: DTypeLike
    head_dim: int
    value_dim: int
    queries: int
    keys: int
    dropout: bool = False
    mask: bool = False
    bias: bool = False
    plain: bool = False  # nothing is hidden, or only the future of equally long queries and keys


def choose(requested: str, needs: Needs) -> Choice:
    """What serves a call. An implementation that is asked for by name but cannot run raises, and says why."""
    if requested not in IMPLEMENTATIONS:
        raise InputError(f"the attention implementation must be one of {', '.join(IMPLEMENTATIONS)}, not {requested!r}")
    if requested != "auto":
        if why := obstacle(requested, needs):
            raise InputError(f"attention implementation {requested!r} cannot run: {why}")
        return Choice(requested, "asked for by name")

    device = target()
    if needs.mask:
        return Choice("xla", "the mask is dense")
    if device.platform == "cpu" and not interpreting.value:
        return Choice("xla", "the fused kernels need a GPU or a TPU")
    no_pallas, no_cudnn = obstacle("pallas", needs), obstacle("cudnn", needs)
    length = max(needs.queries, needs.keys)
    if not no_cudnn and needs.plain and length >= CUDNN_OVERTAKES:
        return Choice("cudnn", "it is the fastest on long unsegmented rows")
    if not no_pallas:
        where = "in its interpreter" if interpreting.value else f"on {device.device_kind}"
        return Choice("pallas", f"the fused {str(kernel_name()).upper()} kernel, {where}")
    if not no_cudnn and (needs.plain or length <= LONGEST_CUDNN_MASK):
        return Choice("cudnn", no_pallas)
    if device.platform == "gpu":
        return Choice("xla", f"{no_pallas}; {no_cudnn or 'rows this long would need too large a mask for cuDNN'}")
    return Choice("xla", no_pallas)


def obstacle(name: str, needs: Needs) -> str | None:
    """Why an implementation cannot serve a call, or None if it can."""
    if name == "xla":
        return None
    if needs.bias:
        return "only the XLA path takes a dense bias"
    if needs.value_dim != needs.head_dim:
        return "only the XLA path takes values of another head size than the keys"
    if name == "cudnn":
        masked = needs.mask or not needs.plain
        return cudnn.unsupported(needs.dtype, needs.head_dim, (needs.queries, needs.keys), needs.dropout, masked)
    if needs.mask:
        return "the Pallas kernels take ranges (causal, window, segment_ids, prefix_lengths), not a dense mask"
    if (kind := kernel_name()) is None:
        return f"the Pallas kernels need a Hopper GPU or a TPU from v4 on, not {target().device_kind}"
    return kernel(kind).unsupported(needs.dtype, needs.head_dim)


def kernel(name: str) -> ModuleType:
    """The module of a Pallas kernel. It loads on first use, because Pallas is slow to import."""
    return importlib.import_module(f"{__package__}.{'hosted' if name == interpreting.value == 'gpu' else name}")


@contextlib.contextmanager
def interpret(name: str, **options: Any) -> Iterator[None]:
    """Runs the "gpu" or the "tpu" kernel in its CPU interpreter wherever "pallas" or "auto" is asked for.

    "gpu" covers the row kernels too.
    Both work on meshes and under `jax.checkpoint`. The GPU interpreter always looks for races.
    `interpret("tpu", detect_races=True)` takes a slower interpreter that does too, but not under `jax.checkpoint`.
    """
    if name not in ("gpu", "tpu"):
        raise ValueError(f"the kernel to interpret is 'gpu' or 'tpu', not {name!r}")
    with interpreting(name), kernel(name).interpreted(**options):
        yield
