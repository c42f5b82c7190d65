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
    for pieces in tokenizer(), tokenizer(mask=True):
        (ids,) = pieces.encode([text])
        assert pieces.decode([ids]) == [text] and not pieces.special_ids & set(ids)


def test_the_size_fits_a_small_corpus():
    assert 258 < SentencePieceTokenizer.train(LINES, 32_000, sentences=True).vocab_size < 1000


def test_too_small_a_size_names_the_least_that_works():
    with pytest.raises(InputError, match=r"vocab_size=100 is too small: .* at least 2\d\d"):
        SentencePieceTokenizer.train(LINES, 100, sentences=True)
