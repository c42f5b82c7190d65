"""The row kernels against their twins: in the interpreter with race detection or, with JAX_PLATFORMS=cuda, on a GPU."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.support import MODERN, random_params, small_config
from transformer_jax.data.batches import Batch
from transformer_jax.kernels import mosaic, rows
from transformer_jax.kernels.attention import interpret
from transformer_jax.kernels.loss import cross_entropy
from transformer_jax.kernels.norm import add_norm
from transformer_jax.kernels.tuning.trials import relative_error
from transformer_jax.models import build
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.tasks import task_for
from transformer_jax.tools.synthetic import NumberTokenizer

ON_CPU = jax.default_backend() == "cpu"
WHY_NOT = mosaic.uninterpretable() if ON_CPU else rows.unsupported(jnp.bfloat16)
pytestmark = pytest.mark.skipif(WHY_NOT is not None, reason=str(WHY_NOT))

ROUNDING = 6e-3  # a few roundings to bfloat16
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def running():
    with interpret("gpu") if ON_CPU else contextlib.nullcontext():
        yield


def on_mesh(axes):
    if (count := math.prod(axes.values())) > jax.device_count():
        pytest.skip(f"needs {count} devices")
    return jax.set_mesh(make_mesh(**{"data": 1} | axes, devices=jax.devices()[:count]))


def uses_kernel(function, *arrays):
    if ON_CPU:
        return "pure_callback" in str(jax.make_jaxpr(function)(*arrays))
    return "mosaic_gpu" in jax.jit(function).lower(*arrays).as_text()


def with_kernel_and_twin(run, *arrays):
    """The leaves of `run(row_kernels, *arrays)`, with and without."""
    kernel, twin = functools.partial(run, True), functools.partial(run, False)
    assert uses_kernel(kernel, *arrays) and not uses_kernel(twin, *arrays)
    return (jax.tree.leaves(jax.device_get(jax.jit(function)(*arrays))) for function in (kernel, twin))


def norm_case(shape=(2, 8, 128), centred=True, pre=True, rate=0.25, epsilon=0.5, dtype=jnp.bfloat16, adds=True):
    rng = np.random.default_rng(0)
    x, branch, *cotangents = rng.normal(0.5, 1, (4, *shape)).astype(dtype)
    scale, bias = rng.normal(1, 0.5, (2, shape[2])).astype(np.float32)
    seeds = rng.integers(2**32, size=len(x), dtype=np.uint32)

    def run(row_kernels, *arrays):
        both = functools.partial(add_norm, seeds=seeds, epsilon=epsilon, rate=rate, row_kernels=row_kernels)
        results, pull_back = jax.vjp(lambda *arrays: both(*arrays)[not pre :], *arrays)
        d_x, d_branch, *others = pull_back((*cotangents[not pre :],))
        return d_branch, d_x, others, results

    return run, x, branch if adds else None, scale, bias if centred else None


def loss_case(vocab, shape=(1, 4), smoothing=0.1, passes=1, bias=None):
    rng = np.random.default_rng(0)
    features, table = rng.normal(size=(shape[0], passes, shape[1], 8)), rng.normal(size=(vocab, 8))
    features[..., 0], table[:, 0] = 8, -16  # every logit is far below the zeros of the padding, as GPT-2's are
    labels, weights = rng.integers(vocab, size=shape), rng.random(shape, np.float32)
    labels[0, :3], weights[0, 2] = (0, vocab - 1, -100), 0

    def run(row_kernels, *arrays):
        def loss(*arrays):
            return cross_entropy(*arrays, bias, labels, weights, smoothing, row_kernels=row_kernels)[:2]

        losses, (d_features, d_table) = jax.value_and_grad(loss, (0, 1), has_aux=True)(*arrays)
        return losses, d_features[..., 1:], d_table  # the first feature's gradient is zero but for rounding

    # Whole numbers, so that logits are exact in bfloat16 and a compiler's choice of where to round does not show.
    return run, features.round().clip(-8, 8).astype(jnp.bfloat16), table.round().astype(np.float32)


def check_norm(**case):
    got, expected = with_kernel_and_twin(*norm_case(**case))
    assert relative_error(got, expected) < ROUNDING
    # The same elements are dropped. A few others may round to zero on one side only.
    assert np.abs(np.where((got[0] == 0) != (expected[0] == 0), got[0] - expected[0], 0)).max() < 0.02


def check_loss(*arguments, **case):
    got, expected = with_kernel_and_twin(*loss_case(*arguments, **case))
    np.testing.assert_allclose(got[:2], expected[:2], rtol=2e-5)
    assert relative_error(got[2:], expected[2:]) < ROUNDING


@pytest.mark.parametrize(
    "case",
    [
        {"shape": (2, 16, 128), "pre": False},
        {"shape": (1, 16, 384), "centred": False, "rate": 0.0},
        {"shape": (1, 16, 128), "adds": False},
        slow({"shape": (1, 16, 256), "adds": False, "centred": False, "pre": False}),
        slow({"shape": (3, 16, 1024), "epsilon": 1e-12}),
        slow({"shape": (2, 8, rows.MAX_WIDTH), "centred": False, "pre": False}),
    ],
    ids=str,
)
def test_the_norm_equals_its_twin(case):
    check_norm(**case)


@pytest.mark.parametrize(("vocab", "smoothing"), [(2500, 0.1), slow(300, 0.1), slow(4096, 0.0), slow(37_000, 0.1)])
def test_the_loss_equals_its_twin(vocab, smoothing):
    check_loss(vocab, smoothing=smoothing)


@pytest.mark.parametrize("axes", [{"fsdp": 2, "context": 2}, slow({"data": 2, "fsdp": 2, "context": 2})], ids=str)
def test_both_equal_their_twins_on_a_mesh(axes):
    batch = math.prod(axes.values()) // 2
    with on_mesh(axes):
        check_norm(shape=(batch, 32, 128))
        check_loss(300, shape=(batch, 4))


@pytest.mark.slow
def test_a_split_vocabulary_leaves_only_the_loss_to_its_twin():
    with on_mesh({"tensor": 2}):
        check_norm()
        check_norm(adds=False)
        run, *arrays = loss_case(300)
        assert not uses_kernel(functools.partial(run, True), *arrays)


@pytest.mark.parametrize(
    "case",
    [
        functools.partial(norm_case, (2, 8, 96)),
        functools.partial(norm_case, (2, 8, rows.MAX_WIDTH + 128)),
        functools.partial(norm_case, (3, 5, 128)),
        functools.partial(norm_case, dtype=jnp.float32),
        functools.partial(loss_case, rows.MAX_VOCABULARY + 1),
        functools.partial(loss_case, 300, passes=2),
        functools.partial(loss_case, 300, bias=np.ones(300, np.float32)),
    ],
)
def test_what_a_kernel_cannot_take_goes_to_its_twin(case):
    run, *arrays = case()
    assert not uses_kernel(functools.partial(run, True), *arrays)


@pytest.mark.slow
@pytest.mark.slow
def test_both_equal_their_twins_with_64_bit_types_enabled():
    jax.config.update("jax_enable_x64", True)  # for all threads, as the interpreter runs in a callback
    try:
        check_norm()
        check_loss(2500)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_the_norm_under_vmap():
    run, x, branch, *parameters = norm_case()

    def mapped(row_kernels, x):
        return jax.vmap(lambda x: run(row_kernels, x, branch, *parameters))(x)

    assert relative_error(*with_kernel_and_twin(mapped, np.stack([x, branch]))) < ROUNDING


def test_the_twins_serve_on_other_meshes():
    run, *arrays = norm_case()
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (AxisType.Explicit,))):
        assert not uses_kernel(functools.partial(run, True), *arrays)


def model_loss(**fields):
    shape = {"width": 128, "encoder_layers": 1, "decoder_layers": 1, "dtype": "bfloat16", "attention": "xla"}
    tokens, seeds = np.random.default_rng(0).integers(20, size=(2, 8)), np.uint32([1, 2])

    def loss(row_kernels, params):
        model = build(small_config(**shape | fields, row_kernels=row_kernels))
        batch = Batch({"source": tokens, "target": tokens}, tokens[::-1], np.ones((2, 8), np.float32))
        task = task_for(model.config, NumberTokenizer(20), label_smoothing=0.1)
        return task.loss(model, params, batch, seeds).objective

    return loss, random_params(small_config(**shape | fields), scale=0.1)


def test_a_model_uses_the_kernels_only_under_a_gradient():
    loss, params = model_loss()
    assert not uses_kernel(functools.partial(loss, True), params)
    assert uses_kernel(jax.grad(functools.partial(loss, True)), params)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"activation": "gelu"}, MODERN | {"remat": "full", "scan_layers": True}], ids=str)
def test_a_model_has_the_same_loss_and_gradients(fields):
    loss, params = model_loss(**fields)
    got, expected = with_kernel_and_twin(jax.value_and_grad(loss, 1), params)
    assert got[0] == pytest.approx(expected[0], rel=1e-3)
    assert relative_error(*([np.concatenate([x.ravel() for x in side[1:]])] for side in (got, expected))) < 0.02
