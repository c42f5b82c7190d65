"""Our use of cuDNN: its values, on a GPU or with a stand-in for the library, and the calls that XLA is given."""

import contextlib
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.kernels import cudnn_stand_in
from tests.kernels.attention_reference import (
    ON_CPU,
    assert_close,
    call,
    jit,
    mask_options,
    random_arrays,
    reference,
    segment_rows,
    visible,
)
from tests.kernels.cudnn_stand_in import pretend_gpu
from tests.support import random_params, small_config
from transformer_jax.data.batches import Batch
from transformer_jax.kernels.attention import cudnn, dot_product_attention, key_ranges
from transformer_jax.kernels.attention.cudnn import BUILT_IN, DENSE, UNPACKED, Variant, binding, ragged
from transformer_jax.kernels.attention.ranges import Pattern
from transformer_jax.kernels.tuning.trials import relative_error
from transformer_jax.models import build
from transformer_jax.parallel import sharding
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tasks import task_for
from transformer_jax.tools.synthetic import NumberTokenizer

RAGGED = Variant("ragged", 2)
PACKED = Pattern(causal=True, segments="self")
IDS = np.array([[0, 3, 3, 3, 0, 0, 1, 1], [2, 2, 2, 2, 2, 2, 2, 0]], np.int32)
MANY_IDS = np.array([[5, 4, 4, 3, 0, 2, 1, 1], [1, 2, 3, 4, 5, 5, 0, 6]], np.int32)
ONE_ID = np.array([[1, 1, 1, 1, 1, 1, 1, 1], [4, 4, 4, 0, 0, 0, 0, 0]], np.int32)
KEY_IDS = np.array([[3, 3, 0, 7, 1, 1], [0, 0, 1, 1, 1, 1]], np.int32)  # 7 and 1 have no queries, and 2 no keys

cpu_only = pytest.mark.skipif(not ON_CPU, reason="needs the stand-in, or virtual devices")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def library():
    with pretend_gpu() if ON_CPU else contextlib.nullcontext():
        if why := cudnn.unsupported(call(length=16_384, pattern=PACKED)):
            pytest.skip(why)
        yield


def with_gradients(attend, q, k, v, d_out, *others):
    out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, *others), q, k, v)
    return out, *pull_back(d_out)


def attend_by(variant, scale=None):
    def attend(q, k, v, ranges, mask=None):
        return cudnn.attend(q, k, v, ranges, scale=scale or q.shape[3] ** -0.5, mask=mask, variant=variant)

    return attend


def check(variant, batch, queries, keys, transform=lambda f: f, mask=None, **options):
    """Returns the library's calls."""
    arrays = random_arrays(batch, queries, keys, heads=4, kv_heads=2, dim=8, dtype="float16")
    ranges = key_ranges(batch, queries, keys, **options)
    cudnn_stand_in.calls.clear()
    run = jit(functools.partial(with_gradients, transform(attend_by(variant))))
    out, dq, dk, dv = got = jax.device_get(run(*arrays, ranges, mask))
    assert_close(got, reference(*arrays, mask=True if mask is None else mask, **options))
    seen = visible(batch, queries, keys, **options)
    assert not any(x.any() for x in (out[~seen.any(2)], dq[~seen.any(2)], dk[~seen.any(1)], dv[~seen.any(1)]))
    return cudnn_stand_in.calls


