import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.data import cooccurrence
from transformer_jax.data.cooccurrence import token_vectors

WORDS = 60  # in each language. Word n translates into n + WORDS


def word_for_word(count):
    rng = np.random.default_rng(0)
    sources = [rng.choice(WORDS, 5, replace=False) for _ in range(count)]
    return [(source, rng.permutation(source) + WORDS) for source in sources]


def test_a_words_nearest_neighbour_is_its_translation():
    ids, vectors = token_vectors(word_for_word(1500), 32)
    vectors = vectors[np.argsort(ids)]
    similarity = vectors @ vectors.T - 2 * np.eye(2 * WORDS)
    assert similarity[:WORDS].argmax(axis=1).tolist() == list(range(WORDS, 2 * WORDS))


def test_only_the_commonest_tokens_get_vectors(monkeypatch):
    monkeypatch.setattr(cooccurrence, "MOST_TOKENS", 3)
    monkeypatch.setattr(cooccurrence, "MOST_CONTEXTS", 2)
    pairs = [(np.array([7, 7, 7, 1, 4]), np.array([9, 9, 9, 9, 2, 4]))]
    assert token_vectors(pairs, 2).ids.tolist() == [9, 7, 4]


texts = st.lists(st.integers(0, 30), min_size=1, max_size=6).map(np.array)


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5), st.integers(1, 40))
def test_any_corpus_gives_each_of_its_tokens_a_finite_vector(pairs, width):
    ids, vectors = token_vectors(pairs, width)
    assert sorted(ids) == sorted({token for pair in pairs for text in pair for token in text})
    assert vectors.shape == (len(ids), width)
    for length in np.linalg.norm(vectors, axis=1):
        assert length == pytest.approx(1, abs=1e-3) or length == pytest.approx(0, abs=1e-3)
