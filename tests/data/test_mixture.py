"""Mixing: shares of the tokens over any window, batches that depend on the step alone, and whole epochs."""

import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_jax.data import mixture, mixture_text
from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.mixture import MixedBatches, Mixture

ROW_LENGTH = 100


@dataclasses.dataclass
class Sized:
    """Rows that say which they are: a label has the corpus and the row, and a weight the row's tokens."""

    number: int
    sizes: np.ndarray
    row_length = ROW_LENGTH
    source_length = 0
    most_segments = 1

    def __len__(self):
        return len(self.sizes)

    @property
    def fill(self):
        return self.sizes.mean() / ROW_LENGTH

    def row_tokens(self, rows):
        return self.sizes[rows]

    def batch(self, rows):
        return Batch({}, np.stack([np.full_like(rows, self.number), rows], axis=1), self.sizes[rows])


def corpora_of(shapes):
    """Each shape is a number of rows, and the tokens of the emptiest. Half the rows have so few, and half are full."""
    rng = np.random.default_rng(0)
    return [Sized(number, rng.choice([least, ROW_LENGTH], rows)) for number, (rows, least) in enumerate(shapes)]


def taken(batches, steps):
    """The corpus, the number and the tokens of each row of those steps."""
    all_batches = [batches.batch(step) for step in steps]
    corpora, rows = np.concatenate([batch.labels for batch in all_batches]).T
    return corpora, rows, np.concatenate([batch.weights for batch in all_batches])


def window_shares(mix, first_step, steps, seed=0):
    """Each corpus's share of the tokens in every 100 steps of 8 rows."""
    corpora, _, tokens = taken(MixedBatches(mix, 8, seed), range(first_step, first_step + steps))
    by_step = np.stack([(tokens * (corpora == n)).reshape(steps, 8).sum(axis=1) for n in range(len(mix.corpora))], 1)
    windows = np.lib.stride_tricks.sliding_window_view(by_step, 100, axis=0).sum(axis=-1)
    return windows / windows.sum(axis=1, keepdims=True)


shapes = st.lists(st.tuples(st.sampled_from([1, 7, 300, 5000]), st.sampled_from([20, 60, 100])), min_size=2, max_size=4)
weights = st.lists(st.sampled_from([1e-30, 1e-4, 0.02, 1, 3, 50]), min_size=4, max_size=4)
steps = st.sampled_from([1, 977, 2**31 - 1000])


@settings(max_examples=8, deadline=None, derandomize=True)
@given(shapes, weights, steps, st.integers(0, 2**32 - 1))
def test_any_100_steps_keep_to_the_shares(shapes, weights, first_step, seed):
    weights = np.array(weights[: len(shapes)])
    shares = window_shares(Mixture(corpora_of(shapes), list(weights)), first_step, 130, seed)
    assert np.abs(shares - weights / weights.sum()).max() < 0.01


@pytest.mark.slow
def test_the_shares_hold_across_the_blocks_of_large_corpora_with_very_uneven_rows():
    mix = Mixture(corpora_of([(50_000, 5), (40_000, 10), (30_000, 100)]), [2, 2, 1])
    assert np.abs(window_shares(mix, 1, 15_000) - [0.4, 0.4, 0.2]).max() < 0.01


@settings(max_examples=15, deadline=None, derandomize=True)
@given(shapes, weights, steps, st.lists(st.integers(0, 7), min_size=1, unique=True))
def test_a_batch_depends_on_its_step_alone_and_a_host_gets_its_own_rows(shapes, weights, step, own_rows):
    mix = Mixture(corpora_of(shapes), weights[: len(shapes)])
    in_turn = MixedBatches(mix, 8, seed=3)
    whole = taken(in_turn, range(step, step + 3))[1][-8:], in_turn.batch(step + 2).labels
    resumed = MixedBatches(mix, 8, seed=3).batch(step + 2, np.array(own_rows))
    np.testing.assert_array_equal(resumed.labels, whole[1][own_rows])
    np.testing.assert_array_equal(resumed.labels[:, 1], whole[0][own_rows])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 100)), min_size=2, max_size=4), weights)
def test_each_corpus_gives_every_row_once_before_any_comes_again(shapes, weights):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixture, "BLOCK_ROWS", 16)  # so that blocks and epochs do not line up
        corpora, rows, _ = taken(MixedBatches(Mixture(corpora_of(shapes), weights[: len(shapes)]), 8, 0), range(1, 16))
    for number, (size, _) in enumerate(shapes):
        own = rows[corpora == number].tolist()
        for start in range(0, len(own), size):
            epoch = own[start : start + size]
            assert len(set(epoch)) == len(epoch)


def test_without_weights_an_epoch_has_every_row_once():
    mix = Mixture(corpora_of([(50, 10), (3, 100), (27, 70)]))
    assert len(mix) == 80
    np.testing.assert_allclose(mix.epochs(160), 2)
    epochs = [
        list(zip(*taken(MixedBatches(mix, 8, 0), range(first, first + 10))[:2], strict=True)) for first in (1, 11)
    ]
    assert len(set(epochs[0])) == len(set(epochs[1])) == 80
    assert epochs[0] != epochs[1]


def test_an_epoch_has_the_tokens_of_all_the_corpora():
    mix = Mixture([Sized(0, np.full(90, 100)), Sized(1, np.full(20, 50))], [1, 1])
    assert len(mix) == 50 + 100  # 5,000 tokens of each
    np.testing.assert_allclose(mix.epochs(len(mix)), [5000 / 9000, 5000 / 1000])


@pytest.mark.parametrize(("weights", "share"), [(None, 0.9), ([1, 3], 0.25)])
def test_the_tokenizers_sample_follows_the_shares(weights, share):
    pairs = Corpus("pairs", lambda: (Example(["aaaa", "aaaaa"], "pairs", line) for line in range(20_000)))
    book = Corpus("book", lambda: iter([Example(["b" * 20_000], "book", 1)]))
    sample = mixture_text.sample(mixture_text.join("both", [pairs, book], weights), [pairs, book], weights)
    letters = collections.Counter("".join(text for example in sample.read() for text in example.texts))
    assert letters["a"] / letters.total() == pytest.approx(share, abs=0.01)


def test_the_sample_of_a_large_mixture_reaches_the_end_of_each_corpus(monkeypatch):
    monkeypatch.setattr(mixture_text, "SAMPLED_CHARACTERS", 1000)

    def sorted_corpus(letters):
        return Corpus(letters, lambda: (Example([letter * 10], letters, 1) for letter in letters for _ in range(1000)))

    corpora = [sorted_corpus("ab"), sorted_corpus("cde")]
    sample = mixture_text.sample(mixture_text.join("both", corpora, [2, 3]), corpora, [2, 3])
    assert collections.Counter("".join(example.texts[0] for example in sample.read())) == dict.fromkeys("abcde", 200)
