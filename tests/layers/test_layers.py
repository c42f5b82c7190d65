import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import transformer_jax as tj
from tests.support import assert_trees_close, random_params, small_config
from transformer_jax.layers.layer_runner import unstack
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import segment_positions
from transformer_jax.layers.stack import Stack

X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)


def test_multi_head_attention_equals_flax():
    ours, theirs = tj.MultiHeadAttention(width=8, heads=2), nn.MultiHeadDotProductAttention(2)
    params = ours.init(jax.random.key(0), X)
    reshaped = jax.tree.map(lambda a, b: a.reshape(b.shape), params, jax.eval_shape(theirs.init, jax.random.key(0), X))
    expected = theirs.apply(reshaped, X, mask=nn.make_causal_mask(X[..., 0]))
    out, recorded = ours.apply(params, X, causal=True, mutable="intermediates")
    np.testing.assert_allclose(out, expected, atol=1e-5)
    (weights,) = recorded["intermediates"]["weights"]
    np.testing.assert_allclose(np.tril(weights).sum(-1), 1, atol=1e-6)


def test_heads_must_divide_the_width_unless_their_size_is_given():
    with pytest.raises(ValueError, match="3 heads do not divide a width of 8"):
        tj.MultiHeadAttention(width=8, heads=3).init(jax.random.key(0), X)
    assert tj.ModelConfig(width=8, heads=3, head_dim=4).head_size == 4


def test_swiglu():
    layer = tj.FeedForward(8, 12, "silu", gated=True, use_bias=False)
    variables = layer.init(jax.random.key(0), X)
    gate, up, down = (np.asarray(variables["params"][name]["kernel"]) for name in ("gate", "up", "down"))
    np.testing.assert_allclose(
        layer.apply(variables, X), (X @ gate / (1 + np.exp(-X @ gate)) * (X @ up)) @ down, atol=1e-5
    )


def test_rms_norm_keeps_the_mean():
    out = Norm("rms", 1e-12).apply({"params": {"scale": np.array([1.0, 2.0])}}, jnp.array([3.0, 4.0]))
    np.testing.assert_allclose(out, np.array([3, 8]) / 12.5**0.5, rtol=1e-6)


@pytest.mark.parametrize(("position", "cosine"), [(256, -0.040), (257, 0.819), (2049, 0.777)])
def test_rotary_angles_keep_far_positions_apart_in_bfloat16(position, cosine):
    turned = tj.rotary_positions(jnp.array([[position]]), 2, 10_000.0)(
        jnp.array([1, 0], jnp.bfloat16).reshape(1, 1, 1, 2)
    )
    assert float(turned[0, 0, 0, 0]) == pytest.approx(cosine, abs=3e-3)


def test_positions_restart_in_each_segment():
    assert segment_positions(jnp.array([[3, 3, 3, 1, 1, 0, 0]])).tolist() == [[0, 1, 2, 0, 1, 0, 0]]


@pytest.mark.parametrize("setting", [{"positions": "rope"}, {"positions": "relative"}, {"window": 2}], ids=str)
def test_a_block_on_its_own_computes_what_it_does_in_a_model(setting):
    config = small_config(kind="decoder", width=8, heads=2, decoder_layers=1, **setting)
    stack = random_params(config)["decoder"]
    expected = Stack(config, 1, causal=True).apply({"params": stack}, X)
    own = unstack(stack["layers"])[0] | {name: table for name, table in stack.items() if name != "layers"}
    for mask in {"causal": True}, {"ranges": tj.key_ranges(2, 5, 5, causal=True, window=config.window)}:
        np.testing.assert_allclose(tj.Block(config).apply({"params": own}, X, **mask), expected, atol=1e-5)
    without = tj.Block(small_config(width=8, heads=2)).apply({"params": own}, X, causal=True)
    assert abs(without - expected).max() > 1e-3


def test_a_block_refuses_ranges_that_lack_its_window():
    with pytest.raises(ValueError, match="window=2, so give that to key_ranges"):
        tj.Block(small_config(width=8, window=2)).init(jax.random.key(0), X, ranges=tj.key_ranges(2, 5, 5))


def test_a_block_with_remat_keeps_less_for_the_same_gradients():
    def gradients_and_kept(remat):
        block = tj.Block(small_config(width=8, heads=2, remat=remat))
        seeds, variables = np.uint32([1, 2]), block.init(jax.random.key(0), X)
        _, pull = jax.vjp(lambda variables: block.apply(variables, X, causal=True, dropout_seeds=seeds), variables)
        return pull(X), sum(np.size(x) for x in jax.tree.leaves(pull))

    (expected, all_kept), (gradients, kept) = gradients_and_kept("none"), gradients_and_kept("full")
    assert_trees_close(gradients, expected, atol=1e-5)
    assert kept < all_kept / 2
