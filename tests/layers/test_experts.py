"""The mixture of experts, against a plain loop over the experts."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import transformer_jax as tj
from tests.support import assert_trees_close, random_like
from transformer_jax.kernels.experts import ExpertWeights, Projection, api, mix_experts

WIDTH = 8
X = np.random.default_rng(1).normal(size=(4, 25, WIDTH)).astype(np.float32)
IS_TOKEN = np.arange(25) < np.array([[25], [11], [0], [24]])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def layer_and_params(**fields):
    layer = tj.MixtureOfExperts(**{"width": WIDTH, "ff_width": 12, "experts": 4} | fields)
    return layer, random_like(jax.eval_shape(layer.init, jax.random.key(0), X))["params"]


def plain_loop(layer, params, x, is_token=IS_TOKEN):
    """Every expert runs on every token, and those that were not chosen count 0 times."""
    probabilities = jax.nn.softmax(x @ params["router"].T)
    rank = (probabilities[..., None, :] > probabilities[..., None]).sum(-1)
    gates = jnp.where(rank < layer.experts_per_token, probabilities, 0)
    if layer.experts_per_token > 1 and layer.normalize_gates is not False:
        gates /= gates.sum(-1, keepdims=True)
    expert = tj.FeedForward(layer.width, layer.ff_width, layer.activation, layer.gated, layer.use_bias)
    y = 0
    for number in range(layer.experts):
        own = jax.tree.map(lambda w, number=number: w[number], params["experts"])
        y += gates[..., number, None] * expert.apply({"params": own}, x)
    return y * is_token[..., None]


def ours(layer, params, x, is_token=IS_TOKEN):
    return layer.apply({"params": params}, x, is_token)


def output_and_gradients(function, layer, params, x=X):
    @jax.jit
    def run(params, x):
        y, pull_back = jax.vjp(functools.partial(function, layer), params, x)
        return y, pull_back(jnp.cos(y))

    return jax.device_get(run(params, x))


@pytest.mark.parametrize("has_ragged_dot", [False, slow(True)])
@pytest.mark.parametrize(
    "fields",
    [
        {"gated": True, "activation": "silu"},
        slow({"use_bias": False, "normalize_gates": False}),
        slow({"experts_per_token": 1, "activation": "gelu"}),
        slow({"experts_per_token": 4}),
        slow({"experts": 1, "experts_per_token": 1}),
    ],
    ids=str,
)
def test_output_and_gradients_are_those_of_a_loop_over_the_experts(fields, has_ragged_dot):
    layer, params = layer_and_params(**fields)
    expected = output_and_gradients(plain_loop, layer, params)
    with mock.patch.object(api, "has_ragged_dot", lambda: has_ragged_dot):
        assert_trees_close(output_and_gradients(ours, layer, params), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_few_tokens_go_through_large_experts_a_strip_at_a_time():
    layer = tj.MixtureOfExperts(width=512, ff_width=320, experts=3)
    x = np.random.default_rng(0).normal(size=(2, 1, 512)).astype(np.float32)
    params = random_like(jax.eval_shape(layer.init, jax.random.key(0), x), scale=0.05)["params"]
    program = jax.jit(layer.apply).lower({"params": params}, x).compile()
    expected = jax.jit(functools.partial(plain_loop, layer))(params, x, np.ones((2, 1), bool))
    np.testing.assert_allclose(program({"params": params}, x), expected, atol=1e-4)
    assert program.memory_analysis().temp_size_in_bytes < 4 * 512 * 320  # so no whole matrix is copied


MIX = jax.jit(mix_experts, static_argnums=4)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 70), min_size=3, max_size=3))
def test_no_token_is_dropped_and_an_unused_expert_is_not_read(ends):
    """One expert may get all the tokens, or none. The tokens after the last end choose nothing."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(70, WIDTH)).astype(np.float32)
    up, down = rng.normal(size=(2, 3, WIDTH, WIDTH)).astype(np.float32)
    choices = rng.permutation(np.searchsorted(sorted(ends), np.arange(70), side="right"))
    choices[choices == 3] = -1
    expected = np.stack([(e >= 0) * np.maximum(row @ up[e], 0) @ down[e] for row, e in zip(x, choices, strict=True)])

    up[np.setdiff1d(range(3), choices)] = np.nan
    weights = ExpertWeights((Projection(up),), down)
    found = MIX(x[None], choices[None, :, None], np.ones((1, 70, 1), np.float32), weights, "relu")
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