@pytest.mark.parametrize(
    ("variant", "keys", "options", "mask_type", "passes"),
    [
        (None, 6, {}, "NO_MASK", 1),
        (None, 8, {"causal": True, "window": 3}, "CAUSAL", 1),
        (None, 6, {"causal": True}, "NO_MASK", 1),
        (DENSE, 8, {"causal": True, "segment_ids": IDS, "mask": np.arange(8)[None, None, None] != 1}, "CAUSAL", 1),
        (RAGGED, 8, {"causal": True, "window": 2, "segment_ids": MANY_IDS}, "PADDING_CAUSAL", 3),
        (RAGGED, 6, {"segment_ids": IDS, "kv_segment_ids": KEY_IDS}, "PADDING", 1),
        (UNPACKED, 8, {"causal": True, "window": 3, "segment_ids": ONE_ID}, "CAUSAL", 1),
        slow(UNPACKED, 8, {"causal": True, "segment_ids": ONE_ID[:, ::-1]}, None, 0),
        slow(UNPACKED, 8, {"causal": True, "segment_ids": ONE_ID + 1}, None, 0),
        slow(RAGGED, 8, {"segment_ids": IDS}, "PADDING", 1),
        slow(RAGGED, 8, {"segment_ids": 0 * IDS}, "PADDING", 1),
        slow(RAGGED, 6, {"segment_ids": IDS, "kv_segment_ids": KEY_IDS[:, ::-1]}, "PADDING", 2),
        slow(RAGGED, 6, {"kv_segment_ids": (KEY_IDS == 1).astype(np.int32)}, "PADDING", 1),
        slow(None, 8, {"window": 3}, "NO_MASK", 1),
        slow(None, 8, {"causal": True, "prefix_lengths": 3}, "NO_MASK", 1),
    ],
)
def test_each_mode_matches_the_reference(variant, keys, options, mask_type, passes):
    calls = check(variant, 2, 8, keys, **options)
    if ON_CPU:
        assert [mode for direction, mode, _ in calls if direction == "backward"] == [mask_type] * passes


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
def test_every_variant_of_any_call_matches_the_reference(data):
    batch, queries = data.draw(st.integers(1, 3)), data.draw(st.integers(2, 20))
    keys = data.draw(st.just(queries) | st.integers(2, 20))
    options = data.draw(mask_options(batch, queries, keys))
    pattern = key_ranges(batch, queries, keys, **options).pattern
    for variant in cudnn.variants(call(batch=batch, queries=queries, keys=keys, pattern=pattern, most_segments=1)):
        check(variant, batch, queries, keys, **options)


@jit
def passes_of(q_ids, kv_ids):
    schedule = ragged.make_schedule(key_ranges(2, 12, 9, segment_ids=q_ids, kv_segment_ids=kv_ids), capacity=4)
    return schedule, jax.vmap(lambda number: schedule.segments(number, capacity=4))(jnp.arange(5))


@settings(max_examples=100)
@given(segment_rows(2, 12), segment_rows(2, 9))
def test_the_offsets_ascend_and_cover_each_visible_pair_once(q_ids, kv_ids):
    schedule, passes = jax.device_get(passes_of(q_ids, kv_ids))
    covered = np.zeros((2 * 12, 2 * 9), int)
    for number, (q_start, q_length, kv_start, kv_length) in enumerate(zip(*passes, strict=True)):
        assert (np.diff(q_start, append=2 * 12) >= q_length).all()
        assert (np.diff(kv_start, append=2 * 9) >= kv_length).all()
        pairs = np.zeros_like(covered)
        for i, queries, j, keys in zip(q_start, q_length, kv_start, kv_length, strict=True):
            pairs[i : i + queries, j : j + keys] += 1
        assert pairs.any() == (number < schedule.passes)
        np.testing.assert_array_equal(schedule.query_pass.ravel() == number, pairs.any(1))
        np.testing.assert_array_equal(schedule.key_pass.ravel() == number, pairs.any(0))
        covered += pairs
    first, second = visible(2, 12, 9, segment_ids=q_ids, kv_segment_ids=kv_ids)
    np.testing.assert_array_equal(covered, np.block([[first, 0 * first], [0 * second, second]]))


def row_by_row(attend):
    def run(*arguments):
        by_row = jax.tree.map(lambda x: x[:, None], arguments)
        return jax.vmap(attend)(*by_row)[:, 0]

    return run


def in_shard_map(attend):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("rows",), (AxisType.Auto,), devices=devices)
    return jax.shard_map(attend, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))


@pytest.mark.parametrize(
    ("variant", "transform"),
    [
        (DENSE, row_by_row),
        slow(RAGGED, row_by_row),
        slow(UNPACKED, row_by_row),
        *(slow(v, transform) for v in (DENSE, RAGGED, UNPACKED) for transform in (jax.checkpoint, in_shard_map)),
    ],
)
def test_masks_work_under_transformations(variant, transform):
    check(variant, 2, 8, 8, transform, causal=True, segment_ids=MANY_IDS)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [DENSE, RAGGED], ids=str)
def test_only_the_cotangents_may_be_mapped(variant):
    *qkv, d_out = random_arrays(2, 8, 8, dim=8, dtype="float16")
    ranges, d_outs = key_ranges(2, 8, 8, segment_ids=IDS), np.stack([d_out, d_out[::-1]])
    got = jit(jax.vmap(lambda d_out: with_gradients(attend_by(variant), *qkv, d_out, ranges)))(d_outs)
    for i, d_out in enumerate(d_outs):
        assert_close([x[i] for x in got], reference(*qkv, d_out, segment_ids=IDS))


