"""Quantized weights, against the floating-point matrices that they stand for."""

import re
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from transformer_jax.kernels.experts import one_expert
from transformer_jax.kernels.int8 import rotation
from transformer_jax.parallel.mesh import AXES, make_mesh
from transformer_jax.weights import lazy
from transformer_jax.weights.low_rank import LowRank
from transformer_jax.weights.matmul import lookup, matmul
from transformer_jax.weights.quantize import quantized
from transformer_jax.weights.roles import ROLES

UP = ROLES["(up|gate)/kernel"]
DOWN = ROLES["down/kernel"]
EXPERTS = ROLES["experts/down/kernel"]
TABLE = ROLES["tokens|unembedding|embedding"]
TPU = AbstractMesh((1,) * 5, AXES, (AxisType.Auto,) * 5, abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def int8(weight, role, platform="cpu", input_bytes=1):
    mesh = make_mesh(devices=jax.devices()[:1])
    if platform != "cpu":
        mesh = types.SimpleNamespace(devices=np.array([types.SimpleNamespace(platform=platform)]))
    return lazy.in_memory(quantized(weight, role, mesh, input_bytes))


def error(found, expected):
    """The relative error. Rounding normal numbers to 8 bits gives about 0.006, and rounding both operands 0.009."""
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 64), (5, 35), (80, 48)])
def test_a_matmul_is_right_to_eight_bits(tokens, inputs):
    x, matrix = normal(tokens, 1, inputs), normal(inputs, 40, seed=1) * np.logspace(-6, 3, 40, dtype=np.float32)
    found = jax.jit(matmul)(x, int8(matrix, UP))
    sizes = np.abs(matrix).mean(axis=0)
    assert error(found / sizes, x @ matrix / sizes) < 0.012


@pytest.mark.parametrize("tokens", [1, 80])
def test_with_two_bytes_for_an_input_only_the_weights_are_rounded(tokens):
    x, weight = normal(tokens, 64), int8(normal(64, 40, seed=1), UP, input_bytes=2)
    matrix = np.kron(np.eye(2), rotation(32)) @ weight.values.T * weight.scales
    assert error(jax.jit(matmul)(x, weight), x @ matrix) < 5e-5


def test_a_tokens_result_does_not_depend_on_its_batch():
    x, weight = normal(80, 128), int8(normal(128, 40, seed=1), UP)
    x[1] *= 1e6
    x[2] = np.nan
    x[3] = 0
    alone, few, many = (np.asarray(jax.jit(matmul)(x[:tokens], weight)) for tokens in (1, 5, 80))
    np.testing.assert_allclose(alone, many[:1], rtol=1e-6)
    np.testing.assert_allclose(few, many[:5], rtol=1e-6)
    assert np.isnan(many[2]).all() and not many[3].any() and np.isfinite(np.delete(many, 2, axis=0)).all()


def test_an_outlier_among_the_inputs_leaves_the_others_their_precision():
    x, matrix = normal(5, 128), normal(128, 40, seed=1)
    x[:, 7] = 60
    matrix[7] = 0
    assert error(jax.jit(matmul)(x, int8(matrix, UP)), x @ matrix) < 0.06  # 0.14 without the rotation


def test_a_down_projection_keeps_the_rows_of_its_largest_weights_whole():
    x, matrix = normal(5, 128), normal(128, 40, seed=1)
    x[:, 7] = 3000
    matrix[7] = 0
    matrix[7, 0] = 30
    found, expected = jax.jit(matmul)(x, int8(matrix, DOWN)), x @ matrix
    np.testing.assert_allclose(found[:, 0], expected[:, 0], rtol=1e-4)
    assert error(found[:, 1:], expected[:, 1:]) < 0.012


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_one_table_gives_rows_and_logits_whatever_its_rows_share(platform):
    table, x = normal(50, 64), normal(5, 64, seed=1)
    table[:, 3] = 0
    offset = 100 * normal(64, seed=2)
    weight = int8(table + offset, TABLE, platform)
    rows = lookup(weight, jnp.array([[4, 49, 50]]))[0]
    assert error(rows[:2] - offset, table[[4, 49]]) < 0.008 and np.isnan(rows[2]).all()
    assert error(jax.jit(matmul)(x, weight.T) - (x @ offset)[:, None], x @ table.T) < 0.012


def test_a_low_rank_update_goes_on_top():
    x, base, a, b = normal(5, 64), normal(64, 40, seed=1), normal(64, 2, seed=2), normal(2, 40, seed=3)
    assert error(jax.jit(matmul)(x, LowRank(int8(base, UP), a, b, 0.5)), x @ (base + 0.5 * a @ b)) < 0.012


def test_an_expert_is_read_in_strips(monkeypatch):
    monkeypatch.setattr(one_expert, "CACHED_ELEMENTS", 256)
    x, stack = normal(2, 64), normal(3, 64, 48, seed=1)
    multiply = jax.jit(lambda kernels, expert: one_expert.multiplier(kernels, expert, len(x))(x))
    weight = int8(stack, EXPERTS)
    assert error(multiply(weight, 2), x @ stack[2]) < 0.012
    assert "s8[48,64]" not in multiply.lower(weight, 2).compile().as_text()


def test_a_stack_is_read_once_and_a_matrix_at_a_time():
    matrix, reads = normal(512, 1024), []

    def read(index):
        reads.append(index)
        return matrix.copy()

    tracemalloc.start()
    int8(lazy.LazyArray((16, *matrix.shape), matrix.dtype, read, stacked_axes=1), DOWN)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reads == [(layer,) for layer in range(16)]
    assert peak < (16 / 4 + 3) * matrix.nbytes


def test_an_accelerator_widens_the_integers_for_one_plain_matmul():
    x, matrix = normal(5, 64).astype(jnp.bfloat16), normal(64, 40, seed=1)
    weight = int8(matrix, UP, "tpu")
    with jax.sharding.use_abstract_mesh(TPU):
        traced = jax.jit(matmul).trace(x, weight)
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    [operands] = re.findall(r"dot_general.*: \((.*)\) ->", program)
    assert operands == "tensor<5x64xbf16>, tensor<40x64xbf16>" and "transpose" not in program
    [found] = jax.core.eval_jaxpr(traced.jaxpr.jaxpr, traced.jaxpr.consts, x, *jax.tree.leaves(weight))
    assert error(np.float32(found), np.float32(x) @ matrix) < 0.008
