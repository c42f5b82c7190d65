"""A plot of attention's time and memory against the length of a row."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from transformer_jax.errors import InputError
from transformer_jax.tools.benchmark import attention
from transformer_jax.tools.workloads import AttentionCase

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HEAD_DIM = 64
CPU_LENGTHS = (512, 1024, 2048, 4096)
ACCELERATOR_LENGTHS = (1024, 2048, 4096, 8192, 16384, 32768)


class Curve(NamedTuple):
    implementation: str
    window: int | None
    line_style: str


CURVES = {
    "dense": Curve("dense", None, "o-"),
    "fused": Curve("auto", None, "s-"),
    "window of 256": Curve("auto", 256, ".--"),
}


def plot(path: str | os.PathLike[str], lengths: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """Measures and draws dense, fused and windowed causal attention, and returns the points."""
    from matplotlib.figure import Figure

    path = Path(path)
    figure = Figure(figsize=(10, 4), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"cannot draw to {path}: give it an image extension such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise InputError(f"cannot draw to {path}: there is no folder {path.parent}")

    heads = 2 if attention.on_cpu() else 8
    default_lengths = CPU_LENGTHS if attention.on_cpu() else ACCELERATOR_LENGTHS
    points = _measure(lengths or default_lengths, heads)

    time_axes, memory_axes = figure.subplots(1, 2)
    _draw(time_axes, points, "ms", "time (ms)")
    _draw(memory_axes, points, "memory_mib", "memory (MiB)")
    setting = f"{heads} heads of {HEAD_DIM}, {attention.input_dtype()}, {jax.devices()[0].device_kind}"
    figure.suptitle(f"Causal attention, forward and backward: {setting}")
    figure.savefig(path)
    return points


def _measure(lengths: Sequence[int], heads: int) -> list[dict[str, Any]]:
    points = []
    for length in lengths:
        for name, curve in CURVES.items():
            case = AttentionCase(1, length, heads, HEAD_DIM, causal=True, window=curve.window)
            if curve.implementation == "dense" and not attention.fits_densely(case):
                continue
            figures = attention.measure(case, attention.candidate(curve.implementation, case), check=False)
            points.append({"curve": name, "length": length} | figures)
    return points


def _draw(axes: "Axes", points: list[dict[str, Any]], figure_name: str, label: str) -> None:
    for name, curve in CURVES.items():
        lengths = [point["length"] for point in points if point["curve"] == name]
        values = [point[figure_name] for point in points if point["curve"] == name]
        axes.loglog(lengths, values, curve.line_style, label=name)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="length (tokens)", ylabel=label)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend()
