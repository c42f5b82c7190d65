"""Every kernel that this machine can run, beside a float32 reference: on hard cases, and timed on the workloads."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.kernels import devices, mosaic, rows
from transformer_jax.kernels.attention import interpret, registry
from transformer_jax.kernels.attention.call import Call, Kernel
from transformer_jax.kernels.attention.ranges import Pattern
from transformer_jax.kernels.attention.verify import SegmentIds, attention_problem, output_and_gradients
from transformer_jax.kernels.loss import cross_entropy
from transformer_jax.kernels.norm import add_norm
from transformer_jax.kernels.rows.choice import loss_problem, norm_problem
from transformer_jax.kernels.tuning import XLA, Problem, cache
from transformer_jax.kernels.tuning.crashes import CrashLog
from transformer_jax.kernels.tuning.trials import NO_COMPILATION, Trial, implementation_of, run_trials
from transformer_jax.tools.benchmark import attention
from transformer_jax.tools.workloads import ATTENTION, AttentionCase, teraflops

REFERENCE = "float32"
PLAIN_JAX = "jax.nn"
OURS = ("pallas", XLA)

# Rows long enough for the largest blocks, and not a multiple of any, so that the last tile overhangs.
# An interpreter gets through only a few blocks.
LENGTHS = {None: 2200, "tpu": 300, "gpu": 72}


def check(seconds: float) -> list[dict[str, Any]]:
    """Returns a row for each kernel on each case. A CPU runs the accelerators' kernels in their interpreters."""
    if jax.default_backend() != "cpu":
        return _check_here(dict(_hard_cases()), seconds)
    no_gpu_interpreter = mosaic.uninterpretable()
    results = []
    for name in ["tpu"] if no_gpu_interpreter else ["tpu", "gpu"]:
        with interpret(name):
            results += _check_here(dict(_hard_cases()), seconds / 2)
    if no_gpu_interpreter:
        not_run = _verdict("", Trial(fault=no_gpu_interpreter))
        results.append({"case": "all", "on": "gpu interpreter", "kernel": "pallas"} | not_run)
    return results


def _check_here(problems: Mapping[str, Problem], seconds: float) -> list[dict[str, Any]]:
    results = _trials(problems, seconds)
    return [
        {"case": case, "shape": problem.shape, "on": cache.machine()["chip"], "kernel": name} | _verdict(name, trial)
        for case, problem in problems.items()
        for name, trial in results[case].items()
        if name != problem.reference
    ]


