import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_jax.decoding.constraints import Constraints, right_aligned

VOCAB = 4
END = 0
WIDTH = 5
LOGITS = np.array([[1.0, -2.0, 3.0, -4.0]], np.float32)
TOKENS = st.integers(0, VOCAB - 1)


@functools.partial(jax.jit, static_argnums=0)
def applied(constraints, prompt, prompt_length, new, new_length):
    return constraints.apply(LOGITS, right_aligned(prompt, prompt_length), new, new_length, [END])[0]


def plain(constraints, prompt, new):
    text = (*prompt, *new)
    size = constraints.no_repeat_ngram_size
    words = [*constraints.bad_words, *(text[i : i + size] for i in range(len(text) - size + 1) if size)]
    logits = LOGITS[0].copy()
    for token in range(VOCAB):
        if token in text:
            logits[token] *= constraints.repetition_penalty ** -np.sign(logits[token])
        if any((*text, token)[-len(word) :] == word for word in words):
            logits[token] = -np.inf
    if len(text) < constraints.min_length:
        logits[END] = -np.inf
    if np.isinf(logits).all():
        logits[END] = 0
    return logits


@pytest.mark.parametrize(
    "constraints",
    [
        Constraints(no_repeat_ngram_size=1, min_length=6),
        Constraints(repetition_penalty=2.0, no_repeat_ngram_size=3, bad_words=((1, 2), (3, 3), (2, 0, 1))),
        Constraints(no_repeat_ngram_size=50, bad_words=((1,) * 50,)),
    ],
)
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(TOKENS, min_size=1, max_size=WIDTH), st.lists(TOKENS, max_size=WIDTH))
def test_the_logits_are_those_of_a_plain_loop_whatever_the_padding(constraints, prompt, new):
    def padded(tokens):
        return np.array([tokens + [2] * (WIDTH - len(tokens))]), np.array([len(tokens)])

    np.testing.assert_allclose(applied(constraints, *padded(prompt), *padded(new)), plain(constraints, prompt, new))
