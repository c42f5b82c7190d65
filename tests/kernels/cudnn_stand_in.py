"""What XLA's calls to cuDNN do, in NumPy, so that everything above them runs on a CPU.

It follows cuDNN's manual, refuses what cuDNN or XLA refuse, and leaves NaN wherever they write nothing.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from transformer_jax.kernels.attention import cudnn

calls = []  # ("forward" or "backward", the mask type's name, whether there was a bias), as they run


@contextlib.contextmanager
def pretend_gpu(capability=9.0, version=91900):
    with (
        mock.patch.object(cudnn, "compute_capability", lambda: capability),
        mock.patch.object(fused, "check_cudnn_version", lambda: version),
        mock.patch.object(fused, "check_compute_capability", lambda least: capability >= float(least)),
    ):
        yield


def sequences(q, k, q_lengths, kv_lengths, q_offsets, kv_offsets):
    """For each sequence, its queries and its keys among the positions of the whole batch."""
    if q_offsets.ndim < 2 or q_offsets.shape[1] <= 2:
        return [[slice(row * x.shape[1], (row + 1) * x.shape[1]) for x in (q, k)] for row in range(len(q))]
    count, sides = len(q) * (q_offsets.shape[1] - 1), []
    for x, lengths, offsets in (q, q_lengths, q_offsets), (k, kv_lengths, kv_offsets):
        assert lengths.dtype == offsets.dtype == np.int32 and lengths.size == count
        starts, rest = np.divmod(offsets.ravel()[: count + 1], x[0, 0].size)  # offsets count elements
        lengths = lengths.ravel()
        assert not rest.any() and starts[0] >= 0 and starts[-1] <= len(x) * x.shape[1]
        assert (lengths >= 0).all() and (lengths <= np.minimum(np.diff(starts), x.shape[1])).all()
        sides.append([slice(start, start + length) for start, length in zip(starts, lengths, strict=False)])
    np.testing.assert_array_equal(q_lengths > 0, kv_lengths > 0)
    return list(zip(*sides, strict=True))


def by_head(x, heads):
    """`[heads, positions of the whole batch, dim]`, with shared heads repeated."""
    return x.astype(np.float64).reshape(-1, *x.shape[2:]).swapaxes(0, 1).repeat(heads // x.shape[2], axis=0)


def like(x, model):
    """The inverse of `by_head`, which sums over the repeats."""
    return x.reshape(model.shape[2], -1, *x.shape[1:]).sum(1).swapaxes(0, 1).reshape(model.shape).astype(model.dtype)


def scores_of(q, k, bias, row, *, scale, mask_type, sliding_window_length, variadic_args, **_):
    scores = q @ k.mT * scale
    if variadic_args[0]:
        assert not any(length % 2 for length in scores.shape[1:])
        scores = scores + bias[row if len(bias) > 1 else 0].astype(np.float64)
    behind = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])  # the diagonal starts at the top left
    if "CAUSAL" in mask_type.name:
        scores = np.where(behind >= 0, scores, -np.inf)
    return np.where(behind < sliding_window_length, scores, -np.inf) if sliding_window_length else scores


def forward(shapes, options, q, k, v, bias, *layout):
    calls.append(("forward", options["mask_type"].name, options["variadic_args"][0]))
    queries, keys, values = (by_head(x, q.shape[2]) for x in (q, k, v))
    out = np.full_like(queries, np.nan)
    statistics = np.full(shapes[-1].shape, np.nan, np.float32)
    for number, (i, j) in enumerate(sequences(q, k, *layout[:4])):
        if i.start < i.stop:
            scores = scores_of(queries[:, i], keys[:, j], bias, number, **options)
            log_total = np.logaddexp.reduce(scores, axis=-1)
            out[:, i] = np.exp(scores - log_total[..., None]) @ values[:, j]
            if options["is_training"]:
                statistics[number, :, : i.stop - i.start] = log_total
    return [like(out, q), statistics][: len(shapes)]


def backward(shapes, options, q, k, v, bias, *rest):
    calls.append(("backward", options["mask_type"].name, options["variadic_args"][0]))
    *layout, statistics, out, d_out = rest
    queries, keys, values, out, d_out = (by_head(x, q.shape[2]) for x in (q, k, v, out, d_out))
    dq, dk, dv = (np.full_like(x, np.nan) for x in (queries, keys, values))
    for number, (i, j) in enumerate(sequences(q, k, *layout[:4])):
        scores = scores_of(queries[:, i], keys[:, j], bias, number, **options)
        weights = np.exp(scores - statistics[number, :, : i.stop - i.start, None])
        delta = (out[:, i] * d_out[:, i]).sum(-1, keepdims=True)
        d_scores = weights * (d_out[:, i] @ values[:, j].mT - delta) * options["scale"]
        dq[:, i] = d_scores @ keys[:, j]
        dk[:, j] = d_scores.mT @ queries[:, i]
        dv[:, j] = weights.mT @ d_out[:, i]
    return [like(dq, q), like(dk, k), like(dv, v)]


def _lower(kernel, context, *operands, **options):
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in context.avals_out]

    def on_host(*arrays):
        return kernel(shapes, options, *map(np.asarray, arrays))

    def call(*arrays):
        return jax.pure_callback(on_host, shapes, *(x if x.size else jnp.zeros(1) for x in arrays))

    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


# JAX has no rule of its own for these on a CPU.
mlir.register_lowering(fused._dot_product_attention_fwd_p, functools.partial(_lower, forward), platform="cpu")
mlir.register_lowering(fused._dot_product_attention_bwd_p, functools.partial(_lower, backward), platform="cpu")
