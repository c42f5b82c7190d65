"""JAX's Splash attention behind our masks: in the interpreter, or on a TPU."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from tests.kernels.attention_reference import ON_CPU, assert_close, call, jit, mask_options, random_arrays, reference
from transformer_jax.kernels.attention import dispatch, dot_product_attention, interpret, key_ranges, registry, splash
from transformer_jax.kernels.attention.meshes import Operands
from transformer_jax.kernels.attention.ranges import Pattern
from transformer_jax.kernels.attention.verify import output_and_gradients

pytestmark = pytest.mark.skipif(jax.default_backend() == "gpu", reason="Splash needs a TPU, or a CPU to interpret it")


def check(queries, keys, **options):
    arrays = random_arrays(2, queries, keys, heads=2, kv_heads=1, dtype="bfloat16")
    attend = functools.partial(dot_product_attention, implementation="splash", **options)
    with interpret("tpu") if ON_CPU else contextlib.nullcontext():
        got = jit(functools.partial(output_and_gradients, attend))(*arrays)
    assert_close(got, reference(*arrays, **options))


def test_queries_that_see_nothing_give_zeros_and_pass_on_no_gradient():
    ids = np.repeat([[2, 0, 1, 3]], [40, 20, 60, 30], axis=1).repeat(2, axis=0)
    check(150, 100, causal=True, segment_ids=ids, kv_segment_ids=ids[:, :100], soft_cap=3.0)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.data(), st.sampled_from([(128, 128), (300, 300), (100, 290), (290, 100), (256, 128), (1, 130)]))
def test_random_masks_match_the_reference(data, lengths):
    options = data.draw(mask_options(2, *lengths))
    options.pop("prefix_lengths", None)
    check(*lengths, **options)


@pytest.mark.parametrize("chip", ["TPU v5 lite", pytest.param("TPU7x", marks=pytest.mark.slow)])
def test_long_rows_get_large_blocks_and_one_backward_kernel(chip):
    x = jax.ShapeDtypeStruct((1, 4096, 2, 128), jnp.bfloat16)

    def attend(kernel, q, k, v):
        operands = Operands(q, k, v, key_ranges(1, 4096, 4096, causal=True), None, None, None)
        return dispatch.attend(operands, kernel, None, dispatch.Options(1.0, 0.0, None))

    mesh = AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=AbstractDevice(chip, 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        kernels = registry.candidates("splash", call(dim=128, length=4096, pattern=Pattern(causal=True)))
        assert kernels[0].variant == splash.Variant(1024, 1024, fused_backward=True)
        for kernel in kernels:
            both = functools.partial(output_and_gradients, functools.partial(attend, kernel))
            module = jax.jit(both).trace(x, x, x, x).lower(lowering_platforms=("tpu",)).as_text()
            assert module.count("@tpu_custom_call") == (2 if kernel.variant.fused_backward else 3)
