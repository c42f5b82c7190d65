"""Attention on several devices: the results of one device, with no gather of q, k or v."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.kernels.attention_reference import (
    DTYPES,
    ON_CPU,
    assert_close,
    cases,
    jit,
    random_arrays,
    reference,
    running,
)
from transformer_jax.kernels.attention import attention_weights, dot_product_attention, key_ranges, meshes
from transformer_jax.kernels.attention.verify import output_and_gradients
from transformer_jax.parallel import sharding
from transformer_jax.parallel.mesh import make_mesh

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

PATHS = ("dense", "blockwise", "tpu", "gpu")
MOVES = ("all-gather", "all-to-all", "collective-permute")
OPTIONS = {
    "segment_ids": np.array([[2] * 50 + [1] * 70 + [0] * 8, [1] * 128], np.int32),
    "dropout_seeds": np.array([3, 4], np.uint32),
}


def inputs(path, kv_heads=2):
    return random_arrays(2, 128, 128, heads=4, kv_heads=kv_heads, dtype=DTYPES[path][0])


def both(implementation, arrays, options):
    fixed = {"causal": True, "dropout_rate": 0.2, "implementation": implementation}
    return output_and_gradients(dot_product_attention, *arrays, **options, **fixed)


def expected(arrays, **options):
    return reference(*arrays, **OPTIONS, **options, causal=True, dropout_rate=0.2)


def check_on_mesh(path, mesh, q_spec, kv_spec, kv_heads=2, set_mesh=True, **options):
    """Checks the results, and returns the collectives that moved floating-point arrays."""
    arrays = inputs(path, kv_heads)
    shardings = [NamedSharding(mesh, spec) for spec in (q_spec, kv_spec, kv_spec, q_spec)]
    placed = jax.device_put(arrays, shardings)
    with running(path, detect_races=False) as implementation, jax.set_mesh(mesh if set_mesh else None):
        function = jit(functools.partial(both, implementation), out_shardings=tuple(shardings[i] for i in (0, 0, 1, 2)))
        compiled = function.lower(placed, OPTIONS | options).compile()
        got = jax.device_get(compiled(placed, OPTIONS | options))
    assert_close(got, expected(arrays, **options))
    return {move for move in MOVES if re.search(rf"= \(?b?f\d+\[.* {move}(-start)?\(", compiled.as_text())}


def user_mesh(names, *types):
    return jax.make_mesh((2, 2), names, axis_types=types, devices=jax.devices()[:4])


def our_mesh(**sizes):
    return make_mesh(devices=jax.devices()[:4], **sizes)


@pytest.mark.parametrize("path", PATHS)
def test_batch_and_heads_on_our_mesh(path):
    assert not check_on_mesh(path, our_mesh(tensor=2), sharding.QUERIES, sharding.KEYS)


@pytest.mark.parametrize(("path",), cases([(path,) for path in PATHS], lambda path: path == "tpu"))
def test_split_queries_and_fewer_key_heads_than_devices(path):
    mesh = our_mesh(context=2, tensor=2)
    assert not check_on_mesh(path, mesh, sharding.QUERIES, P(sharding.BATCH), kv_heads=1)


@pytest.mark.parametrize(("path",), cases([(path,) for path in PATHS], lambda path: path == "dense"))
def test_each_device_takes_its_own_key_head(path):
    assert not check_on_mesh(path, our_mesh(tensor=4), sharding.QUERIES, P())


@pytest.mark.parametrize(
    ("path", "types"),
    cases(
        [(path, types) for path in PATHS for types in ("Explicit Explicit", "Auto Auto", "Explicit Auto")],
        lambda *case: case in (("blockwise", "Explicit Explicit"), ("tpu", "Auto Auto")),
    ),
)
def test_batch_and_heads_on_a_users_mesh(path, types):
    mesh, spec = user_mesh(("x", "y"), *(AxisType[name] for name in types.split())), P("x", None, "y")
    if types == "Explicit Auto":
        assert not check_on_mesh(path, mesh, spec, spec)
    else:  # the mesh may be set, or only be that of the arrays
        assert not check_on_mesh(path, mesh, spec, spec, set_mesh=path != "tpu")


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("spec", [P("y", None, "x"), P(None, None, ("x", "y"))])
def test_an_auto_layout_that_we_do_not_expect_is_not_gathered(path, spec):
    mesh = user_mesh(("x", "y"), AxisType.Auto, AxisType.Auto)
    assert "all-gather" not in check_on_mesh(path, mesh, spec, spec, kv_heads=4)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_auto_axes_go_where_they_divide():
    mesh = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices()[:8])
    with jax.set_mesh(mesh):
        assert meshes.find_layout(np.zeros((4, 1, 2, 1)))[1:4] == (("y",), (), ("x",))
    with jax.set_mesh(user_mesh(("data", "model"), AxisType.Auto, AxisType.Auto)):
        assert meshes.find_layout(np.zeros((8, 1, 8, 1)))[1:4] == (("data",), (), ("model",))


@pytest.mark.parametrize(("path",), cases([("dense",), ("blockwise",)], lambda path: path == "dense"))
def test_a_dense_mask_and_bias_with_queries_split_on_an_explicit_mesh(path):
    rng = np.random.default_rng(0)
    dense = {"mask": rng.random((2, 1, 128, 128)) < 0.8, "bias": rng.standard_normal((4, 128, 128)).astype(np.float32)}
    mesh = user_mesh(("x", "y"), AxisType.Explicit, AxisType.Explicit)
    assert not check_on_mesh(path, mesh, P(None, "x", "y"), P(None, None, "y"), **dense)


def test_attention_weights_on_an_explicit_mesh():
    q, k, _, _ = random_arrays(2, 4, 4, heads=2, kv_heads=1, dim=4)
    with jax.set_mesh(user_mesh(("x", "y"), AxisType.Explicit, AxisType.Explicit)):
        placed = jax.device_put((q, k), (P("x", None, "y"), P("x")))
        with jax.default_matmul_precision("highest"):
            weights = attention_weights(*placed, key_ranges(2, 4, 4, causal=True))
    one_hot = np.broadcast_to(np.eye(4)[:, None], k.shape)
    assert_close([weights], [reference(q, k, one_hot, q, causal=True)[0].swapaxes(1, 2)])


@pytest.mark.parametrize(
    ("path", "mapper"),
    cases(
        [(path, mapper) for path in PATHS for mapper in ("pmap", "shard_map")],
        lambda *case: case in (("blockwise", "shard_map"), ("tpu", "pmap")),
    ),
)
def test_inside_a_callers_pmap_or_shard_map(path, mapper):
    arrays = inputs(path)
    # JAX's TPU interpreters fail shard_map's type checks, so `test_lowers_on_a_mesh` covers those for that kernel.
    specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": not (ON_CPU and path == "tpu")}
    with running(path, detect_races=False) as implementation:
        function = functools.partial(both, implementation)
        if mapper == "pmap":
            got = [x[:, 0] for x in jax.pmap(function)(*jax.tree.map(lambda x: x[:, None], (arrays, OPTIONS)))]
        else:
            mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
            got = jit(jax.shard_map(function, mesh=mesh, **specs))(arrays, OPTIONS)
        got = jax.device_get(got)
    assert_close(got, expected(arrays))
