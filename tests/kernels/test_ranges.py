from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.kernels.attention_reference import mask_options, segment_rows, visible
from transformer_jax.kernels.attention import key_ranges
from transformer_jax.kernels.attention.ranges import Span, block_bounds


def assert_describes(ranges, mask):
    for (lo, hi), expected in ((jax.device_get(ranges.keys), mask), (jax.device_get(ranges.queries), mask.mT)):
        index = np.arange(expected.shape[-1])
        np.testing.assert_array_equal((lo[..., None] <= index) & (index < hi[..., None]), expected)
        np.testing.assert_array_equal(hi - lo, expected.sum(-1))
        assert not lo[lo == hi].any()


def check_random_mask(data, shape):
    options = data.draw(mask_options(*shape))
    assert_describes(key_ranges(*shape, **options), visible(*shape, **options))


@settings(max_examples=40)
@given(st.data(), st.sampled_from([(2, 9, 9), (2, 5, 11)]))
def test_ranges_describe_the_mask_both_ways(data, shape):
    check_random_mask(data, shape)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data(), st.sampled_from([(1, 1, 1), (2, 1, 7), (2, 7, 1), (3, 12, 12), (2, 13, 6), (1, 600, 600)]))
def test_ranges_describe_the_mask_at_many_shapes(data, shape):
    check_random_mask(data, shape)


@settings(max_examples=30)
@given(segment_rows(2, 7), segment_rows(2, 10), st.sampled_from([1, -1]))
def test_ids_matched_by_sorting_as_in_long_rows_describe_the_mask(q_ids, kv_ids, sign):
    ids = {"segment_ids": sign * q_ids, "kv_segment_ids": sign * kv_ids}
    options = ids | {"causal": True, "prefix_lengths": np.array([2, 0], np.int32)}
    with mock.patch("transformer_jax.kernels.attention.ranges.COMPARE_ALL_UP_TO", 0):
        assert " sort[" in str(jax.make_jaxpr(lambda: key_ranges(2, 7, 10, **options))())
        assert_describes(key_ranges(2, 7, 10, **options), visible(2, 7, 10, **options))


def test_long_rows_of_cross_attention_take_linear_memory():
    ids = jax.ShapeDtypeStruct((1, 2**15), np.int32)
    ranges = jax.jit(lambda q, k: key_ranges(1, 2**15, 2**15, segment_ids=q, kv_segment_ids=k))
    assert f"{2**15}x{2**15}" not in ranges.lower(ids, ids).as_text()


def test_each_packed_segment_has_its_own_prefix():
    ids, prefixes = np.array([[2, 2, 2, 1, 1, 1, 1, 0]]), np.array([[2, 2, 2, 3, 3, 3, 3, 0]])
    options = {"causal": True, "segment_ids": ids, "prefix_lengths": prefixes}
    ranges = key_ranges(1, 8, 8, **options)
    assert ranges.keys.hi.tolist() == [[2, 2, 3, 6, 6, 6, 7, 0]]
    assert_describes(ranges, visible(1, 8, 8, **options))


def test_a_traced_window_a_huge_one_and_a_boolean_padding_mask():
    assert_describes(jax.jit(lambda w: key_ranges(1, 4, 4, window=w))(2), visible(1, 4, 4, window=2))
    real = np.array([[False, True, True, False]])
    assert_describes(key_ranges(1, 4, 4, window=2**31 - 1, kv_segment_ids=real), visible(1, 4, 4, kv_segment_ids=real))


def test_block_bounds_leave_out_empty_ranges():
    bounds = block_bounds(Span(np.array([[0, 5, 0, 0, 7]]), np.array([[0, 9, 0, 0, 8]])), 2)
    assert (bounds.lo.tolist(), bounds.hi.tolist()) == ([[5, 0, 7]], [[9, 0, 8]])


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_ranges_keep_their_rows_split_on_an_explicit_mesh():
    mesh, ids = jax.make_mesh((2,), ("rows",)), np.array([[1, 1, 2, 0], [3, 1, 1, 1]], np.int32)
    with jax.set_mesh(mesh):
        ranges = key_ranges(2, 4, 4, causal=True, segment_ids=jax.device_put(ids, P("rows")), prefix_lengths=2)
    assert ranges.keys.lo.sharding.is_equivalent_to(NamedSharding(mesh, P("rows")), 2)
    assert_describes(ranges, visible(2, 4, 4, causal=True, segment_ids=ids, prefix_lengths=2))


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (3, {"window": 0}, "at least 1"),
        (3, {"window": 1.5}, "whole number"),
        (3, {"prefix_lengths": 1}, "needs causal=True"),
        (3, {"prefix_lengths": [1, 2], "causal": True}, "prefix_lengths must be integers of shape"),
        (3, {"segment_ids": [[1, 2, 1]]}, "segment 1 of row 0 is not one contiguous run"),
        (3, {"segment_ids": [[1, 0, 1]]}, "not one contiguous run"),
        (3, {"segment_ids": [[1.0, 1.0, 2.0]]}, "must be integers"),
        (3, {"segment_ids": [1, 1, 2]}, r"shape \(3,\), not \(1, 3\)"),
        (3, {"kv_segment_ids": [[1, 1, 2]]}, "only 0 and 1"),
        (4, {"segment_ids": [[1, 1, 2]]}, "needs kv_segment_ids"),
    ],
)
def test_bad_arguments_are_named(keys, options, message):
    with pytest.raises(ValueError, match=message):
        key_ranges(1, 3, keys, **options)