def _hard_cases() -> Iterator[tuple[str, Problem]]:
    """Yields the masks and shapes that kernels are most likely to get wrong, each with its name."""
    interpreter = devices.interpreting.value
    length = LENGTHS[interpreter]
    batch = 1 if interpreter else 2
    dtype = "bfloat16" if interpreter or devices.prefers_bfloat16() else "float32"
    usual = Call(dtype, batch, length, length, heads=2, kv_heads=1, head_dim=64, value_dim=64)
    packed = Pattern(causal=True, segments="self")
    calls = {
        "causal": usual._replace(head_dim=128, value_dim=128, pattern=Pattern(causal=True)),
        "packed": usual._replace(pattern=packed),
        "cross": usual._replace(keys=length // 2 + 10, pattern=Pattern(segments="cross")),
        "window": usual._replace(pattern=Pattern(causal=True, window=length // 5)),
        "dropout, soft cap, heads of 256": usual._replace(
            head_dim=256, value_dim=256, pattern=packed, dropout_rate=0.1, soft_cap=2.0
        ),
    }
    if not interpreter:
        calls["more segments than expected"] = usual._replace(pattern=packed, most_segments=1)
    for case, call in calls.items():
        ids = None if call.pattern.segments == "none" else (_segments(batch, call.queries), _segments(batch, call.keys))
        yield case, _attention_problem(call, registry.candidates("auto", call), ids)
    if not interpreter:
        call = calls["more segments than expected"]
        ones = np.ones((batch, length), np.int32)
        yield "one segment a row", _attention_problem(call, registry.candidates("auto", call), (ones, ones))
    if devices.kernel_name() == "tpu":  # as if the row did not fit in VMEM
        call = calls["causal"]
        in_chunks = Kernel("pallas", registry.module("pallas").Variant(tile=128, block=128, chunk=256))
        yield "keys in chunks", _attention_problem(call, [in_chunks], None)
    if not rows.unsupported(dtype):
        shape = (1, 16, 128) if interpreter else (4, 256, 768)
        yield "LayerNorm", norm_problem(add_norm, shape, adds=True, centred=True, epsilon=1e-5, rate=0.1)
        yield "RMSNorm", norm_problem(add_norm, shape, adds=False, centred=False, epsilon=1e-5, rate=0.0)
        yield "loss", loss_problem(cross_entropy, shape, vocab=2500 if interpreter else 50_257, smoothing=0.1)


def _segments(batch: int, length: int) -> np.ndarray:
    """Returns rows of a short, a long and a middling segment, and then padding."""
    ends = length // 9, length * 2 // 3, length - 5
    row = (np.digitize(np.arange(length), ends) + 1) % 4  # ids 1, 2, 3 and then 0
    return np.tile(row, (batch, 1)).astype(np.int32)


def time_attention(seconds: float) -> list[dict[str, Any]]:
    """Times forward plus backward on each workload. Returns a row for each implementation, at its best variant."""
    cases = attention.named_cases(ATTENTION)
    results = _trials({name: _workload_problem(case) for name, case in cases.items()}, seconds)
    timings = []
    for name, case in cases.items():
        best = _best_variants(results[name])
        vendor_ms = [trial.ms for kernel, trial in best.items() if implementation_of(kernel) not in OURS and trial.ms]
        for kernel, trial in best.items():
            figures = {
                "ms": trial.ms,
                "tflops": teraflops(case, trial.ms) if trial.ms else None,
                "speed_to_vendor": min(vendor_ms) / trial.ms if vendor_ms and trial.ms else None,
            }
            about = {"case": name, "shape": list(case.shape), "kernel": kernel}
            timings.append(about | figures | _verdict(kernel, trial))
    return timings


def _best_variants(trials: Mapping[str, Trial]) -> dict[str, Trial]:
    """Keeps each implementation's fastest variant, and any variant that is wrong."""
    best: dict[str, str] = {}
    for name in sorted(trials, key=lambda name: trials[name].ms or float("inf")):
        best.setdefault(implementation_of(name), name)
    return {name: trial for name, trial in trials.items() if name in best.values() or trial.wrong}


def _workload_problem(case: AttentionCase) -> Problem:
    call = attention.call_of(case)
    segments = case.segments()
    ids = None if segments is None else (segments, segments)
    problem = attention_problem(call, registry.candidates("auto", call), ids, gradients=True)
    if not attention.fits_densely(case):
        return problem

    def plain_jax(arrays: Any, ranges: Any, _: None) -> Any:
        return output_and_gradients(functools.partial(attention.jax_attention, case), *arrays, ids=ranges.segment_ids)

    return problem._replace(candidates={**problem.candidates, PLAIN_JAX: plain_jax})


def _attention_problem(call: Call, kernels: list[Kernel], ids: SegmentIds | None) -> Problem:
    """Returns a problem whose reference is the XLA path in float32, so that the XLA path itself is checked too."""
    if devices.interpreting.value:  # there is time only for each best guess
        kernels = [next(group) for _, group in itertools.groupby(kernels, lambda kernel: kernel.implementation)]
    problem = attention_problem(call, kernels, ids, gradients=True)

    def in_float32(arrays: Any, *others: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return problem.candidates[XLA]([x.astype(jnp.float32) for x in arrays], *others)

    return problem._replace(candidates={**problem.candidates, REFERENCE: in_float32}, reference=REFERENCE)


def _trials(problems: Mapping[str, Problem], seconds: float) -> dict[str, dict[str, Trial]]:
    results = run_trials(list(problems.values()), CrashLog([cache.crash_folder()]), seconds)
    return dict(zip(problems, results, strict=True))


def _verdict(kernel: str, trial: Trial) -> dict[str, Any]:
    # A vendor's variant need not compile on every chip, but all of ours must.
    is_broken = implementation_of(kernel) in OURS and trial.fault.startswith(NO_COMPILATION)
    return {"error": trial.error, "wrong": trial.wrong or is_broken, "note": trial.fault}
