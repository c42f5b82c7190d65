"""Compiles the row kernels, and the training step around them, for H100s."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding

from tests.kernels import h100
from transformer_jax.kernels import rows
from transformer_jax.kernels.norm import add_norm
from transformer_jax.parallel import sharding
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tools.plan.collectives import collective_bytes

pytestmark = h100.COMPILES


@pytest.fixture
def dump(tmp_path, monkeypatch):
    return h100.dump_reports(tmp_path, monkeypatch)


def compile_for_one(function, *shapes):
    one = NamedSharding(make_mesh(devices=h100.devices(1)), jax.P())
    jax.jit(function, in_shardings=one).lower(*shapes).compile()


def kernels_without_spills(dump):
    for path in dump.glob("*.ptxas"):
        assert h100.NO_SPILLS in path.read_text(), path.read_text()
    return {path.stem.rpartition("_")[0] for path in dump.glob("*.ptxas")}


@pytest.mark.parametrize(
    ("width", "centred", "rate"),
    [(128, False, 0.1), (768, True, 0), (896, True, 0.1), (1024, True, 0.1), (1920, True, 0.1), (2048, True, 0.1)],
)
def test_the_norm_compiles_without_spills(dump, width, centred, rate):
    from transformer_jax.kernels.rows.add_norm import backward, forward

    def run(x, seeds, scale):
        options = {"epsilon": 1e-5, "rate": rate}
        total, normed = forward(x, x, seeds, scale, scale if centred else None, **options)
        _, normed = forward(normed, None, None, scale, scale if centred else None, **options)
        return backward(total, normed, x, seeds, scale, centred=centred, **options)

    x, scale = jax.ShapeDtypeStruct((8, 256, width), jnp.bfloat16), jax.ShapeDtypeStruct((width,), jnp.float32)
    compile_for_one(run, x, jax.ShapeDtypeStruct((8, 256), jnp.uint32) if rate else None, scale)
    assert kernels_without_spills(dump) == {"add_norm_forward", "add_norm_backward"}


@pytest.mark.parametrize("vocab", [700, 50_257, rows.MAX_VOCABULARY])
def test_the_loss_compiles_without_spills(dump, vocab):
    from transformer_jax.kernels.rows.softmax_loss import losses_and_gradient

    logits = jax.ShapeDtypeStruct((512, vocab + -vocab % rows.VOCABULARY_MULTIPLE), jnp.bfloat16)
    per_token = (jax.ShapeDtypeStruct((512,), dtype) for dtype in (jnp.int32, jnp.float32))
    compile_for_one(lambda *arrays: losses_and_gradient(*arrays, vocab=vocab, smoothing=0.1), logits, *per_token)
    assert kernels_without_spills(dump) == {"softmax_loss"}


def test_both_compile_with_64_bit_types_enabled(tmp_path, monkeypatch):
    with jax.enable_x64():
        test_the_norm_compiles_without_spills(h100.dump_reports(tmp_path / "norm", monkeypatch), 768, True, 0.1)
        test_the_loss_compiles_without_spills(h100.dump_reports(tmp_path / "loss", monkeypatch), 5000)


def test_the_norm_on_a_mesh_only_sums_the_gradients_of_its_parameters(dump):
    def run(x, scale, seeds):
        both = functools.partial(add_norm, seeds=seeds, epsilon=1e-5, rate=0.1, row_kernels=True)
        results, pull_back = jax.vjp(jax.checkpoint(both), x, x, scale, scale)
        return pull_back(results)

    mesh = make_mesh(2, 2, 2, devices=h100.devices(8))
    x = jax.ShapeDtypeStruct((8, 256, 512), jnp.bfloat16, sharding=NamedSharding(mesh, sharding.RESIDUAL))
    seeds = jax.ShapeDtypeStruct((8,), jnp.uint32, sharding=NamedSharding(mesh, sharding.ROWS))
    with jax.set_mesh(mesh):
        hlo = jax.jit(run).lower(x, jax.ShapeDtypeStruct((512,), jnp.float32), seeds).compile().as_text()
    assert kernels_without_spills(dump) == {"add_norm_forward", "add_norm_backward"}
    assert collective_bytes(hlo) == {"all-reduce": 2 * 512 * 4}


@pytest.mark.parametrize(("count", "chunk"), [(1, 4096), (8, 2048)])
def test_the_base_step_runs_on_kernels_and_only_sums_gradients(dump, count, chunk):
    trainer, hlo = h100.one_layer_step("base", count)

    attention = {"attention_forward", "attention_backward_keys", "attention_backward_queries"}
    assert kernels_without_spills(dump) == {"add_norm_forward", "add_norm_backward", "softmax_loss", *attention}
    # Three attentions of three kernels, five norms of two, and the loss.
    assert len(re.findall(r'custom_call_target="mosaic_gpu', hlo)) == 3 * 3 + 5 * 2 + 1

    # The only wide arrays of a chunk are its logits and their gradient, in bfloat16, and the table's gradient.
    assert set(re.findall(r"(\w+)\[(?:1,)*(\d+),38912\]", hlo)) - {("f32", "512")} == {("bf16", str(chunk))}

    traffic, params = collective_bytes(hlo), trainer.abstract_state.params
    assert list(traffic) == (["all-reduce"] if count > 1 else [])
    # The tied table has a gradient from each of its three uses.
    floats = sum(x.size for x in jax.tree.leaves(params)) + 2 * params["embedding"]["tokens"].size
    assert sum(traffic.values()) <= 4 * floats


def test_a_pre_ln_block_leaves_no_norm_and_no_sum_of_gradients_to_xla(dump):
    _, hlo = h100.one_layer_step("gpt2")
    assert {"add_norm_forward", "add_norm_backward"} <= kernels_without_spills(dump)
    assert not re.search(r'rsqrt\(.*op_name="[^"]*(attention|feed_forward)_norm', hlo)
    assert not re.search(r'= bf16\[(32768|32,1024),768\]\S* add\(.*op_name="[^"]*add_any', hlo)