@pytest.mark.slow
def test_what_a_ragged_kernel_leaves_in_unused_rows_does_not_matter():
    ragged_dot = lax.ragged_dot

    def spoil(rows, counts):
        return jnp.where(jnp.arange(len(rows))[:, None] < counts.sum(), rows, jnp.nan)

    @jax.custom_vjp
    def careless(rows, kernel, counts):
        return spoil(ragged_dot(rows, kernel, counts), counts)

    def backward(arguments, d_y):
        rows, kernel, counts = arguments
        d_rows, d_kernel = jax.vjp(lambda rows, kernel: ragged_dot(rows, kernel, counts), rows, kernel)[1](d_y)
        return spoil(d_rows, counts), d_kernel, None

    careless.defvjp(lambda *arguments: (careless(*arguments), arguments), backward)
    layer, params = layer_and_params(gated=True)
    with mock.patch.object(api, "has_ragged_dot", lambda: True), mock.patch.object(lax, "ragged_dot", careless):
        found = output_and_gradients(ours, layer, params)
    assert_trees_close(found, output_and_gradients(plain_loop, layer, params), rtol=1e-4, atol=1e-4)


def test_the_balancing_loss_and_the_load_leave_out_padding():
    layer, params = layer_and_params(balancing_loss=0.5)
    _, sown = jax.jit(functools.partial(layer.apply, mutable=["losses", "expert_load"]))(
        {"params": params}, X, IS_TOKEN
    )

    load = np.zeros(4)
    loss = 0.0
    for row, is_token in zip(X, IS_TOKEN, strict=True):
        if is_token.any():
            scores = np.exp(row[is_token] @ params["router"].T)
            counts = np.bincount(np.argsort(-scores)[:, :2].ravel(), minlength=4)
            load += counts
            loss += 4 * (counts / counts.sum()) @ (scores / scores.sum(-1, keepdims=True)).mean(0)
    np.testing.assert_array_equal(sown["expert_load"]["tokens"], [load])
    assert np.sum(jax.tree.leaves(sown["losses"])) == pytest.approx(0.5 * loss / len(X), rel=1e-5)


@pytest.mark.slow
def test_in_bfloat16_the_router_still_chooses_in_float32():
    layer, params = layer_and_params(dtype=jnp.bfloat16, gated=True, activation="silu")
    params["router"] = 1 + 1e-3 * params["router"]  # in bfloat16, its rows would all be equal
    x = X.astype(jnp.bfloat16)
    y, (gradients, _) = output_and_gradients(ours, layer, params, x)
    expected, (expected_gradients, _) = output_and_gradients(plain_loop, layer, params, x.astype(np.float32))
    assert y.dtype == jnp.bfloat16
    for found, wanted in zip(*map(jax.tree.leaves, [(y, gradients), (expected, expected_gradients)]), strict=True):
        assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_users_mesh(axis_type):
    layer, params = layer_and_params()
    expected = output_and_gradients(plain_loop, layer, params)
    mesh = jax.make_mesh((2, 2), ("rows", "model"), (axis_type,) * 2, devices=jax.devices()[:4])
    specs = tj.partition_specs(params, {"experts": "model", "embed": "rows"})
    assert specs["experts"]["down"]["kernel"] == P("model", None, "rows")
    with jax.set_mesh(mesh):
        found = output_and_gradients(ours, layer, jax.device_put(params, specs), jax.device_put(X, P("rows")))
    assert_trees_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_inside_a_users_shard_map_and_vmap():
    layer, params = layer_and_params()
    expected = output_and_gradients(plain_loop, layer, params)
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices()[:2])

    def mapped(layer, params, x):
        in_specs = P(), P("rows"), P("rows")
        run = jax.shard_map(functools.partial(ours, layer), mesh=mesh, in_specs=in_specs, out_specs=P("rows"))
        return run(params, x, IS_TOKEN)

    def vmapped(layer, params, x):
        return jax.vmap(functools.partial(ours, layer, params))(x[:, None], IS_TOKEN[:, None])[:, 0]

    x = jax.device_put(X, NamedSharding(mesh, P("rows")))
    assert_trees_close(output_and_gradients(mapped, layer, params, x), expected, rtol=1e-4, atol=1e-4)
    assert_trees_close(output_and_gradients(vmapped, layer, params), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_in_a_users_module_each_expert_starts_as_a_feed_forward_would():
    model = nn.Sequential([nn.Dense(64), tj.MixtureOfExperts(width=64, ff_width=128)])
    variables = model.init(jax.random.key(0), X)
    assert list(variables) == ["params"]
    kernel = variables["params"]["layers_1"]["experts"]["up"]["kernel"]
    np.testing.assert_allclose(kernel.std((1, 2)), (2 / (64 + 128)) ** 0.5, rtol=0.03)


def test_more_chosen_experts_than_there_are_is_refused():
    with pytest.raises(ValueError, match="experts_per_token must be from 1 to experts=4, not 5"):
        tj.ModelConfig(experts=4, experts_per_token=5)
