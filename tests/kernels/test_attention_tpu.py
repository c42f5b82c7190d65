"""The TPU kernel's ways to cut up its work, and that each lowers for every chip and fits its memory."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.kernels.attention_reference import (
    ON_CPU,
    assert_close,
    call,
    cases,
    jit,
    mask_options,
    races_found,
    random_arrays,
    reference,
)
from transformer_jax.kernels.attention import dot_product_attention, key_ranges, tpu
from transformer_jax.kernels.attention.ranges import Pattern
from transformer_jax.kernels.attention.tpu import Variant
from transformer_jax.kernels.attention.verify import output_and_gradients
from transformer_jax.kernels.dropout import fold

CHIPS = {"TPU v4": 2, "TPU v5 lite": 1, "TPU v5p": 2, "TPU v6 lite": 1, "TPU7x": 1}  # and their cores
SEEDS = np.arange(2**32 - 9, 2**32).astype(np.uint32)

runs_here = pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a TPU, or a CPU to interpret on")


def on_chip(chip):
    device = AbstractDevice(device_kind=chip, num_cores=CHIPS[chip], platform="tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device))


def both_passes(variant, dropout_rate=0.0, soft_cap=None, **mask):
    """A function from q, k, v and a cotangent to the kernel's output and gradients."""

    def attend(q, k, v):
        batch, queries, heads, dim = q.shape
        ranges = key_ranges(batch, queries, k.shape[1], **mask)
        seeds = fold(jnp.asarray(SEEDS[:batch, None]), jnp.arange(heads))
        options = {"scale": dim**-0.5, "dropout_rate": dropout_rate, "soft_cap": soft_cap, "variant": variant}
        return tpu.attend(q, k, v, ranges, seeds, **options)

    return functools.partial(output_and_gradients, attend)


def check(variant, arrays, detect_races=True, **options):
    with tpu.interpreted(detect_races) if ON_CPU else contextlib.nullcontext():
        run = jit(both_passes(variant, **options))
        got = jax.device_get(run(*arrays))
        if not ON_CPU:  # a chip must give the same bits again
            jax.tree.map(np.testing.assert_array_equal, jax.device_get(run(*arrays)), got)
    assert not (ON_CPU and detect_races and races_found())
    seeds = SEEDS[: len(arrays[0])] if options.get("dropout_rate") else None
    assert_close(got, reference(*arrays, dropout_seeds=seeds, **options))


@runs_here
def test_chunks_of_keys_add_up_to_the_whole_row():
    # The window leaves tiles out of each launch, and the last chunk is all padding.
    ids = np.array([[2] * 20 + [1] * 364 + [0] * 16], np.int32)
    arrays = random_arrays(1, 400, 400, heads=4, kv_heads=1, dim=32)
    options = {"causal": True, "window": 100, "segment_ids": ids, "dropout_rate": 0.2, "soft_cap": 1.5}
    check(Variant(128, 128, chunk=128), arrays, **options)


@runs_here
def test_short_rows_share_a_tile_and_keep_their_own_masks_and_dropout():
    arrays = random_arrays(5, 20, 32, heads=4, kv_heads=2, dim=24)
    real = (np.arange(32) < np.array([[32], [7], [0], [20], [31]])).astype(np.int32)
    options = {"kv_segment_ids": real, "dropout_rate": 0.3}
    check(None, arrays, detect_races=False, **options)
    (forward, _) = kernels_in(jax.make_jaxpr(both_passes(None, **options))(*arrays).jaxpr)
    assert math.prod(forward["grid_mapping"].grid) == 2