@cpu_only
@pytest.mark.slow
def test_the_stand_in_is_right_for_the_offsets_of_jaxs_own_wrapper():
    arrays = random_arrays(2, 8, 8, heads=2, dim=8, dtype="float16")
    lengths, offsets = np.array([[3, 2], [7, -1]], np.int32), np.array([[1, 6, -1], [0, -1, -1]], np.int32)
    layout = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
    attend = functools.partial(fused.dot_product_attention, scale=0.5, mask_type=fused.MaskType.PADDING, **layout)
    got = jax.device_get(jit(functools.partial(with_gradients, attend))(*arrays))
    assert all(np.isnan(x[IDS == 0]).all() for x in got)
    assert_close([np.nan_to_num(x) for x in got], reference(*arrays, scale=0.5, segment_ids=IDS))


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"scan_layers": True, "remat": "full"}], ids=["unrolled", "scanned"])
def test_a_translator_has_the_same_gradients_through_the_ragged_mode(monkeypatch, fields):
    monkeypatch.setattr(cudnn, "RAGGED_OVERTAKES", 0)
    tokens = np.random.default_rng(0).integers(20, size=(2, 8))
    inputs = {"source": tokens, "target": tokens, "source_segment_ids": MANY_IDS, "target_segment_ids": IDS}

    def gradients(attention):
        config = small_config(width=32, dtype="bfloat16", attention=attention, **fields)

        def loss(params):
            batch = Batch(inputs, tokens[::-1], (IDS != 0).astype(np.float32))
            task = task_for(config, NumberTokenizer(20), label_smoothing=0.1)
            return task.loss(build(config), params, batch).objective

        leaves = jax.tree.leaves(jit(jax.grad(loss))(random_params(config, scale=0.1)))
        return [np.concatenate([x.ravel() for x in jax.device_get(leaves)])]

    cudnn_stand_in.calls.clear()
    assert relative_error(gradients("cudnn"), gradients("xla")) < 0.02
    assert not ON_CPU or {mode for _, mode, _ in cudnn_stand_in.calls} == {"PADDING", "PADDING_CAUSAL"}


def lowered(attend, *arguments):
    both = jax.jit(functools.partial(with_gradients, attend))
    return both.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def library_calls(text):
    """Each distinct call of cuDNN in a program: its name, its settings, and its types."""
    found = set()
    for line in text.splitlines():
        if '@"__cudnn' in line or "@__cudnn" in line:
            config = json.loads(re.search(r'backend_config = "(.*?)"', line)[1].replace(r"\22", '"'))
            settings = json.dumps(config["cudnn_fmha_backend_config"] | {"seed": None})  # only dropout reads the seed
            found.add((re.search(r"__cudnn[$\w]+", line)[0], settings, line.partition("operand_layouts")[2]))
    return found


@pytest.mark.parametrize(
    ("variant", "options", "theirs"),
    [
        (BUILT_IN, {}, {}),
        (BUILT_IN, {"causal": True, "window": 3}, {"mask_type": fused.MaskType.CAUSAL, "sliding_window_length": 3}),
        (DENSE, {"segment_ids": IDS}, {"mask": np.ones((2, 1, 8, 8), bool)}),
        (
            RAGGED,
            {"causal": True, "segment_ids": IDS},
            dict.fromkeys(["q_seqlen", "kv_seqlen"], np.zeros((2, 2), np.int32))
            | dict.fromkeys(["q_offsets", "kv_offsets"], np.zeros((2, 3), np.int32))
            | {"mask_type": fused.MaskType.PADDING_CAUSAL},
        ),
    ],
    ids=["plain", "window", "dense", "ragged"],
)
def test_xla_gets_the_calls_that_jaxs_own_wrapper_makes(monkeypatch, variant, options, theirs):
    arrays = random_arrays(2, 8, 8, heads=4, kv_heads=2, dim=8, dtype="bfloat16")
    ours = library_calls(lowered(attend_by(variant, scale=0.5), *arrays, key_ranges(2, 8, 8, **options)))
    # Unlike ours, the wrapper of JAX 0.10.2 asks for the gradient of a mask.
    monkeypatch.setattr(fused, "should_export_dbias", lambda *_: False, raising=False)
    # Without this, its calls would stay hidden until XLA partitions the program.
    for primitive in "_dot_product_attention_fwd_p_wrapper", "_dot_product_attention_bwd_p_wrapper":
        monkeypatch.setattr(getattr(fused, primitive), "bind", getattr(fused, primitive).impl)
    expected = library_calls(lowered(functools.partial(fused.dot_product_attention, scale=0.5, **theirs), *arrays))
    assert len(ours) == 2
    assert ours == expected


