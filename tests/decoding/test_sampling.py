import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.decoding.candidates import likeliest_token
from transformer_jax.decoding.sampling import Sampling, probabilities

P = [0.5, 0.3, 0.15, 0.05]


@jax.jit
def filtered(p, settings):
    """Beside a row with other settings, which must change nothing."""
    rows = jax.tree.map(lambda *values: jnp.array(values), settings, Sampling(2.0, 3, 0.5))
    return probabilities(jnp.log(jnp.stack([p, p])), rows)[0]


@pytest.mark.parametrize(
    ("p", "settings", "expected"),
    [
        (P, Sampling(top_p=0.6), [0.625, 0.375, 0, 0]),
        (P, Sampling(temperature=0.5, top_p=0.6), [1, 0, 0, 0]),
        ([0.5, 0.25, 0.125, 0.125], Sampling(top_p=0.75), [2 / 3, 1 / 3, 0, 0]),
        (P, Sampling(top_k=2), [0.625, 0.375, 0, 0]),
        (P, Sampling(top_k=99), P),
    ],
)
def test_temperature_comes_before_top_k_and_top_p(p, settings, expected):
    np.testing.assert_allclose(filtered(jnp.array(p), settings.checked()), expected, atol=1e-6)


@given(st.integers(0, 1000), st.integers(1, 50), st.floats(0.05, 0.99))
def test_filters_equal_sorting(seed, top_k, top_p):
    p = np.random.default_rng(seed).dirichlet(np.ones(50))
    order = np.argsort(-p)[:top_k]
    kept = order[: np.searchsorted(p[order].cumsum() / p[order].sum(), top_p) + 1]
    assert set(np.flatnonzero(filtered(p, Sampling(1.0, top_k, top_p).checked()))) == set(kept)


@functools.partial(jax.jit, static_argnums=0)
def draw(end_id, **settings):
    logits = jnp.log(jnp.broadcast_to(jnp.array(P), (500, 4)))
    return tj.sample(
        lambda _, c: (logits[:, None], c), None, logits, jax.random.key(0), end_id=end_id, max_length=8, **settings
    )


def test_draws_follow_the_probabilities_and_stop_at_the_end_token():
    np.testing.assert_allclose(np.bincount(draw(9)[0].ravel()) / 4000, P, atol=0.025)
    tokens, lengths = draw(1)
    np.testing.assert_array_equal(tokens != 1, np.arange(8) < lengths[:, None])


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 1e-40}, {"temperature": 1e-40}]
)
def test_extremes_are_greedy(settings):
    assert not draw(9, **settings)[0].any()


def constant(**settings):
    logits = jnp.log(jnp.array([P[::-1]]))
    options = {"end_id": 9, "max_length": 8} | settings
    return tj.sample(lambda _, c: (logits[:, None], c), None, logits, jax.random.key(0), **options)[0].tolist()


def test_the_smallest_top_p_is_greedy_and_top_k_may_be_none():
    assert constant(top_p=1e-40) == [[3] * 8]
    assert constant(top_k=None) == constant(top_k=np.int64(2**40)) != [[3] * 8]


@pytest.mark.parametrize("number", [float, np.float32, np.array, jnp.array])
@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", np.nan), ("top_k", -1), ("top_k", 2.5), ("top_p", 0), ("top_p", 7)],
)
def test_nonsense_is_refused_whatever_its_type(name, value, number):
    with pytest.raises(tj.InputError, match=f"{name} must be a number"):
        constant(**{name: number(value)})


@pytest.mark.parametrize("vocab", [5, 300])
def test_the_likeliest_token_is_the_first_of_the_largest(vocab):
    logits = np.random.default_rng(0).integers(-200, -100, size=(50, vocab)).astype(np.float32)  # with ties
    logits[0] = -np.inf
    np.testing.assert_array_equal(jax.jit(likeliest_token)(logits), logits.argmax(-1))
