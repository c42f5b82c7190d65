"""Times each attention implementation that this machine can run, and checks it against a float32 reference."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.errors import DeviceLostError, InputError
from transformer_jax.kernels.attention import dot_product_attention, key_ranges, registry
from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.ranges import Pattern
from transformer_jax.kernels.attention.verify import output_and_gradients
from transformer_jax.kernels.devices import prefers_bfloat16
from transformer_jax.kernels.tuning import Rows, Tuner
from transformer_jax.kernels.tuning.trials import relative_error
from transformer_jax.timing import median_ms
from transformer_jax.tools.workloads import ATTENTION, AttentionCase, teraflops

# A function of q, k, v and a description of the mask, and that description, which is made once outside the timing.
Candidate = tuple[Callable[..., Array], Any]

MOST_DENSE_SCORES = 2**29  # 2 GiB in float32, and the backward pass holds several copies
FIGURES = ("kernel", "ms", "tflops", "memory_mib", "error")


def run(cases: Iterable[str] | Mapping[str, AttentionCase] | None = None) -> list[dict[str, Any]]:
    """Returns a row for each case and implementation. `cases` are names in `workloads.ATTENTION`, or your own by name.

    A row holds `case`, `implementation`, `shape`, `dtype`, `device` and what `measure` returns. If an implementation
    fails, its figures are None and `note` says why. On a CPU the named cases are scaled down, and `case` says so.
    """
    cases = cases if isinstance(cases, Mapping) else named_cases(cases or ATTENTION)
    rows = []
    for name, case in cases.items():
        about = {"shape": list(case.shape), "dtype": input_dtype(), "device": jax.devices()[0].device_kind}
        for implementation in implementations(case):
            try:
                figures = measure(case, candidate(implementation, case)) | {"note": ""}
            except DeviceLostError:
                raise
            except Exception as error:  # out of memory, or a compiler's refusal: the other rows still count
                figures = dict.fromkeys(FIGURES)
                figures["note"] = f"{type(error).__name__}: {str(error)[:200]}"
            rows.append({"case": name, "implementation": implementation, **about, **figures})
    return rows


def named_cases(names: Iterable[str]) -> dict[str, AttentionCase]:
    """Returns those cases of `workloads.ATTENTION`, scaled down on a CPU."""
    names = list(names)
    if unknown := [name for name in names if name not in ATTENTION]:
        raise InputError(f"there is no attention case {unknown[0]!r}: choose from {', '.join(ATTENTION)}")
    if on_cpu():
        return {f"{name} (scaled down)": ATTENTION[name].scaled_down() for name in names}
    return {name: ATTENTION[name] for name in names}


def call_of(case: AttentionCase) -> Call:
    """Returns the case as the kernels see it on this machine."""
    segments = case.segments()
    return Call(
        input_dtype(),
        case.batch,
        queries=case.length,
        keys=case.length,
        heads=case.heads,
        kv_heads=case.heads,
        head_dim=case.head_dim,
        value_dim=case.head_dim,
        pattern=Pattern(case.causal, case.window, "none" if segments is None else "self"),
        most_segments=None if segments is None else int(segments.max()),
    )


def fits_densely(case: AttentionCase) -> bool:
    return case.batch * case.heads * case.length**2 <= MOST_DENSE_SCORES


def implementations(case: AttentionCase) -> list[str]:
    """Returns those that can run the case here, and "dense" (JAX's plain attention) if it fits."""
    names = [name for name in (*registry.FUSED, "xla") if not registry.unsupported(name, call_of(case))]
    return [*names, "dense"] if fits_densely(case) else names


def candidate(implementation: str, case: AttentionCase) -> Candidate:
    """Sets an implementation up for a case."""
    segments = case.segments()
    ids = None if segments is None else jnp.asarray(segments)
    if implementation == "dense":
        return functools.partial(jax_attention, case), ids
    attend = functools.partial(dot_product_attention, implementation=implementation)
    if ids is None:
        return lambda q, k, v, _: attend(q, k, v, causal=case.causal, window=case.window), None
    ranges = key_ranges(case.batch, case.length, case.length, causal=case.causal, window=case.window, segment_ids=ids)
    return lambda q, k, v, ranges: attend(q, k, v, ranges=ranges), ranges


def measure(case: AttentionCase, contender: Candidate, check: bool = True) -> dict[str, Any]:
    """Times the forward and backward pass, and returns `FIGURES`.

    `tflops` counts visible pairs only, `memory_mib` includes the inputs and results, and `error` is relative.
    An implementation with several variants runs at its fastest, which `kernel` names.
    """
    attend, mask = contender
    keys = jax.random.split(jax.random.key(0), 4)  # for q, k, v and the output's gradient
    arrays = [jax.random.normal(key, case.shape, input_dtype()) for key in keys]

    def forward_and_backward(arrays: list[Array], mask: Any) -> tuple[Array, ...]:
        return output_and_gradients(lambda q, k, v: attend(q, k, v, mask), *arrays)

    ids = case.segments()
    tuner = Tuner(gradients=True, rows=None if ids is None else Rows(ids, ids, int(ids.max())))
    compiled = tuner.traced(lambda: jax.jit(forward_and_backward).trace(arrays, mask)).lower().compile()
    ms = median_ms(lambda: compiled(arrays, mask))
    return {
        "kernel": ", ".join(tuner.kernels("attention")) or None,
        "ms": ms,
        "tflops": teraflops(case, ms),
        "memory_mib": _memory_mib(compiled),
        "error": _error(case, arrays, compiled(arrays, mask)) if check else None,
    }


def _memory_mib(compiled: jax.stages.Compiled) -> float | None:
    memory = compiled.memory_analysis()
    if memory is None:
        return None
    return (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 2**20


def jax_attention(
    case: AttentionCase, q: Array, k: Array, v: Array, ids: Array | None, implementation: Any = "xla"
) -> Array:
    """Calls `jax.nn.dot_product_attention`, with segments as a dense mask."""
    mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=case.causal, local_window_size=_reach(case), implementation=implementation
    )


def _error(case: AttentionCase, arrays: Sequence[Array], results: Sequence[Array]) -> float:
    """Returns the relative error of the last row's last head. A dense reference for all of them might not fit."""
    inputs = [x[-1:, :, -1:].astype(jnp.float32) for x in arrays]
    outputs = [x[-1:, :, -1:].astype(jnp.float32) for x in results]
    segments = case.segments()
    ids = None if segments is None else segments[-1:]
    with jax.default_matmul_precision("highest"):
        return relative_error(outputs, _reference(case, inputs, ids))


@functools.partial(jax.jit, static_argnums=0)
def _reference(case: AttentionCase, arrays: Sequence[Array], ids: Array | None) -> tuple[Array, ...]:
    return output_and_gradients(functools.partial(jax_attention, case), *arrays, ids=ids)


def _reach(case: AttentionCase) -> tuple[int, int] | None:
    """Returns the window as JAX states it: how far a query sees to the left and to the right."""
    if case.window is None:
        return None
    reach = case.window - 1
    return reach, 0 if case.causal else reach


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def input_dtype() -> str:
    """Returns the dtype that a model would compute in on this machine."""
    return "bfloat16" if prefers_bfloat16() else "float32"
