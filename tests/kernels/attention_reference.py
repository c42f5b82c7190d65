"""Attention and its gradients in NumPy, from the definitions, and a way to run each implementation against it."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from transformer_jax.kernels import dropout
from transformer_jax.kernels.attention import blockwise, dispatch, dot_product_attention, interpret, registry
from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.verify import output_and_gradients

ON_CPU = jax.default_backend() == "cpu"
TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2, "float16": 4e-3}
DTYPES = {
    "dense": ("float32", "bfloat16", "float16"),
    "blockwise": ("float32", "bfloat16", "float16"),
    "tpu": ("float32", "bfloat16"),
    "gpu": ("float16", "bfloat16"),
    "cudnn": ("float16", "bfloat16"),
}
PATHS = tuple(DTYPES)

# These programs run once, so on a CPU compiling them is most of the cost.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0} if ON_CPU else None)


def call(dtype="bfloat16", dim=64, length=128, **fields):
    return Call(jnp.dtype(dtype).name, 2, length, length, 4, 2, dim, dim)._replace(**fields)


@contextlib.contextmanager
def running(path, detect_races=True):
    """Yields the `implementation` that takes `path`: on real hardware if there is any, else in an interpreter.

    Blocks are made small where they can be, so that short rows span several.
    """
    with contextlib.ExitStack() as stack:
        if path in ("dense", "blockwise"):
            stack.enter_context(jax.default_matmul_precision("highest"))
            stack.enter_context(mock.patch.object(dispatch, "fits_one_block", lambda *_: path == "dense"))
            stack.enter_context(mock.patch.object(blockwise, "attend", functools.partial(blockwise.attend, block=48)))
            yield "xla"
        elif path == "cudnn":
            if why := registry.unsupported("cudnn", call()):
                pytest.skip(why)
            yield "cudnn"
        elif not ON_CPU:
            if registry.kernel_name() != path:
                pytest.skip(f"the {path} kernel does not run on this accelerator")
            yield "pallas"
        elif path == "gpu":
            if why := registry.module("gpu").uninterpretable():
                pytest.skip(why)
            stack.enter_context(interpret("gpu"))
            yield "pallas"
        else:
            tpu = registry.module("tpu")
            stack.enter_context(mock.patch.object(tpu, "variants", lambda _: [tpu.Variant(128, 128, 2, chunk=256)]))
            stack.enter_context(interpret("tpu", detect_races=detect_races))
            yield "pallas"


def races_found():
    """Whether the last kernel in the TPU interpreter raced."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    return interpret_pallas_call.races.races_found


def random_arrays(batch, queries, keys, heads=1, kv_heads=None, dim=64, dtype="float32", seed=0):
    """q, k, v and a cotangent."""
    rng = np.random.default_rng(seed)
    q_shape, k_shape = (batch, queries, heads, dim), (batch, keys, kv_heads or heads, dim)
    return [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in (q_shape, k_shape, k_shape, q_shape)]


def visible(
    batch, queries, keys, causal=False, window=None, segment_ids=None, kv_segment_ids=None, prefix_lengths=None
):
    """The dense mask `[batch, queries, keys]` that the keywords describe."""
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + keys - queries)
    k_ids = next(ids for ids in (kv_segment_ids, segment_ids, np.ones((batch, keys), int)) if ids is not None)
    q_ids = np.ones((batch, queries), int) if segment_ids is None else segment_ids
    mask = (q_ids[:, :, None] == k_ids[:, None]) & (k_ids[:, None] != 0)
    if causal:
        position = np.tril(k_ids[:, :, None] == k_ids[:, None], -1).sum(-1)
        prefix = np.asarray(0 if prefix_lengths is None else prefix_lengths)
        mask &= (ahead <= 0) | (position < (prefix[:, None] if prefix.ndim == 1 else prefix))[:, None]
    return mask if window is None else mask & (abs(ahead) < window)