@cpu_only
@pytest.mark.parametrize("explicit", [False, slow(True)])
def test_long_packed_rows_reach_cudnn_shard_by_shard_with_nothing_quadratic(explicit):
    mesh = jax.make_mesh((4,), ("x",)) if explicit else make_mesh(2, 1, 1, 2, devices=jax.devices()[:4])
    rows = NamedSharding(mesh, P("x") if explicit else sharding.ROWS)
    x = jax.ShapeDtypeStruct((4, 4096, 8, 64), jnp.bfloat16, sharding=rows)
    ids = jax.ShapeDtypeStruct((4, 4096), jnp.int32, sharding=rows)

    @jax.checkpoint
    def attend(q, k, v, ids):
        return dot_product_attention(q, k, v, causal=True, segment_ids=ids, implementation="cudnn")

    with jax.set_mesh(mesh):
        text = lowered(attend, x, x, x, x, ids)
    shard = "1x4096x8x64xbf16" if explicit else "2x4096x4x64xbf16"
    assert {(name, shard in types) for name, _, types in library_calls(text)} == {
        ("__cudnn$fmhaSoftmax", True),
        ("__cudnn$fmhaSoftmaxBackward", True),
    }
    assert "4096x4096" not in text


@pytest.mark.parametrize(
    ("gpu", "changes", "expected"),
    [
        ((8.0, 91200), {"pattern": Pattern(causal=True, window=100), "length": 20_001}, ["built-in mask"]),
        ((9.0, 91200), {}, [16, 8, "dense mask"]),
        ((9.0, 91200), {"length": 256, "most_segments": 5}, ["dense mask", 5, 3]),
        ((9.0, 91200), {"length": 255, "most_segments": 1}, ["unpacked", 2]),
        ((9.0, 91200), {"length": 16_384, "batch": 32}, [8, 4]),  # more would need too much workspace
        ((9.0, 91200), {"length": 16_384, "batch": 512}, []),  # its offsets would overflow
        ((9.0, 91200), {"pattern": Pattern(causal=True, segments="cross")}, ["dense mask"]),
        ((9.0, 91200), {"pattern": Pattern(window=100)}, ["dense mask"]),
        ((9.0, 91200), {"pattern": Pattern(irregular=True), "length": 16_384}, []),
        ((10.0, 91200), {}, [16, 8, "dense mask"]),
        ((8.0, 91800), {}, ["dense mask"]),
        ((12.0, 91800), {}, ["dense mask"]),
        ((8.9, 91801), {}, [16, 8, "dense mask"]),
    ],
)
def test_the_variants_fit_the_mask_the_gpu_and_the_library(gpu, changes, expected):
    wanted = call(**{"pattern": PACKED, "length": 4096} | changes)
    with pretend_gpu(*gpu):
        assert [variant.segments or variant.mode for variant in cudnn.variants(wanted)] == expected
        assert (cudnn.unsupported(wanted) is None) == bool(expected)


@pytest.mark.parametrize(
    ("capability", "changes", "reason"),
    [
        (8.0, {"dim": 256}, "up to 128"),
        (10.0, {"dim": 256}, "up to 128"),
        (9.0, {"dim": 264}, "up to 256"),
        (9.0, {"soft_cap": 50.0}, "no soft cap"),
        (9.0, {"length": 127, "mask": True}, "even lengths"),
        (9.0, {"queries": 1}, "lengths over 1"),
    ],
)
def test_refuses_with_a_reason(capability, changes, reason):
    with pretend_gpu(capability):
        assert reason in cudnn.unsupported(call(**changes))


@cpu_only
def test_the_interface_can_first_be_checked_in_the_middle_of_a_trace():
    def check_interface(x):
        assert binding.broken.__wrapped__() is None
        return x

    with jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2])):
        for function in check_interface, jax.shard_map(check_interface, in_specs=P(), out_specs=P()):
            jax.eval_shape(jax.vmap(function), np.zeros(2))


def test_a_jax_with_other_primitives_is_refused_instead_of_failing_later(monkeypatch):
    monkeypatch.delattr(fused, "_dot_product_attention_bwd_p")
    monkeypatch.setattr(binding, "broken", binding.broken.__wrapped__)
    assert "changed its interface to cuDNN" in cudnn.unsupported(call())