@runs_here
@pytest.mark.slow
@settings(max_examples=20)
@given(st.data())
def test_any_variant_serves_any_call(data):
    lengths = st.sampled_from([1, 30, 64, 128, 250, 384, 520])
    batch, queries, keys = data.draw(st.integers(1, 3)), data.draw(lengths), data.draw(lengths)
    heads, kv_heads = data.draw(st.sampled_from([(1, 1), (4, 1), (4, 2), (6, 2), (3, 3)]))
    dim, dtype = data.draw(st.sampled_from([(8, "float32"), (80, "float32"), (64, "bfloat16"), (256, "bfloat16")]))
    sizes = st.sampled_from([128, 256, 512])
    variant = data.draw(st.builds(Variant, sizes, sizes, st.integers(1, 6), sizes))
    options = data.draw(mask_options(batch, queries, keys))
    options["dropout_rate"] = data.draw(st.sampled_from([0.0, 0.3]))
    options["soft_cap"] = data.draw(st.sampled_from([None, 2.0]))
    arrays = random_arrays(batch, queries, keys, heads, kv_heads, dim, dtype)
    check(variant, arrays, detect_races=batch * heads * queries < 2000, **options)


def test_two_products_forward_five_backward_and_no_mask_on_a_wholly_visible_block():
    program = jax.make_jaxpr(both_passes(Variant(128, 128), causal=True))(*random_arrays(1, 256, 256))
    for kernel, products in zip(kernels_in(program.jaxpr), (2, 5), strict=True):
        (choice,) = (e for e in equations(kernel["jaxpr"]) if e.primitive.name == "cond")
        masked, whole = ([e.primitive.name for e in equations(b.jaxpr)] for b in choice.params["branches"])
        assert "select_n" in masked
        assert not {"select_n", "iota", "lt"} & set(whole)
        assert whole.count("dot_general") == masked.count("dot_general") == products
        assert kernel["cost_estimate"].flops == products * 2 * 256 * 256 * 64


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def kernels_in(jaxpr):
    return [e.params for e in equations(jaxpr) if e.primitive.name == "pallas_call"]


def tiled_bytes(var):
    """The size of a value in whole (8, 128) tiles of 32-bit words. Scalars take no VMEM."""
    if len(var.aval.shape) < 2:
        return 0
    *outer, rows, columns = var.aval.shape
    return math.prod(outer) * math.ceil(rows * var.aval.dtype.itemsize / 32) * math.ceil(columns / 128) * 4096


def peak_bytes(jaxpr):
    """The most that is live at once if no two operations are fused, which overstates what the compiler needs."""
    last_use = {var: i for i, equation in enumerate(jaxpr.eqns) for var in equation.invars if isinstance(var, Var)}
    live, peak = [], 0
    for i, equation in enumerate(jaxpr.eqns):
        live = [var for var in live if last_use.get(var, -1) >= i] + list(equation.outvars)
        inner = max(map(peak_bytes, jaxprs_in_params(equation.params)), default=0)
        peak = max(peak, sum(map(tiled_bytes, live)) + inner)
    return peak


SHAPES = {
    "long": call("bfloat16", 128, 8192),
    "very long": call("bfloat16", 64, 2**18, soft_cap=30.0),
    "wide": call("float32", 256, 4096, dropout_rate=0.1, soft_cap=30.0),
    "uneven": call("bfloat16", 64, 1000, heads=12, kv_heads=12, dropout_rate=0.1),
    "sentences": call("bfloat16", 64, 256, heads=8, kv_heads=8, dropout_rate=0.1, soft_cap=30.0),
    "one key head": call("bfloat16", 256, 8192, batch=1, heads=8, kv_heads=1),
    "one token": call("bfloat16", 24, 1),
}