def reference(
    q, k, v, cotangent, mask=True, bias=0.0, scale=None, dropout_rate=0.0, dropout_seeds=None, soft_cap=None, **options
):
    """The output and the gradients of q, k, v and the scores, in float64."""
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    q, k, v, cotangent = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, cotangent))
    k, v = (x.repeat(heads // kv_heads, axis=1) for x in (k, v))
    scale = dim**-0.5 if scale is None else scale
    scores, slope = q @ k.mT * scale, 1
    if soft_cap:
        scores, slope = soft_cap * np.tanh(scores / soft_cap), np.cosh(scores / soft_cap) ** -2
    scores = np.where(mask & visible(batch, queries, keys, **options)[:, None], scores + bias, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    keep = 1
    if dropout_seeds is not None:
        keep = np.asarray(_dropout_factors(dropout_seeds, weights.shape, dropout_rate), np.float64)
    d_weights = cotangent @ v.mT * keep
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    dk, dv = (
        x.reshape(batch, kv_heads, -1, keys, x.shape[-1]).sum(2)
        for x in ((d_scores * slope).mT @ q * scale, (weights * keep).mT @ cotangent)
    )
    return *(x.swapaxes(1, 2) for x in (weights * keep @ v, d_scores * slope @ k * scale, dk, dv)), d_scores


@functools.partial(jit, static_argnums=(1, 2))
def _dropout_factors(seeds, shape, rate):
    return dropout.dropout(jnp.ones(shape), dropout.fold(seeds[:, None], jnp.arange(shape[1])), rate)


@functools.partial(jit, static_argnums=(2, 3))
def _run(arrays, traced, static, path):  # the path is here to key the cache
    return output_and_gradients(dot_product_attention, *arrays, **traced, **dict(static))


def run(path, *arrays, detect_races=True, **options):
    """The output and the gradients of q, k and v. Calls that differ only in array values compile once."""
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    with running(path, detect_races) as implementation:
        static = {name: x for name, x in options.items() if name not in traced} | {"implementation": implementation}
        results = jax.device_get(_run(arrays, traced, tuple(static.items()), path))
    if path == "tpu" and ON_CPU and detect_races:
        assert not races_found()
    return results


def assert_close(got, expected, dtype=None):
    for name, a, b in zip(("out", "dq", "dk", "dv"), got, expected, strict=False):
        assert a.shape == b.shape, name
        limit = TOLERANCE[dtype or a.dtype.name] * max(1, abs(np.asarray(b, np.float64)).max())
        np.testing.assert_allclose(np.asarray(a, np.float64), b, rtol=0, atol=limit, equal_nan=False, err_msg=name)


def check(path, *arrays, detect_races=True, **options):
    got = run(path, *arrays, detect_races=detect_races, **options)
    assert [x.dtype for x in got] == [arrays[0].dtype] * 4
    assert_close(got, reference(*arrays, **options))
    return got


@st.composite
def segment_rows(draw, batch, length):
    """Contiguous segments with ids in any order, and padding anywhere."""
    rows = []
    for _ in range(batch):
        ends = sorted(draw(st.lists(st.integers(0, length), max_size=4)))
        ids = [draw(st.sampled_from([i, i, i, 0])) for i in draw(st.permutations(range(1, 6)))]
        rows.append(np.array(ids, np.int32)[np.digitize(np.arange(length), ends)])
    return np.stack(rows)


@st.composite
def mask_options(draw, batch, queries, keys):
    """Any combination of the keywords that become ranges."""
    options = {"causal": draw(st.booleans())}
    if draw(st.booleans()):
        options["window"] = draw(st.integers(1, max(queries, keys)))
    kind = draw(st.sampled_from(["packed", "cross", "padded", "whole"]))
    if kind in ("packed", "cross"):
        options["segment_ids"] = draw(segment_rows(batch, queries))
        if kind == "cross" or queries != keys:
            options["kv_segment_ids"] = draw(segment_rows(batch, keys))
    elif kind == "padded":
        options["kv_segment_ids"] = (draw(segment_rows(batch, keys)) == 1).astype(np.int32)
    if options["causal"] and draw(st.booleans()):
        options["prefix_lengths"] = np.array([draw(st.integers(0, keys)) for _ in range(batch)], np.int32)
    return options


def cases(rows, quick):
    """Parameters, marked slow unless `quick` holds for them."""
    return [pytest.param(*row, marks=() if quick(*row) else pytest.mark.slow) for row in rows]
