"""The activations are written so that a GPU computes them as part of the product before them."""

import functools
import re

import jax
import numpy as np
import pytest

from tests.kernels import h100
from transformer_jax.kernels.activations import ACTIVATIONS

PLAIN = {"relu": jax.nn.relu, "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True)}


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("name", PLAIN)
def test_an_activation_has_the_values_and_derivatives_of_the_plain_one(monkeypatch, name, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)

    def derivatives(activate):
        def f(x):
            return activate(x) * (x + 1)  # curved, so that a ReLU's second derivatives are not all zero

        first = jax.grad(f), jax.jacfwd(f), jax.grad(jax.checkpoint(f))
        functions = f, *first, jax.grad(first[0]), jax.jacfwd(first[0]), jax.grad(first[1])
        return jax.jit(jax.vmap(lambda x: [g(x) for g in functions]))(np.float32([-30, -1.5, -0.0, 0, 1e-6, 0.7, 30]))

    np.testing.assert_allclose(derivatives(ACTIVATIONS[name]), derivatives(PLAIN[name]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        pytest.param(*case, marks=h100.COMPILES)
        for case in [
            ("base", {}, ["BIAS_RELU"] * 2),
            ("base", {"count": 8, "mesh": {"fsdp": 2, "tensor": 2}}, ["BIAS_RELU"] * 2),
            ("base", {"remat": "full", "use_bias": False}, ["RELU"] * 4),
            ("gpt2", {}, ["BIAS_GELU_AUX"]),
            ("gpt2", {"count": 8, "mesh": {"fsdp": 2, "tensor": 2}}, ["BIAS_GELU_AUX"]),
        ]
    ],
    ids=str,
)
def test_an_h100_step_has_its_activations_inside_the_products(recipe, options, expected):
    _, hlo = h100.one_layer_step(recipe, **options)
    assert re.findall(r'"epilogue":"(\w*(?:RELU|GELU)\w*)"', hlo) == expected
