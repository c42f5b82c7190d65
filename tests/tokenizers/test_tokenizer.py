import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import tokenizer
from transformer_jax.data import demo
from transformer_jax.errors import InputError
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

LINES = [english for english, _ in demo.pairs("val")[:20]]


@settings(max_examples=200)
@given(st.text() | st.text(" \u2581a\0\n"))
@example(" a  b\t…²🙂\n")
@example("</s><unk><mask><0x41>")
def test_any_text_comes_back_exactly(text):
    for trained in tokenizer(), tokenizer(mask=True):
        (ids,) = trained.encode([text])
        assert trained.decode([ids]) == [text] and not trained.special_ids & set(ids)


def test_the_size_fits_a_small_corpus():
    assert 258 < SentencePieceTokenizer.train(LINES, 32_000, sentences=True).vocab_size < 1000


def test_too_small_a_size_names_the_least_that_works():
    with pytest.raises(InputError, match="vocab_size=100 is too small") as refusal:
        SentencePieceTokenizer.train(LINES, 100, sentences=True)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert SentencePieceTokenizer.train(LINES, least, sentences=True).vocab_size == least
    with pytest.raises(InputError, match=f"at least {least}"):
        SentencePieceTokenizer.train(LINES, least - 1, sentences=True)
