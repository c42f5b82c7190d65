import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.decoding.beam import BeamSearch
from transformer_jax.decoding.candidates import best_candidates
from transformer_jax.decoding.loop import advance


def search(table, first=(1,), **options):
    """Over a model whose next-token probabilities are `table[position, last token]`. Token 0 ends."""

    def step(tokens, position):
        return jnp.log(jnp.asarray(table))[position, tokens], position + 1

    cache = jnp.zeros((len(first), options["beams"]), int)
    return tj.beam_search(step, cache, jnp.array(first), end_id=0, max_length=len(table), **options)


def finish(searcher, step, state):
    return advance(lambda state: searcher.extend(step, state), state, until_done=1, max_steps=100)


@jax.jit
def wide_search(table):
    return search(table, beams=32, alpha=0.8, n_best=3)


@given(st.integers(0, 10_000))
def test_a_wide_beam_finds_what_trying_everything_finds(seed):
    table = np.random.default_rng(seed).dirichlet(np.ones(4), (4, 4)).astype(np.float32)
    outputs = [(*body, 0) for n in (1, 2, 3) for body in itertools.product((1, 2, 3), repeat=n)]
    scores = {o: np.log(table[range(len(o)), (1, *o[:-1]), o]).sum() / ((5 + len(o)) / 6) ** 0.8 for o in outputs}
    best, found = sorted(scores, key=scores.get, reverse=True)[:3], wide_search(table)
    assert [tuple(t[:n].tolist()) for t, n in zip(found.tokens[0], found.lengths[0], strict=True)] == best
    np.testing.assert_allclose(found.scores[0], [scores[o] for o in best], rtol=1e-5)


def short_or_long():
    """Only two outputs: 2 tokens with probability 0.55, and 10 with 0.45."""
    table = np.zeros((12, 3, 3))
    table[0, 1], table[1:, 1, 0], table[:9, 2, 2], table[9:, 2, 0], table[:, 0, 0] = [0, 0.55, 0.45], 1, 1, 1, 1
    return table


@pytest.mark.parametrize(("alpha", "length", "score"), [(0.6, 10, -0.4608), (0.0, 2, np.log(0.55))])
def test_a_longer_output_can_still_win(alpha, length, score):
    found = search(short_or_long(), first=(1, 2), beams=2, alpha=alpha)
    assert found.lengths[:, 0].tolist() == [length, 10]
    assert found.scores[0, 0] == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(("lookahead", "steps", "length"), [(4, 2, 2), (5, 10, 10)])
def test_a_lookahead_gives_up_on_beams_that_cannot_win_within_it(lookahead, steps, length):
    """When the short output ends, with -0.5450, the long one would score -0.5550 at 6 tokens and -0.5268 at 7."""
    log_p, searcher = jnp.log(short_or_long()), BeamSearch(end_id=0, beams=2, alpha=0.6, lookahead=lookahead)
    state = searcher.start(jnp.array([1]), jnp.zeros((1, 2), int), 12, 12)
    state = finish(searcher, lambda tokens, position: (log_p[position, tokens], position + 1), state)
    assert (state.lengths[0], searcher.best(state).lengths[0, 0]) == (steps, length)


def test_outputs_are_neither_empty_nor_repeated():
    assert search(np.broadcast_to([0.9, 0.03, 0.07], (5, 3, 3)), beams=2).tokens[0, 0, :2].tolist() == [2, 0]
    unfinished = search(np.broadcast_to([0, 0.4, 0.6], (5, 3, 3)), beams=2)
    assert unfinished.tokens[0, 0].tolist() == [2] * 5 and unfinished.lengths[0, 0] == 5
    found = search(np.broadcast_to([0.3, 0.4, 0.3, 0], (5, 4, 4)), beams=8, n_best=8)
    assert (
        len(np.unique(found.tokens[0], axis=0)) == 8 and (found.tokens != 3).all() and np.isfinite(found.scores).all()
    )


def test_one_beam_is_greedy():
    table = np.random.default_rng(1).dirichlet([2, 3, 3, 3], (12, 4))
    for row, tokens in zip(
        (1, 2, 3), search(table, first=(1, 2, 3), beams=1, alpha=2.0, min_length=0).tokens[:, 0], strict=True
    ):
        expected = [row]
        for position in range(12):
            expected.append(expected[-1] and int(table[position, expected[-1]].argmax()))
        assert tokens.tolist() == expected[1:]


def test_two_stage_top_k_is_exact_and_leaves_banned_tokens_out_of_the_softmax():
    rng = np.random.default_rng(0)
    x, offsets = rng.normal(size=(5, 3, 1000)).astype(np.float32), rng.normal(size=(5, 3)).astype(np.float32)
    allowed = rng.random(1000) < 0.7
    x[..., np.argmin(allowed)] = 200  # its exponential overflows
    values, beams, tokens = best_candidates(jnp.asarray(x), jnp.asarray(offsets), allowed, 6)
    x = np.where(allowed, x, -np.inf)
    scores = (x - np.log(np.exp(x).sum(-1, keepdims=True)) + offsets[..., None]).reshape(5, -1)
    np.testing.assert_array_equal(beams * 1000 + tokens, np.argsort(-scores)[:, :6])
    np.testing.assert_allclose(values, -np.sort(-scores)[:, :6], atol=1e-5)


def test_any_end_token_ends_a_hypothesis():
    """Token 2 is likeliest at the second step. Were it no end token, the search would run on."""
    table = jnp.log(jnp.array([[0.05, 0.8, 0.05, 0.1], [0.1, 0.1, 0.7, 0.1], [0.01, 0.97, 0.01, 0.01], [0.25] * 4]))
    search = BeamSearch(0, beams=2, alpha=0.0, other_end_ids=frozenset({2}))
    best = search.best(finish(search, lambda tokens, _: (table[tokens], ()), search.start(jnp.array([0]), (), 6, 6)))
    assert best.tokens[0, 0, : best.lengths[0, 0]].tolist() == [1, 2]
    np.testing.assert_allclose(best.scores[0, 0], np.log(0.8 * 0.7), rtol=1e-5)


def test_a_row_whose_logits_are_not_numbers_scores_nan_and_spares_the_others():
    table = jnp.array([[0.0, -9, -9], [0, jnp.nan, 0], [0, jnp.inf, 0]])
    found = tj.beam_search(
        lambda _, row: (table[row], row),
        jnp.arange(3)[:, None].repeat(2, 1),
        jnp.zeros(3, int),
        end_id=0,
        max_length=4,
        beams=2,
    )
    assert np.isfinite(found.scores[0, 0]) and np.isnan(found.scores[1:, 0]).all()
