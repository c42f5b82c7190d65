"""Compiles the Hopper kernel to machine code for an H100. It needs `jax[cuda13-local]` and nvcc, but no GPU."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.kernels import h100
from tests.kernels.attention_reference import call
from transformer_jax.kernels.attention import gpu, key_ranges

pytestmark = h100.COMPILES

KERNELS = {"attention_backward_keys", "attention_backward_queries", "attention_forward"}
BATCH, HEADS = 4, 8
# What a multiprocessor has, and the shared memory that each program takes besides its own.
REGISTERS, SHARED_BYTES, RESERVED_BYTES = 65_536, 233_472, 1_024


@pytest.fixture
def dump(tmp_path, monkeypatch):
    return h100.dump_reports(tmp_path, monkeypatch)


def h100s(count):
    return jax.sharding.Mesh(h100.devices(count), ("batch",), axis_types=(AxisType.Auto,))


def compile_with_gradients(
    queries, keys, *, kv_heads=HEADS, dim=64, dtype=jnp.bfloat16, rate=0.0, transform=lambda f: f, mesh=None, **options
):
    def attend(q, k, v, ranges, seeds):
        return gpu.attend(q, k, v, ranges, seeds, scale=dim**-0.5, dropout_rate=rate, **options)

    def run(q, k, v, d_out, ranges, seeds):
        out, pull_back = jax.vjp(lambda *qkv: transform(attend)(*qkv, ranges, seeds), q, k, v)
        return out, pull_back(d_out)

    q = jax.ShapeDtypeStruct((BATCH, queries, HEADS, dim), dtype)
    k = jax.ShapeDtypeStruct((BATCH, keys, kv_heads, dim), dtype)
    ranges = jax.eval_shape(lambda: key_ranges(BATCH, queries, keys))
    seeds = jax.ShapeDtypeStruct((BATCH, HEADS), jnp.uint32)
    by_row = NamedSharding(mesh or h100s(1), P("batch"))
    return jax.jit(run, in_shardings=by_row).lower(q, k, k, q, ranges, seeds).compile()


def check_reports(dump):
    """Fails on slow code, and returns how many programs of each kernel fit on a multiprocessor."""
    resident = {}
    for path in dump.glob("*.ptxas"):
        report = path.read_text()
        assert h100.NO_SPILLS in report, report
        # The assembler mentions wgmma or the warpgroup only when it serializes them or has to add a wait.
        assert not re.search("wgmma|warpgroup|Performance Loss", report), report
        registers = int(re.search(r"Used (\d+) registers", report)[1])
        kernel = path.stem.rpartition("_")[0]
        resources = next(dump.glob(f"{kernel}_*.resources.txt")).read_text()
        shared = int(re.search(r"smem_scratch_bytes=(\d+)", resources)[1])
        by_registers = REGISTERS // (128 * (registers + -registers % 8))
        resident[kernel] = min(by_registers, SHARED_BYTES // (shared + RESERVED_BYTES))
    assert set(resident) - {"attention_backward_values"} == KERNELS
    return resident


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "dtype"), [(256, 240, HEADS, jnp.bfloat16), (1000, 4097, 2, jnp.float16)]
)
def test_compiles_to_fast_code(dump, queries, keys, kv_heads, dtype, dim, rate):
    compile_with_gradients(queries, keys, kv_heads=kv_heads, dim=dim, dtype=dtype, rate=rate)
    # A program that is alone on its multiprocessor leaves the tensor cores idle during its softmax.
    assert min(check_reports(dump).values()) >= 2


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("soft_cap", [None, 50.0])
@pytest.mark.parametrize(
    ("dim", "variant"),
    [(dim, variant) for dim in (64, 128, 192, 256) for variant in gpu.variants(call(dim=dim, length=1000))],
    ids=str,
)
def test_every_variant_compiles_to_fast_code(dump, dim, variant, soft_cap, rate):
    compile_with_gradients(1000, 1000, kv_heads=2, dim=dim, rate=rate, soft_cap=soft_cap, variant=variant)
    assert min(check_reports(dump).values()) >= (2 if dim <= 128 else 1)


def test_compiles_with_64_bit_types_enabled(dump):
    with jax.enable_x64():
        compile_with_gradients(240, 240, kv_heads=2, rate=0.1, soft_cap=50.0)
    check_reports(dump)


@pytest.mark.parametrize(("queries", "keys", "dim"), [(1, 127, 32), (127, 1, 80)])
def test_compiles_for_odd_shapes_and_one_key_head(dump, queries, keys, dim):
    compile_with_gradients(queries, keys, kv_heads=1, dim=dim, rate=0.1)
    check_reports(dump)


def test_compiles_under_vmap(dump):
    def in_pairs(attend):
        def run(*arguments):
            out = jax.vmap(attend)(*jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[1:]), arguments))
            return out.reshape(BATCH, *out.shape[2:])

        return run

    compile_with_gradients(240, 240, rate=0.1, transform=in_pairs)
    check_reports(dump)


def test_compiles_under_checkpoint_and_shard_map_without_communication(dump):
    mesh = h100s(2)

    def sharded(attend):
        return jax.checkpoint(jax.shard_map(attend, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))

    compiled = compile_with_gradients(240, 240, rate=0.1, transform=sharded, mesh=mesh)
    check_reports(dump)
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())
