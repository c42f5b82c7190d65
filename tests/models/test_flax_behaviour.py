"""Our modules do what users of Flax expect of any module."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import transformer_jax as tj
from tests.support import MODERN, assert_trees_close, random_params, small_config

CONFIG = small_config(kind="decoder", dropout=0.3, attention_dropout=0.2)
PARAMS = random_params(CONFIG)
TOKENS = np.random.default_rng(0).integers(0, 20, (4, 6))
X = np.random.default_rng(0).normal(size=(4, 6, 16)).astype(np.float32)


def logits(params=PARAMS, config=CONFIG, **options):
    return jax.jit(lambda params: tj.DecoderOnly(config).apply({"params": params}, TOKENS, **options))(params)


@pytest.mark.parametrize("scan_layers", [False, True])
def test_an_interceptor_acts_inside_its_block_and_only_there(scan_layers):
    config = small_config(kind="decoder", scan_layers=scan_layers)
    paths = []

    def silence_second_feed_forward(call, args, kwargs, context):
        y = call(*args, **kwargs)
        if isinstance(context.module, nn.Dense) and context.module.name == "down":
            paths.append(context.module.path)
            return y * ("layers_1" not in context.module.path)
        return y

    before = logits(config=config)
    with nn.intercept_methods(silence_second_feed_forward):
        during = logits(config=config)
    after = logits(config=config)

    silenced = jax.tree.map(np.copy, PARAMS)
    for array in silenced["decoder"]["layers"]["feed_forward"]["down"].values():
        array[1] = 0
    np.testing.assert_allclose(during, logits(silenced, config), atol=1e-5)
    np.testing.assert_array_equal(after, before)
    assert paths == [("decoder", f"layers_{i}", "feed_forward", "down") for i in range(2)]


def test_captured_intermediates_and_hidden_states_are_those_of_each_layer():
    embedded = tj.DecoderOnly(CONFIG).apply({"params": PARAMS}, method=lambda m: m.embedding(TOKENS, np.arange(6)))
    expected = [embedded]
    for layer in range(2):
        params = jax.tree.map(lambda x, layer=layer: x[layer], PARAMS["decoder"]["layers"])
        expected.append(
            jax.jit(functools.partial(tj.Block(CONFIG).apply, causal=True))({"params": params}, expected[-1])
        )

    captured = logits(capture_intermediates=True)[1]["intermediates"]["decoder"]["layers"]
    np.testing.assert_allclose(captured["__call__"][0], np.stack(expected[1:]), atol=1e-5)
    assert captured["feed_forward"]["up"]["__call__"][0].shape == (2, 4, 6, 24)
    for scan_layers in False, True:
        config = small_config(kind="decoder", scan_layers=scan_layers)
        sown = logits(config=config, mutable="intermediates")[1]["intermediates"]["decoder"]
        np.testing.assert_allclose(sown["hidden_states"][0], np.stack(expected[1:]), atol=1e-5)
        assert "__call__" not in sown["layers"]


def test_a_filter_captures_only_what_it_picks():
    def picks(module, method):
        return isinstance(module, tj.FeedForward) and method == "__call__"

    captured = logits(capture_intermediates=picks)[1]
    layers = captured["intermediates"]["decoder"]["layers"]
    assert "__call__" not in layers and list(layers["feed_forward"]) == ["__call__"]


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (tj.MultiHeadAttention(16, 4, dropout_rate=0.3), X),
        (tj.Block(CONFIG), X),
        (tj.DecoderOnly(CONFIG), TOKENS),
    ],
    ids=["attention", "block", "model"],
)
def test_dropout_draws_from_flaxs_stream_unless_deterministic(module, x):
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda a: np.random.default_rng(0).normal(0, 0.4, a.shape).astype(np.float32), shapes)
    seeds = np.arange(4, dtype=np.uint32)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run(module, deterministic, key):
        return module.apply(variables, x, deterministic=deterministic, rngs={"dropout": jax.random.key(key)})

    plain = run(module, None, 1)
    noisy = run(module, False, 1)
    assert abs(noisy - plain).max() > 0.01 and abs(noisy - run(module, False, 2)).max() > 0.01
    np.testing.assert_array_equal(run(module, None, 2), plain)

    def program(module, **options):
        return str(jax.make_jaxpr(lambda: module.apply(variables, x, rngs={"dropout": jax.random.key(1)}, **options))())

    in_training = module.clone(deterministic=False)
    assert program(in_training) == program(module, deterministic=False)
    assert program(in_training, dropout_seeds=seeds, deterministic=True) == program(module)


@pytest.mark.parametrize(
    ("fields", "mesh_axes"),
    [
        ({}, {"heads": "model", "mlp": "model"}),
        (MODERN | {"kv_heads": 2}, {"heads": "model", "mlp": "model", "vocab": "model", "embed": "rows"}),
        pytest.param(
            {"positions": "relative", "output_bias": True}, {"heads": "model", "vocab": "model"}, marks=pytest.mark.slow
        ),
        pytest.param(MODERN | {"kv_heads": 1, "scan_layers": True}, {"heads": "model"}, marks=pytest.mark.slow),
        pytest.param({"positions": "learned", "head": "transform"}, {"embed": "rows"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)])
def test_tensor_parallelism_and_fsdp_on_a_users_mesh(axis_type, fields, mesh_axes):
    config = small_config(encoder_layers=1, decoder_layers=1, **fields)
    params = random_params(config)
    inputs = TOKENS, TOKENS, np.ones_like(TOKENS), np.ones_like(TOKENS), np.arange(4, dtype=np.uint32)
    gradient = jax.grad(lambda p, *x: jnp.square(tj.EncoderDecoder(config).apply({"params": p}, *x)).mean())

    mesh = jax.make_mesh((2, 2), ("rows", "model"), axis_types=(axis_type,) * 2)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), tj.partition_specs(params, mesh_axes))
    with jax.set_mesh(mesh):
        found = jax.jit(gradient)(jax.device_put(params, shardings), *jax.device_put(inputs, P("rows")))
    assert_trees_close(found, jax.jit(gradient)(params, *inputs), atol=1e-5)


@pytest.mark.slow
def test_cached_decoding_with_tensor_parallelism_on_an_explicit_mesh():
    apply = tj.DecoderOnly(CONFIG).apply

    @jax.jit
    def last_logits(params, tokens):
        _, cache = apply({"params": params}, tokens[:, :5], jnp.full_like(tokens[:, 0], 5), 1, method="prefill")
        return apply({"params": params}, tokens[:, 5:], cache, method="step")[0]

    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "model"), axis_types=(AxisType.Explicit,) * 2)):
        params = jax.device_put(PARAMS, tj.partition_specs(PARAMS, {"heads": "model", "mlp": "model"}))
        found = last_logits(params, jax.device_put(TOKENS, P("rows")))
    np.testing.assert_allclose(found, logits()[:, 5:], atol=1e-5)


def test_partition_specs_name_the_users_axes():
    specs = tj.partition_specs({"params": PARAMS}, {"heads": "model", "mlp": "model", "embed": "data"})["params"]
    layers = specs["decoder"]["layers"]
    assert layers["attention"]["query"] == {"kernel": P(None, "data", "model"), "bias": P(None, "model")}
    assert layers["feed_forward"]["down"] == {"kernel": P(None, "model", "data"), "bias": P(None, None)}
    assert specs["embedding"]["tokens"] == P(None, "data")
    with pytest.raises(ValueError, match="no logical axis 'width'"):
        tj.partition_specs(PARAMS, {"width": "data"})


def test_nnx_train_and_eval_switch_dropout():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)

    class Own(nnx.Module):
        def __init__(self, rngs):
            self.block = tj.to_nnx(tj.Block(CONFIG), rngs).lazy_init(X)

    model = Own(nnx.Rngs(0))
    run = nnx.jit(lambda model: model.block(X))
    plain = run(model)
    model.train()
    first, second = run(model), run(model)
    assert abs(first - plain).max() > 0.01 and abs(first - second).max() > 0.01
    model.eval()
    np.testing.assert_array_equal(run(model), plain)
    bridged = nnx.bridge.ToNNX(tj.Block(CONFIG), rngs=nnx.Rngs(0)).lazy_init(X)
    np.testing.assert_allclose(bridged(X), plain, atol=1e-5)
