"""Every implementation against the NumPy reference. On a GPU or a TPU these run on the hardware."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.attention_reference import (
    DTYPES,
    PATHS,
    assert_close,
    cases,
    check,
    jit,
    mask_options,
    random_arrays,
    reference,
    run,
    running,
)
from transformer_jax.kernels.attention import attention_weights, dot_product_attention, key_ranges
from transformer_jax.kernels.attention.verify import output_and_gradients

OURS = ("dense", "blockwise", "tpu", "gpu")


def check_random_call(path, data, lengths):
    batch, queries = data.draw(st.integers(1, 2)), data.draw(lengths)
    keys = data.draw(st.just(queries) | lengths)
    if path == "cudnn":  # it takes even lengths only
        queries, keys = queries + queries % 2, keys + keys % 2
    heads, kv_heads = data.draw(st.sampled_from([(2, 1), (1, 1), (4, 2), (3, 1)]))
    dim, dtype = data.draw(st.sampled_from([64, 24, 128])), data.draw(st.sampled_from(DTYPES[path]))
    options = data.draw(mask_options(batch, queries, keys)) | {"scale": data.draw(st.sampled_from([None, 0.07]))}
    if path != "cudnn" and data.draw(st.booleans()):
        options |= {"dropout_rate": 0.3, "dropout_seeds": np.array([7, 2**32 - 5], np.uint32)[:batch]}
    if path != "cudnn":
        options["soft_cap"] = data.draw(st.sampled_from([None, 1.5]))
    check(path, *random_arrays(batch, queries, keys, heads, kv_heads, dim, dtype), **options)


@pytest.mark.parametrize("path", ["dense", "blockwise", "tpu"])
@settings(max_examples=3)
@given(data=st.data())
def test_random_calls_match_the_reference(path, data):
    check_random_call(path, data, st.sampled_from([130, 37, 200]))


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=25)
@given(data=st.data())
def test_many_random_calls_match_the_reference(path, data):
    check_random_call(path, data, st.integers(1, 300))


# The pitfalls below share one shape and one set of arguments, so that each path compiles once.
QUERIES, KEYS = 130, 192


def pitfall_inputs(path, dtype=None):
    arrays = random_arrays(1, QUERIES, KEYS, dtype=dtype or DTYPES[path][0])
    ids = {"segment_ids": np.ones((1, QUERIES), np.int32), "kv_segment_ids": np.ones((1, KEYS), np.int32)}
    return arrays, ids | {"causal": True}


@pytest.mark.parametrize(
    ("path", "dtype"),
    cases(
        [(path, dtype) for path in PATHS for dtype in DTYPES[path]],
        quick=lambda path, dtype: path == "dense" or dtype == DTYPES[path][0],
    ),
)
def test_a_query_that_sees_nothing_gives_zeros_and_zero_gradients(path, dtype):
    (q, k, v, cotangent), options = pitfall_inputs(path, dtype)
    v[0, :3, 0, 0] = 1, 2, 3
    options["kv_segment_ids"][:] = 0
    for result in run(path, q, k, v, cotangent, **options):
        np.testing.assert_array_equal(result.astype(np.float32), 0)


@pytest.mark.parametrize("path", PATHS)
def test_causal_aligns_the_last_query_with_the_last_key(path):
    (q, k, v, cotangent), options = pitfall_inputs(path)
    options["segment_ids"][:, :-2] = options["kv_segment_ids"][:, :-5] = 0  # leaves 2 queries and 5 keys
    v[0, -5:, 0, 0] = 1, 2, 3, 4, 5
    out, *_ = check(path, q * 0, k, v, cotangent, **options)
    np.testing.assert_allclose(out[0, -2:, 0, 0], [2.5, 3], rtol=1e-3)


@pytest.mark.parametrize("path", PATHS)
def test_hidden_keys_do_not_leak(path):
    (q, k, v, cotangent), options = pitfall_inputs(path)
    options["segment_ids"][:, 50:] = options["kv_segment_ids"][:, 100:] = 2
    options["kv_segment_ids"][:, :7] = options["kv_segment_ids"][:, 170:] = 0
    before = check(path, q, k, v, cotangent, **options)
    padding = options["kv_segment_ids"] == 0
    k[padding] = v[padding] = 1e4
    for a, b in zip(run(path, q, k, v, cotangent, **options), before, strict=True):
        np.testing.assert_array_equal(a, b)


LENGTHS = [(1, 1), (129, 127), (127, 127), (129, 129), (192, 192), (1, 129), (192, 1), (1000, 1000)]


@pytest.mark.parametrize(
    ("path", "queries", "keys"),
    cases(
        [(path, *pair) for path in OURS for pair in LENGTHS],
        lambda path, *pair: pair == LENGTHS[1] or (pair == LENGTHS[0] and path == "dense"),
    ),
)
def test_lengths_off_the_block(path, queries, keys):
    check(path, *random_arrays(1, queries, keys, dtype=DTYPES[path][0]), detect_races=queries < 1000)


@pytest.mark.parametrize("path", OURS)
def test_dropout_drops_exactly_the_weights_that_the_hash_names(path):
    # Equal scores and one-hot values: each output is one weight, so a single wrong element shows.
    q, k, v, cotangent = random_arrays(1, 140, 64, heads=2, kv_heads=1, dtype=DTYPES[path][0])
    v[0, :, 0] = np.eye(64)
    options = {"dropout_rate": 0.5, "dropout_seeds": np.array([2**31 + 9], np.uint32)}
    out, *_ = check(path, q * 0, k, v, cotangent, **options)
    np.testing.assert_array_equal(out != 0, reference(q * 0, k, v, cotangent, **options)[0] != 0)
    assert 0.47 < (out != 0).mean() < 0.53
    assert 0.45 < ((out[:, :, 0] != 0) == (out[:, :, 1] != 0)).mean() < 0.55


@pytest.mark.parametrize("path", OURS)
def test_under_vmap_and_checkpoint(path):
    arrays = random_arrays(2, 70, 70, heads=2, kv_heads=1, dtype=DTYPES[path][0])
    ids = np.array([[1] * 30 + [2] * 40, [5] * 60 + [0] * 10], np.int32)
    with running(path, detect_races=False) as implementation:

        def one_row(q, k, v, ids):
            options = {"causal": True, "segment_ids": ids[None], "implementation": implementation}
            return dot_product_attention(q[None], k[None], v[None], **options)[0]

        attend = jax.checkpoint(lambda q, k, v: jax.vmap(one_row)(q, k, v, ids))
        got = jax.device_get(jit(functools.partial(output_and_gradients, attend))(*arrays))
    assert_close(got, reference(*arrays, causal=True, segment_ids=ids))


SHAPES = [((2, 1, 60, 70), (1, 4, 60, 70)), ((70,), (2, 1, 1, 70)), ((2, 4, 60, 1), (60, 1)), ((), (2, 4, 60, 70))]


@pytest.mark.parametrize(
    ("path", "mask_shape", "bias_shape"),
    cases([(path, *pair) for path in OURS[:2] for pair in SHAPES], lambda _, *pair: pair in SHAPES[:2]),
)
def test_dense_masks_and_biases_broadcast_and_biases_have_gradients(path, mask_shape, bias_shape):
    rng = np.random.default_rng(0)
    q, k, v, cotangent = random_arrays(2, 60, 70, heads=4, kv_heads=2, dim=8)
    v, cotangent = v[..., :5], cotangent[..., :5]
    bias = rng.standard_normal(bias_shape).astype(np.float32)
    options = {"mask": rng.random(mask_shape) < 0.7, "window": 55, "dropout_rate": 0.2}
    options["dropout_seeds"] = np.array([1, 2], np.uint32)

    @jit
    def both(*arrays):
        out, pull = jax.vjp(lambda q, k, v, bias: dot_product_attention(q, k, v, bias=bias, **options), *arrays)
        return out, *pull(cotangent)

    with running(path) as options["implementation"]:
        *got, d_bias = both(q, k, v, bias)
    del options["implementation"]
    *expected, d_scores = reference(q, k, v, cotangent, bias=bias, **options)
    assert_close(got, expected)
    shared = tuple(axis for axis in range(-4, 0) if -axis > bias.ndim or bias.shape[axis] == 1)
    np.testing.assert_allclose(d_bias, d_scores.sum(shared).reshape(bias_shape), atol=1e-4)


@pytest.mark.parametrize("path", OURS[:2])
def test_a_bias_may_hide_keys_with_infinite_or_huge_values(path):
    bias = np.zeros((60, 60), np.float32)
    bias[0], bias[1], bias[2, :50], bias[3, 5:] = -np.inf, -1e30, -np.inf, np.finfo(np.float32).min
    check(path, *random_arrays(1, 60, 60, dim=8), bias=bias)


def test_ready_made_ranges_a_learned_scale_and_forward_mode():
    q, k, v, tangent = random_arrays(1, 6, 6, dim=8)

    def attend(scale):
        return dot_product_attention(
            q, k, v, ranges=key_ranges(1, 6, 6, causal=True), scale=scale, implementation="xla"
        )

    with jax.default_matmul_precision("highest"):
        out, slope = jit(lambda scale: jax.jvp(attend, (scale,), (1.0,)))(0.5)
    expected = [reference(q, k, v, tangent, causal=True, scale=scale)[0] for scale in (0.5, 0.5 + 1e-6)]
    assert_close([out, slope], [expected[0], (expected[1] - expected[0]) / 1e-6])


def test_attention_weights_are_those_that_the_values_get():
    q, k, _, _ = random_arrays(1, 5, 8, heads=2, kv_heads=1, dim=8)
    one_hot, options = np.eye(8)[None, :, None], {"causal": True, "window": 3}
    with jax.default_matmul_precision("highest"):
        weights = attention_weights(q, k, key_ranges(1, 5, 8, **options))
    assert_close([weights], [reference(q, k, one_hot, q, **options)[0].swapaxes(1, 2)])


def test_memory_is_linear_in_length():
    x = jax.ShapeDtypeStruct((1, 32768, 2, 64), jnp.float32)  # 16 MiB, where the scores would take 8 GiB
    both = functools.partial(output_and_gradients, dot_product_attention, causal=True, implementation="xla")
    used = jit(both).lower(x, x, x, x).compile().memory_analysis()
    assert used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes < 2**29


@pytest.mark.parametrize("path", ["blockwise", "tpu"])
def test_blocks_outside_a_window_are_never_read(path):
    # A zero weight times NaN is NaN, so any block that is read and masked would show.
    q, k, v, cotangent = random_arrays(1, 128, 1536)
    expected = reference(q, k, v, cotangent, causal=True, window=20)
    k[:, :1024] = v[:, :1024] = np.nan
    assert_close(run(path, q, k, v, cotangent, detect_races=False, causal=True, window=20), expected)


def test_decoding_with_a_dense_mask_builds_no_ranges_loop_or_kernel():
    q, k, v, _ = random_arrays(2, 4, 100_000, dim=1)
    with running("tpu"):
        program = str(jax.make_jaxpr(lambda mask: dot_product_attention(q, k, v, mask=mask))(np.ones(100_000, bool)))
    assert "dot_general" in program
    assert not any(word in program for word in ("iota", "while", "scan", "pallas_call"))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices have their own kernels for this")
def test_a_cpu_multiplies_in_bfloat16_in_the_backward_pass_too():
    q, k, v, _ = (jnp.asarray(x, jnp.bfloat16) for x in random_arrays(2, 16, 16))
    gradient = jax.grad(lambda *qkv: dot_product_attention(*qkv).astype(jnp.float32).sum(), (0, 1, 2))
    matmuls = re.findall(r"dot_general.*: \((.*)\) ->", jax.jit(gradient).lower(q, k, v).as_text())
    assert len(matmuls) >= 5
    assert all(operands.count("xbf16>") == 2 for operands in matmuls)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": zeros(3, 4, 8)}, r"q must be \[batch, length, heads, head_dim\]"),
        ({"k": zeros(2, 0, 2, 8)}, "no empty axis"),
        ({"q": zeros(2, 3, 4, 8, dtype=int)}, "q must be floating point"),
        ({"v": zeros(2, 6, 2, 8)}, "k and v must have the same batch, length and heads"),
        ({"q": zeros(2, 3, 4, 16)}, "same batch and head size"),
        ({"q": zeros(2, 3, 3, 8)}, "3 query heads must be a multiple of the 2"),
        ({"mask": zeros(3, 5)}, "mask must be boolean"),
        ({"mask": zeros(2, 5, dtype=bool)}, r"mask of shape \(2, 5\) does not broadcast"),
        ({"bias": zeros(3, 5, dtype=bool)}, "bias must be floating point"),
        ({"bias": zeros(1, 2, 4, 3, 5)}, "does not broadcast"),
        ({"dropout_rate": 1.0}, "under 1"),
        ({"dropout_rate": 0.1, "dropout_seeds": zeros(3, dtype=np.uint32)}, "2 uint32 values"),
        ({"ranges": (0, 1)}, "must come from key_ranges"),
        ({"ranges": (0, 1), "causal": True}, "give them to key_ranges"),
        ({"implementation": "flash"}, "one of auto, pallas, cudnn, splash, xla, not 'flash'"),
        ({"implementation": "pallas", "mask": True}, "not a dense mask"),
        ({"implementation": "pallas", "bias": 0.5}, "only the XLA path takes a dense bias"),
        ({"implementation": "cudnn", "v": zeros(2, 5, 2, 4)}, "values of another head size"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**{"q": zeros(2, 3, 4, 8), "k": zeros(2, 5, 2, 8), "v": zeros(2, 5, 2, 8)} | arguments)


def test_ranges_for_another_shape_are_refused():
    x = zeros(2, 3, 1, 8)
    with pytest.raises(ValueError, match=r"\(2, 3, 4\), not \(2, 3, 3\)"):
        dot_product_attention(x, x, x, ranges=key_ranges(2, 3, 4))