@pytest.mark.parametrize(
    ("chip", "shape"),
    cases(
        [(chip, shape) for chip in CHIPS for shape in SHAPES],
        lambda *case: case in (("TPU v4", "wide"), ("TPU v5p", "long"), ("TPU v6 lite", "one token")),
    ),
)
def test_every_variant_lowers_within_the_chips_memory(chip, shape):
    c = SHAPES[shape]
    q, k = (jax.ShapeDtypeStruct((c.batch, c.keys, n, c.head_dim), jnp.dtype(c.dtype)) for n in (c.heads, c.kv_heads))
    with on_chip(chip):
        variants = tpu.variants(c)
        assert 1 <= len(set(map(str, variants))) == len(variants) <= 4
        for variant in variants:
            traced = jax.jit(both_passes(variant, c.dropout_rate, c.soft_cap, causal=True)).trace(q, k, k, q)
            assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 2
            for kernel in kernels_in(traced.jaxpr.jaxpr):
                buffers = list(map(tiled_bytes, kernel["jaxpr"].invars))
                pipelined = buffers[: -kernel["grid_mapping"].num_scratch_operands]  # there are two of each of these
                needed = sum(buffers) + sum(pipelined) + peak_bytes(kernel["jaxpr"])
                assert needed < kernel["compiler_params"].vmem_limit_bytes < pltpu.get_tpu_info().vmem_capacity_bytes
                assert math.prod(kernel["grid_mapping"].grid[:2]) >= CHIPS[chip]  # each core has work


def test_blocks_are_as_large_as_vmem_allows_and_small_heads_share_a_step():
    best = {}
    for chip in CHIPS:
        with on_chip(chip):
            best[chip] = str(tpu.variants(SHAPES["long"])[0])
            assert tpu.variants(SHAPES["uneven"])[0].heads == 2
            assert str(tpu.variants(SHAPES["long"]._replace(pattern=Pattern(segments="self")))[0]) == "512x512"
    assert best == dict.fromkeys(CHIPS, "1024x1024") | {"TPU v4": "512x512"}


def test_memory_is_linear_in_length():
    def largest_array(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.bfloat16)
        program = jax.make_jaxpr(both_passes(Variant(512, 512, chunk=2048), causal=True))(x, x, x, x)
        return max(math.prod(var.aval.shape) for e in equations(program.jaxpr) for var in e.outvars)

    assert largest_array(2**20) == 2**20 * 2 * 64


def test_lowers_under_checkpoint_and_with_64_bit_types():
    x = jax.ShapeDtypeStruct((2, 256, 2, 64), jnp.bfloat16)
    with on_chip("TPU v5 lite"), jax.enable_x64():
        ranges = functools.partial(key_ranges, 2, 256, 256, causal=True)
        options = {"scale": 1.0, "dropout_rate": 0.1, "variant": Variant(128, 128, chunk=128)}
        attend = jax.checkpoint(lambda *qkv: tpu.attend(*qkv, ranges(), jnp.ones((2, 2), jnp.uint32), **options))
        traced = jax.jit(functools.partial(output_and_gradients, attend)).trace(x, x, x, x)
        assert "attention_backward_kernel" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("kind", "length"),
    [(AxisType.Auto, 128), (AxisType.Explicit, 128), (AxisType.Manual, 128), (AxisType.Manual, 2**17)],
)
def test_lowers_on_a_mesh(kind, length):
    types = (AxisType.Auto if kind == AxisType.Manual else kind,) * 2
    mesh = AbstractMesh((2, 2), ("data", "model"), types, abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    spec = P("data", None, "model")
    x = jax.ShapeDtypeStruct((2, length, 2, 64), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    both = functools.partial(output_and_gradients, dot_product_attention, causal=True)
    if kind == AxisType.Manual:
        both = jax.shard_map(both, mesh=mesh, in_specs=spec, out_specs=spec)
    assert jax.jit(both).trace(x, x, x, x).lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 2


def test_says_what_it_cannot_take():
    assert tpu.unsupported(call(jnp.bfloat16, 256, soft_cap=50.0)) is None
    assert "not float16" in tpu.unsupported(call(jnp.float16, 64))
    assert "up to 256, not 512" in tpu.unsupported(call(jnp.float32, 512))
    assert "scalar memory" in tpu.unsupported(call(batch=2**16))
