"""Beam search with forced tokens, bans and transformers' rules, against exhaustive search and a plain reference."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.decoding.beam import BeamSearch, TransformersRules
from transformer_jax.decoding.constraints import NO_TOKEN, Constraints
from transformer_jax.decoding.loop import advance

END = 0
START = 1
VOCAB = 4
STEPS = 5


def random_table(seed):
    """The probabilities of the next token, by position and last token."""
    return np.random.default_rng(seed).dirichlet(np.ones(VOCAB), (STEPS, VOCAB)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def finished_by(search, table, limit, forced):
    def step(tokens, position):
        return jnp.log(table)[position, tokens], position + 1

    state = search.start(jnp.array([START]), jnp.zeros((1, search.beams), int), STEPS, limit)
    return advance(lambda state: search.extend(step, state), state._replace(forced=forced), 1, STEPS).finished


def found_by(search, table, limit, prefix=()):
    forced = np.array([[*prefix, *[NO_TOKEN] * (STEPS - len(prefix))]])
    rows = zip(*(np.asarray(x[0]).tolist() for x in finished_by(search, table, limit, forced)), strict=True)
    return [
        (tuple(tokens[:length]), pytest.approx(score, rel=1e-4)) for tokens, length, score in rows if score > -np.inf
    ]


def repeats_a_bigram(output):
    bigrams = list(itertools.pairwise((START, *output)))
    return len(set(bigrams)) < len(bigrams)


@given(st.integers(0, 10_000), st.lists(st.integers(2, 3), max_size=2))
def test_a_wide_beam_finds_the_best_outputs_that_obey_the_constraints(seed, prefix):
    table = random_table(seed)
    scores = {}
    for length in range(2, STEPS):
        for body in itertools.product(range(1, VOCAB), repeat=length):
            output = (*body, END)
            if list(body[: len(prefix)]) == prefix and not repeats_a_bigram(output):
                log_probs = np.log(table[range(len(output)), (START, *body), output])
                scores[output] = log_probs[len(prefix) :].sum() / ((5 + len(output)) / 6) ** 0.7
    search = BeamSearch(END, 64, 0.7, min_length=2, n_best=3, constraints=Constraints(no_repeat_ngram_size=2))
    best = sorted(scores.items(), key=lambda item: -item[1])[:3]
    assert found_by(search, table, STEPS, prefix) == best


def plain_transformers_search(table, limit, beams, rules, repetition_penalty, banned):
    live = [((), 0.0)]
    finished = []
    for length in range(1, limit + 1):
        candidates = []
        for tokens, total in live:
            log_probs = np.log(table[length - 1, (START, *tokens)[-1]])
            log_probs[list({START, *tokens})] *= repetition_penalty
            log_probs[[banned, END] if length == 1 else banned] = -np.inf
            if rules.forces_end and length == limit:
                log_probs = np.where(np.arange(VOCAB) == END, 0, -np.inf)
            candidates += [
                ((*tokens, token), total + log_probs[token]) for token in np.flatnonzero(log_probs > -np.inf)
            ]
        candidates.sort(key=lambda candidate: -candidate[1])
        for tokens, total in candidates[:beams]:
            if tokens[-1] == END or length == limit:
                finished.append((tokens, total / length**rules.length_penalty))
        finished = sorted(finished, key=lambda hypothesis: -hypothesis[1])[:beams]
        live = [candidate for candidate in candidates if candidate[0][-1] != END][:beams]
        if len(finished) == beams and length < limit:
            longest = limit if rules.early_stopping == "never" and rules.length_penalty > 0 else length
            if rules.early_stopping is True or live[0][1] / longest**rules.length_penalty <= finished[-1][1]:
                break
    return finished


@pytest.mark.parametrize(
    "rules",
    [
        TransformersRules(2.0),
        pytest.param(TransformersRules(2.0, True, forces_end=True), marks=pytest.mark.slow),
        pytest.param(TransformersRules(1.5, "never"), marks=pytest.mark.slow),
        pytest.param(TransformersRules(-1.0, "never", forces_end=True), marks=pytest.mark.slow),
    ],
)
@given(seed=st.integers(0, 10_000), limit=st.integers(2, STEPS))
def test_transformers_rules_give_what_a_plain_search_gives(rules, seed, limit):
    table = random_table(seed)
    constraints = Constraints(repetition_penalty=1.3)
    search = BeamSearch(END, 2, 0.0, banned_ids=frozenset({3}), constraints=constraints, rules=rules)
    assert found_by(search, table, limit) == plain_transformers_search(table, limit, 2, rules, 1.3, banned=3)


@pytest.mark.slow
def test_logits_that_are_not_numbers_finish_no_hypothesis():
    table = random_table(0)
    table[1] = np.nan
    assert found_by(BeamSearch(END, 2, 0.0, rules=TransformersRules()), table, limit=2) == []
