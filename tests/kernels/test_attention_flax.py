import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.kernels.attention_reference import jit, running
from transformer_jax.kernels.attention import flax_attention_fn

X = np.random.default_rng(0).standard_normal((2, 6, 8)).astype(np.float32)
IDS = np.array([[1, 1, 2, 2, 2, 2], [4, 4, 4, 4, 3, 3]])
CAUSAL = np.tril(np.ones((6, 6), np.float32))
PACKED = (IDS[:, None, :, None] == IDS[:, None, None]) * CAUSAL


def layer(attention_fn=nn.dot_product_attention, **options):
    return nn.MultiHeadDotProductAttention(2, attention_fn=attention_fn, precision="highest", **options)


@pytest.fixture(scope="module")
def variables():
    rng, shapes = np.random.default_rng(1), jax.eval_shape(layer().init, jax.random.key(0), X)
    return jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), shapes)


def assert_same(ours, theirs):
    got, expected = jit(lambda: (ours(), theirs()))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


def test_options_run_in_the_fused_kernel_and_equal_flaxs_mask(variables):
    with running("tpu", detect_races=False) as implementation:
        ours = layer(flax_attention_fn(causal=True, segment_ids=IDS, implementation=implementation))
        assert_same(lambda: ours.apply(variables, X), lambda: layer().apply(variables, X, mask=PACKED))


@pytest.mark.parametrize(("x", "mask"), [(X, PACKED), (X[0], CAUSAL[None]), (np.stack([X, -X]), PACKED[None])])
def test_flaxs_float_masks_any_batch_axes_and_sown_weights(variables, x, mask):
    options = {"mask": mask, "sow_weights": True, "mutable": "intermediates"}
    assert_same(
        lambda: layer(flax_attention_fn()).apply(variables, x, **options),
        lambda: layer().apply(variables, x, **options),
    )


def test_dropout_follows_the_key_and_the_deterministic_switch(variables):
    module = layer(flax_attention_fn(), dropout_rate=0.5)
    noisy = jit(lambda seed: module.apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(seed)}))
    np.testing.assert_array_equal(noisy(0), noisy(0))
    assert abs(np.asarray(noisy(0)) - np.asarray(noisy(1))).max() > 0.01
    assert_same(lambda: module.apply(variables, X, deterministic=True), lambda: layer().apply(variables, X))


def test_flaxs_decoding_cache(variables):
    module = layer(flax_attention_fn(causal=True), decode=True)
    shapes = jax.eval_shape(module.init, jax.random.key(0), X)["cache"]
    state = {"cache": jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)}

    def step(state, token, module=module):
        return module.apply(variables | state, token[:, None], mutable="cache")[::-1]

    assert_same(
        lambda: jax.lax.scan(step, state, X.swapaxes(0, 1))[1][:, :, 0].swapaxes(0, 1),
        lambda: layer().apply(variables, X, mask=CAUSAL[None, None]),
    )
    with pytest.raises(ValueError, match="put it in the mask"):
        jax.eval_shape(lambda: step(state, X[:, 0], layer(flax_attention_fn(window=2), decode=True)))


@pytest.mark.skipif(jax.__version_info__ >= (0, 12, 2), reason="flax.nnx does not import beside this JAX")
def test_nnx():
    from flax import nnx

    ours, theirs = (
        nnx.MultiHeadAttention(2, 8, decode=False, precision="highest", rngs=nnx.Rngs(0), **options)
        for options in ({"attention_fn": flax_attention_fn(segment_ids=IDS)}, {})
    )
    got, expected = ours(X, is_causal=True, sow_weights=True), theirs(X, mask=PACKED, sow_weights=True)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    np.testing.assert_allclose(ours.attention_weights.get_value(), theirs.attention_weights.get_value(), atol=1e-5)
