"""What can be known of the TPU kernel without a TPU: that it lowers for each chip, and fits its memory."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.kernels.attention_reference import call, cases
from transformer_jax.kernels.attention import dot_product_attention, key_ranges, tpu
from transformer_jax.kernels.attention.verify import output_and_gradients

CHIPS = {"TPU v4": 2, "TPU v5 lite": 1, "TPU v5p": 2, "TPU v6 lite": 1, "TPU7x": 1}  # and their cores
SCOPED_VMEM = 16 * 2**20  # the least that any of them gives a kernel without being asked


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def tiled_bytes(var):
    """The size of a value in whole (8, 128) tiles of 32-bit words. Scalars take no VMEM."""
    if len(var.aval.shape) < 2:
        return 0
    *_, rows, columns = var.aval.shape
    return math.ceil(rows * var.aval.dtype.itemsize / 32) * math.ceil(columns / 128) * 4096


def peak_bytes(jaxpr):
    """The most that is live at once if no two operations are fused, which overstates what the compiler needs."""
    last_use = {var: i for i, equation in enumerate(jaxpr.eqns) for var in equation.invars if isinstance(var, Var)}
    live, peak = [], 0
    for i, equation in enumerate(jaxpr.eqns):
        live = [var for var in live if last_use.get(var, -1) >= i] + list(equation.outvars)
        inner = max(map(peak_bytes, jaxprs_in_params(equation.params)), default=0)
        peak = max(peak, sum(map(tiled_bytes, live)) + inner)
    return peak


@pytest.mark.parametrize(
    ("chip", "dtype", "length", "dim"),
    cases(
        [
            (chip, *shape)
            for chip in CHIPS
            for shape in (("float32", 8192, 128), ("bfloat16", 1000, 64), ("bfloat16", 1, 24), ("bfloat16", 256, 128))
        ],
        lambda chip, _, length, __: length == (8192 if chip == "TPU v4" else 1000),
    ),
)
def test_lowers_within_each_chips_memory(chip, dtype, length, dim):
    q, k = (jax.ShapeDtypeStruct((2, length, heads, dim), jnp.dtype(dtype)) for heads in (4, 2))
    options = {"causal": True, "dropout_rate": 0.1, "dropout_seeds": np.array([1, 2], np.uint32)}
    attend = jax.checkpoint(functools.partial(dot_product_attention, **options))
    device = AbstractDevice(device_kind=chip, num_cores=CHIPS[chip], platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device)):
        traced = jax.jit(functools.partial(output_and_gradients, attend)).trace(q, k, k, q)
        module = traced.lower(lowering_platforms=("tpu",)).as_text()
        capacity = min(pltpu.get_tpu_info().vmem_capacity_bytes, SCOPED_VMEM)
    assert all(f"attention_{name}_kernel" in module for name in ("forward", "dq", "dkv"))

    kernels = [e.params["jaxpr"] for e in equations(traced.jaxpr.jaxpr) if e.primitive.name == "pallas_call"]
    assert len(kernels) >= 3
    for kernel in kernels:
        buffers = 2 * sum(map(tiled_bytes, kernel.invars))  # the pipeline keeps two of each
        assert buffers + peak_bytes(kernel) < capacity


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_lowers_on_a_mesh(kind):
    types = (AxisType.Auto if kind == AxisType.Manual else kind,) * 2
    mesh = AbstractMesh((2, 2), ("data", "model"), types, abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    spec = P("data", None, "model")
    x = jax.ShapeDtypeStruct((2, 128, 2, 64), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    both = functools.partial(output_and_gradients, dot_product_attention, causal=True)
    if kind == AxisType.Manual:
        both = jax.shard_map(both, mesh=mesh, in_specs=spec, out_specs=spec)
    assert jax.jit(both).trace(x, x, x, x).lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 3


def test_a_window_needs_as_few_steps_in_a_long_row_as_in_a_short_one():
    for spans in key_ranges(1, 65536, 65536, causal=True, window=256):
        _, count = tpu._walk(spans, tpu.BLOCK, tpu.BLOCK)
        assert count.max() == 2


def test_says_what_it_cannot_take():
    assert tpu.unsupported(call(jnp.bfloat16, 128)) is None
    assert "not float16" in tpu.unsupported(call(jnp.float16, 64))
    assert "up to 128, not 256" in tpu.unsupported(call(jnp.float32, 256))
