"""Sets up a call of attention for the autotuner, which checks each kernel against the XLA path and times it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from transformer_jax.kernels.attention import dispatch, registry
from transformer_jax.kernels.attention.call import Call, Kernel
from transformer_jax.kernels.attention.meshes import Operands
from transformer_jax.kernels.attention.ranges import key_ranges
from transformer_jax.kernels.devices import interpreting
from transformer_jax.kernels.tuning import Problem
from transformer_jax.kernels.tuning.inputs import normal

SegmentIds = tuple[Int[np.ndarray, "batch queries"], Int[np.ndarray, "batch keys"]]


def attention_problem(call: Call, kernels: Sequence[Kernel], ids: SegmentIds | None, gradients: bool) -> Problem:
    """The tuning problem whose candidates are `kernels` and the XLA path, on random arrays of the call's shape."""
    options = dispatch.Options(call.head_dim**-0.5, call.dropout_rate, call.soft_cap)

    def run(kernel: Kernel, arrays: Sequence[Array], ranges: Any, seeds: Array | None) -> Any:
        def attend(q: Array, k: Array, v: Array) -> Array:
            return dispatch.attend(Operands(q, k, v, ranges, seeds, None, None), kernel, None, options)

        with registry.interpret(interpreting.value) if interpreting.value else contextlib.nullcontext():
            return output_and_gradients(attend, *arrays) if gradients else attend(*arrays[:3])

    candidates = {str(kernel): functools.partial(run, kernel) for kernel in (*kernels, registry.XLA)}
    return Problem("attention", _describe(call, ids), candidates, functools.partial(_inputs, call, ids), gradients)


def output_and_gradients(
    attend: Callable[..., Array], q: Array, k: Array, v: Array, cotangent: Array, **options: Any
) -> tuple[Array, ...]:
    """`attend(q, k, v, **options)` and its gradients for q, k and v."""
    out, pull_back = jax.vjp(functools.partial(attend, **options), q, k, v)
    return out, *pull_back(cotangent)


def _inputs(call: Call, ids: SegmentIds | None) -> tuple:
    """The arguments of a trial: q, k, v and a cotangent in a list, the ranges, and the dropout seeds."""
    rng = np.random.default_rng(0)
    pattern = call.pattern
    q_shape = call.batch, call.queries, call.heads, call.head_dim
    k_shape = call.batch, call.keys, call.kv_heads, call.head_dim
    arrays = [normal(rng, shape, call.dtype) for shape in (q_shape, k_shape, k_shape, q_shape)]
    q_ids, kv_ids = ids or (None, None)
    ranges = key_ranges(
        call.batch,
        call.queries,
        call.keys,
        causal=pattern.causal,
        window=pattern.window,
        segment_ids=q_ids,
        kv_segment_ids=kv_ids,
    )
    seeds = rng.integers(2**32, size=call.batch, dtype=np.uint32) if call.dropout_rate else None
    return arrays, ranges._replace(pattern=pattern), seeds


def _describe(call: Call, ids: SegmentIds | None) -> str:
    """The call in words. It is the key of its timings, in the cache and in a run's record."""
    pattern = call.pattern
    parts = [
        call.dtype,
        f"{call.batch} rows of {call.queries} x {call.keys}",
        f"{call.heads} heads of {call.head_dim}",
        call.kv_heads != call.heads and f"{call.kv_heads} key heads",
        pattern.causal and "causal",
        pattern.window and f"window {pattern.window}",
        pattern.segments == "cross" and "cross",
        ids and f"segments of about {_typical_length(ids[1])}",
        call.most_segments and f"at most {call.most_segments} a row",
        pattern.irregular and "by ranges alone",
        call.dropout_rate and "dropout",
        call.soft_cap and "soft cap",
    ]
    return ", ".join(str(part) for part in parts if part)


def _typical_length(ids: np.ndarray) -> int:
    """The mean length of a segment, as a power of two, so that like corpora share their timings."""
    segments = np.count_nonzero((np.diff(ids, prepend=0) != 0) & (ids != 0))
    return 2 ** round(np.log2(np.count_nonzero(ids) / segments)) if segments else 0
