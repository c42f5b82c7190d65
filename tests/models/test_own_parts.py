"""A user's own attention, feed-forward network or block inside our models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import transformer_jax as tj
from tests.support import MODERN, assert_trees_close, random_params, small_config
from transformer_jax.data.batches import Batch
from transformer_jax.models import build_with, interface
from transformer_jax.tasks.loss import batch_loss

TOKENS = np.random.default_rng(0).integers(0, 20, (2, 6))
SEGMENT_IDS = np.array([[1, 1, 1, 2, 2, 0], [1, 1, 0, 0, 0, 0]])
INPUTS = {"tokens": TOKENS, "segment_ids": SEGMENT_IDS}


class HandWrittenAttention(nn.Module):
    """Shares no code with ours, but has the same parameters."""

    config: tj.ModelConfig

    @nn.compact
    def __call__(self, x, memory=None, *, rotation=None, bias=0, dropout_seeds=None, **visibility):
        memory = x if memory is None else memory
        q, k, v = (
            nn.Dense(self.config.width, name=name)(y).reshape(*y.shape[:2], self.config.heads, -1)
            for name, y in [("query", x), ("key", memory), ("value", memory)]
        )
        if rotation:
            q, k = rotation(q), rotation(k)
        y = nn.dot_product_attention(q, k, v, bias + jnp.zeros(()), tj.attention_mask(q, k, **visibility))
        return nn.Dense(self.config.width, name="out")(y.reshape(x.shape))


class QKNormAttention(tj.MultiHeadAttention):
    def setup(self):
        super().setup()
        self.query_norm, self.key_norm = nn.RMSNorm(), nn.RMSNorm()

    def project_queries(self, x):
        return self.query_norm(super().project_queries(x))

    def project_keys(self, x):
        return self.key_norm(super().project_keys(x))


class CountingFeedForward(tj.FeedForward):
    weight: float = 1.0

    def __call__(self, x, is_token):
        self.sow("losses", "tokens", self.weight * is_token.sum())
        return super().__call__(x)


def with_parts(config, model=tj.DecoderOnly, **parts):
    return model(config, block=functools.partial(tj.Block, **parts))


@pytest.mark.parametrize("fields", [{"positions": "rope", "window": 2}, {"positions": "relative"}], ids=str)
def test_attention_written_by_hand_gets_the_masks_and_positions_of_ours(fields):
    config = small_config(encoder_layers=1, decoder_layers=1, **fields)
    arguments = {"params": random_params(config)}, TOKENS, TOKENS, SEGMENT_IDS, SEGMENT_IDS
    found = jax.jit(with_parts(config, tj.EncoderDecoder, attention=HandWrittenAttention).apply)(*arguments)
    expected = jax.jit(tj.EncoderDecoder(config).apply)(*arguments)
    np.testing.assert_allclose(found[SEGMENT_IDS != 0], expected[SEGMENT_IDS != 0], atol=1e-5)


def test_a_subclass_of_our_attention_keeps_the_kv_cache():
    model = with_parts(small_config(kind="decoder", kv_heads=2, **MODERN), attention=QKNormAttention)
    variables = jax.jit(model.init)(jax.random.key(0), TOKENS)
    attention = variables["params"]["decoder"]["layers"]["attention"]
    assert attention["key_norm"]["scale"].shape == (2, 4)
    expected = jax.jit(model.apply)(variables, TOKENS)

    attention["key"]["kernel"] *= 8  # which the norm undoes
    _, cache = jax.jit(functools.partial(model.apply, method="prefill", steps=1))(
        variables, TOKENS[:, :5], np.full(2, 5)
    )
    found, _ = jax.jit(functools.partial(model.apply, method="step"))(variables, TOKENS[:, 5:], cache)
    np.testing.assert_allclose(found[:, 0], expected[:, 5], atol=1e-4)


@pytest.mark.parametrize("fields", [{}, {"scan_layers": True, "remat": "full"}], ids=str)
def test_every_layers_auxiliary_loss_is_counted(fields):
    config = small_config(kind="decoder", **fields)
    model = with_parts(config, feed_forward=functools.partial(CountingFeedForward, weight=0.5))
    outputs = jax.jit(functools.partial(interface.forward, model))({"params": random_params(config)}, INPUTS)
    assert outputs.auxiliary_loss == 2 * 0.5 * 7


def test_a_model_that_is_called_twice_sows_twice():
    config = small_config(kind="decoder")
    model = with_parts(config, feed_forward=CountingFeedForward)

    def twice(model):
        return model(TOKENS, SEGMENT_IDS), model(TOKENS)

    _, sown = jax.jit(functools.partial(model.apply, method=twice, mutable="losses"))({"params": random_params(config)})
    np.testing.assert_array_equal(sown["losses"]["decoder"]["layers"]["feed_forward"]["tokens"], [[7, 7], [12, 12]])


def test_a_block_of_ones_own_gets_flaxs_dropout_stream_with_a_key_for_each_layer():
    class Noise(nn.Module):
        config: tj.ModelConfig

        @nn.compact
        def __call__(self, x, inputs):
            noise = nn.Dropout(0.5, deterministic=inputs.dropout_seeds is None)(jnp.ones_like(x))
            self.sow("losses", "noise", noise)
            return x + self.param("gain", nn.initializers.ones, ()) * noise

    model = tj.DecoderOnly(small_config(kind="decoder"), block=lambda config: Noise(config))
    variables = {"params": interface.initial_params(model, jax.random.key(0), INPUTS)}
    _, sown = model.apply(variables, TOKENS, deterministic=False, rngs={"dropout": jax.random.key(0)}, mutable="losses")
    ((first, second),) = sown["losses"]["decoder"]["layers"]["noise"]
    assert 0.3 < (first == 0).mean() < 0.7 and 0.3 < (first == second).mean() < 0.7
    assert interface.forward(model, variables, INPUTS).auxiliary_loss == 2 * first.size


def test_a_subclass_that_changes_the_logits_is_trained_on_them():
    class Capped(tj.DecoderOnly):
        def __call__(self, *inputs, **named):
            return jnp.tanh(super().__call__(*inputs, **named))

    config = small_config(kind="decoder", decoder_layers=1)
    variables = {"params": random_params(config)}
    features, table, *_ = interface.forward(tj.DecoderOnly(config), variables, INPUTS).logits
    found = interface.forward(Capped(config), variables, INPUTS).logits
    np.testing.assert_allclose(found, np.tanh(features @ table.T), atol=1e-5)


def test_what_cannot_work_is_refused_by_name():
    config = small_config(kind="decoder")

    def initialise(model):
        jax.eval_shape(lambda: interface.initial_params(model, jax.random.key(0), INPUTS))

    with pytest.raises(TypeError, match="the class Block as its block, not an instance"):
        initialise(tj.DecoderOnly(config, block=tj.Block(config)))
    with pytest.raises(TypeError, match="the class FeedForward as its feed_forward, not an instance"):
        initialise(with_parts(config, feed_forward=tj.FeedForward()))
    with pytest.raises(tj.InputError, match="outside 'params'"):
        initialise(with_parts(config, feed_forward=lambda: nn.BatchNorm(use_running_average=False)))


def test_a_module_with_lists_in_its_fields_can_be_a_static_argument():
    class Wide(nn.Module):
        sizes: list
        inner: nn.Module | None = None

    assert {build_with(lambda _: Wide([2, 3], Wide([4])), small_config())} == {Wide((2, 3), Wide((4,)))}
    with pytest.raises(tj.InputError, match=r"Wide\.sizes is a ndarray"):
        build_with(lambda _: Wide(np.ones(2)), small_config())
    with pytest.raises(tj.InputError, match="not a Wide object"):
        build_with(Wide([2]), small_config())


def test_the_fused_loss_caps_the_logits_as_the_model_does():
    config = small_config(kind="decoder", decoder_layers=1, logit_soft_cap=0.5, output_bias=True)
    module = tj.DecoderOnly(config)
    batch = Batch(INPUTS, TOKENS, np.ones(TOKENS.shape, np.float32))

    def fused(params):
        return batch_loss(module, params, batch, None, vocab=20, smoothing=0.1, rdrop=0.0, row_kernels=False).objective

    def plain(params):
        logits = module.apply({"params": params}, **INPUTS)
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(TOKENS, 20), 0.1)).sum()

    found, expected = (jax.jit(jax.value_and_grad(loss))(random_params(config)) for loss in (fused, plain))
    assert_trees_close(found, expected, atol=1e-4)


def test_alibi_from_the_given_positions_is_the_same_with_the_kv_cache():
    class Alibi(tj.MultiHeadAttention):
        def __call__(self, x, *, positions, key_positions, layer, **keywords):
            distances = positions[:, None, :, None] - key_positions[:, None, None, :]
            self.sow("intermediates", "layer", layer)
            return super().__call__(x, bias=-distances / (layer + 1.0), **keywords)

    config = small_config(kind="decoder", window=3)
    apply = functools.partial(with_parts(config, attention=Alibi).apply, {"params": random_params(config)})

    @jax.jit
    def both():
        _, cache = apply(TOKENS[:, :5], jnp.full(2, 5), 1, method="prefill")
        return apply(TOKENS[:, 5:], cache, method="step")[0], apply(TOKENS, mutable="intermediates")

    found, (expected, sown) = both()
    np.testing.assert_allclose(found, expected[:, 5:], atol=1e-5)
    assert sown["intermediates"]["decoder"]["layers"]["attention"]["layer"][0].tolist() == [0, 1]


def test_a_parts_own_defaults_stand_and_the_config_fills_in_the_rest():
    class MultiQuery(tj.MultiHeadAttention):
        kv_heads: int = 1
        use_bias = False

    class Mlp(nn.Module):
        ff_width: int
        width: int = 512
        activation: object = nn.gelu

        @nn.compact
        def __call__(self, x):
            return nn.Dense(self.width)(self.activation(nn.Dense(self.ff_width)(x)))

    def shapes(**parts):
        block = tj.Block(small_config(), **parts)
        return jax.tree.map(jnp.shape, jax.eval_shape(block.init, jax.random.key(0), np.ones((1, 2, 16)))["params"])

    found = shapes(attention=MultiQuery, feed_forward=Mlp)
    assert found["attention"]["key"] == {"kernel": (16, 4)}
    assert [layer["kernel"] for layer in found["feed_forward"].values()] == [(24, 16), (16, 24)]
    assert shapes(feed_forward=lambda **fields: tj.FeedForward(**fields)) == shapes()
    with pytest.raises(TypeError, match=r"Dense must return one array of its input's shape, \(1, 2, 16\)"):
        shapes(feed_forward=lambda: nn.Dense(3))
