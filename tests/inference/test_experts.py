"""Decoding with a mixture of experts."""

import jax
import numpy as np
import pytest

from tests.support import MODERN, random_model
from transformer_jax.inference.model import Model
from transformer_jax.parallel.mesh import make_mesh
from transformer_jax.storage.saved import SavedModel

pytestmark = pytest.mark.slow
TEXTS = ["The book.", "Where is the small lamp?", "Why?"]


def on_a_mesh(model, **axes):
    saved = SavedModel(model.config, model.params, model.tokenizer)
    return Model(saved, make_mesh(data=1, **axes, devices=jax.devices()[:4]))


def test_the_cache_gives_the_logits_of_the_whole_sequence():
    model = random_model(kind="decoder", experts=8, **MODERN)
    variables = {"params": model.params}
    tokens = np.random.default_rng(0).integers(0, 20, (2, 7))
    expected = jax.jit(model.module.apply)(variables, tokens)

    @jax.jit
    def decode(tokens):
        _, cache = model.module.apply(variables, tokens, np.array([6, 3]), 1, method="prefill")
        return model.module.apply(variables, tokens[[0, 1], [6, 3]][:, None], cache, method="step")[0][:, 0]

    np.testing.assert_allclose(decode(tokens), expected[[0, 1], [6, 3]], atol=1e-4)


def test_a_mesh_generates_the_same_text():
    model = random_model(kind="decoder", experts=4, **MODERN)
    assert on_a_mesh(model, expert=2, tensor=2).generate(TEXTS, 8) == model.generate(TEXTS, 8)


def test_a_mesh_gives_the_same_translations():
    model = random_model(experts=4, max_length=24)
    assert on_a_mesh(model, expert=4).translate(TEXTS) == model.translate(TEXTS)
