"""Times each attention implementation that this machine can run, and checks it against a float32 reference."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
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
from transformer_jax.tools.workloads import ATTENTION, AttentionCase, attention_flops

# A function of q, k, v and a description of the mask, and that description, which is made once outside the timing.
Candidate = tuple[Callable[..., Array], Any]

MOST_DENSE_SCORES = 2**29  # 2 GiB in float32, and the backward pass holds several copies
PLOT_WINDOW = 256


def run(cases: Iterable[str] | Mapping[str, AttentionCase] | None = None) -> list[dict[str, Any]]:
    """One row for each case and implementation. `cases` are names in `workloads.ATTENTION`, or your own by name.

    A row holds `case`, `implementation`, `shape`, `dtype`, `device` and what `measure` returns. If an implementation
    fails, its figures are None and `note` says why. On a CPU the named cases are scaled down, and `case` says so.
    """
    cases = cases if isinstance(cases, Mapping) else named_cases(cases or ATTENTION)
    rows = []
    for name, case in cases.items():
        about = {"shape": list(case.shape), "dtype": _dtype(), "device": jax.devices()[0].device_kind}
        for implementation in implementations(case):
            try:
                figures = measure(case, candidate(implementation, case)) | {"note": ""}
            except DeviceLostError:
                raise
            except Exception as error:  # out of memory, or a compiler's refusal: the other rows still count
                figures = dict.fromkeys(("kernel", "ms", "tflops", "memory_mib", "error"))
                figures["note"] = f"{type(error).__name__}: {str(error)[:200]}"
            rows.append({"case": name, "implementation": implementation, **about, **figures})
    return rows


def named_cases(names: Iterable[str]) -> dict[str, AttentionCase]:
    """Those of `workloads.ATTENTION`, scaled down on a CPU."""
    names = list(names)
    if unknown := [name for name in names if name not in ATTENTION]:
        raise InputError(f"there is no attention case {unknown[0]!r}: choose from {', '.join(ATTENTION)}")
    if on_cpu():
        return {f"{name} (scaled down)": ATTENTION[name].scaled_down() for name in names}
    return {name: ATTENTION[name] for name in names}


def call_of(case: AttentionCase) -> Call:
    """The case as the kernels see it on this machine."""
    segments = case.segments()
    return Call(
        _dtype(),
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
    """Those that can run the case here, and "dense" (JAX's plain attention) if it fits."""
    names = [name for name in (*registry.FUSED, "xla") if not registry.unsupported(name, call_of(case))]
    return [*names, "dense"] if fits_densely(case) else names


def candidate(implementation: str, case: AttentionCase) -> Candidate:
    """An implementation, set up for a case."""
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
    """Forward plus backward: `ms`, useful `tflops`, `memory_mib` with inputs and results, and the relative `error`.

    An implementation with several variants runs at its fastest, which `kernel` names.
    """
    attend, mask = contender
    arrays = [jax.random.normal(key, case.shape, _dtype()) for key in jax.random.split(jax.random.key(0), 4)]

    def both(arrays: list[Array], mask: Any) -> tuple[Array, ...]:
        return output_and_gradients(lambda q, k, v: attend(q, k, v, mask), *arrays)

    ids = case.segments()
    tuner = Tuner(gradients=True, rows=None if ids is None else Rows(ids, ids, int(ids.max())))
    compiled = tuner.traced(lambda: jax.jit(both).trace(arrays, mask)).lower().compile()
    ms, used = median_ms(lambda: compiled(arrays, mask)), compiled.memory_analysis()
    memory = used and (used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes) / 2**20
    error = _error(case, arrays, compiled(arrays, mask)) if check else None
    kernel = ", ".join(tuner.kernels("attention")) or None
    tflops = 3.5 * attention_flops(case) / ms / 1e9
    return {"kernel": kernel, "ms": ms, "tflops": tflops, "memory_mib": memory, "error": error}


def jax_attention(
    case: AttentionCase, q: Array, k: Array, v: Array, ids: Array | None, implementation: Any = "xla"
) -> Array:
    """`jax.nn.dot_product_attention`, with segments as a dense mask."""
    mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=case.causal, local_window_size=_reach(case), implementation=implementation
    )


def plot(path: str | os.PathLike[str], lengths: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """Draws time and memory against length for dense, fused and windowed causal attention, and returns the points."""
    from matplotlib.figure import Figure

    figure, path = Figure(figsize=(10, 4), layout="constrained"), Path(path)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"cannot draw to {path}: give it an image extension such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise InputError(f"cannot draw to {path}: there is no folder {path.parent}")
    heads, usual = (2, (512, 1024, 2048, 4096)) if on_cpu() else (8, (1024, 2048, 4096, 8192, 16384, 32768))
    curves = {"dense": ("dense", None), "fused": ("auto", None), f"window of {PLOT_WINDOW}": ("auto", PLOT_WINDOW)}
    points = []
    for length in lengths or usual:
        for curve, (implementation, window) in curves.items():
            case = AttentionCase(1, length, heads, 64, causal=True, window=window)
            if implementation == "auto" or implementation in implementations(case):
                points.append(
                    {"curve": curve, "length": length} | measure(case, candidate(implementation, case), False)
                )

    for axes, (key, label) in zip(
        figure.subplots(1, 2), {"ms": "time (ms)", "memory_mib": "memory (MiB)"}.items(), strict=True
    ):
        for curve, style in zip(curves, ("o-", "s-", ".--"), strict=True):
            line = [point for point in points if point["curve"] == curve]
            axes.loglog([point["length"] for point in line], [point[key] for point in line], style, label=curve)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="length (tokens)", ylabel=label)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
        axes.legend()
    device = jax.devices()[0].device_kind
    figure.suptitle(f"Causal attention, forward and backward: {heads} heads of 64, {_dtype()}, {device}")
    figure.savefig(path)
    return points


def _error(case: AttentionCase, arrays: Sequence[Array], results: Sequence[Array]) -> float:
    """The relative error of the last row's last head. A dense reference for all of them might not fit."""
    arrays, results = ([x[-1:, :, -1:].astype(jnp.float32) for x in xs] for xs in (arrays, results))
    segments = case.segments()
    with jax.default_matmul_precision("highest"):
        return relative_error(results, _reference(case, arrays, None if segments is None else segments[-1:]))


@functools.partial(jax.jit, static_argnums=0)
def _reference(case: AttentionCase, arrays: Sequence[Array], ids: Array | None) -> tuple[Array, ...]:
    return output_and_gradients(functools.partial(jax_attention, case), *arrays, ids=ids)


def _reach(case: AttentionCase) -> tuple[int, int] | None:
    """A window as JAX states it: how far a query sees to the left and to the right."""
    return None if case.window is None else (case.window - 1, 0 if case.causal else case.window - 1)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _dtype() -> str:
    return "bfloat16" if prefers_bfloat16() else "float32"
