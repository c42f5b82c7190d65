import contextlib

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.support import assert_trees_close, random_model
from transformer_jax.parallel.mesh import make_mesh

CALLS = {
    "encoder": lambda m: (m.hidden_states(["The man"]), m.attention("The man")["encoder"].weights),
    "decoder": lambda m: m.tokenizer.encode(m.generate(["The man"], 4)),
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_model_works_under_the_callers_mesh_and_on_its_own(kind):
    def run(context, mesh=None):
        model = random_model(kind=kind, encoder_layers=1, decoder_layers=1)
        model.mesh = mesh or model.mesh
        with context:
            return CALLS[kind](model)

    expected = run(contextlib.nullcontext())
    assert_trees_close(run(jax.set_mesh(jax.make_mesh((8,), ("x",)))), expected, atol=1e-5)
    assert_trees_close(run(contextlib.nullcontext(), make_mesh(data=2, tensor=4)), expected, atol=1e-5)


def test_a_layer_takes_an_explicit_mesh_of_one_device():
    layer, x = tj.FeedForward(8, 16), np.ones((2, 4, 8), np.float32)
    variables = layer.init(jax.random.key(0), x)
    expected = layer.apply(variables, x)
    with jax.set_mesh(jax.make_mesh((1,), ("seq",), devices=jax.devices()[:1])):
        found = jax.jit(layer.apply)(variables, jax.device_put(x, jax.P(None, "seq", None)))
    np.testing.assert_allclose(found, expected, atol=1e-6)
