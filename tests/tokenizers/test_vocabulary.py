"""What a trained vocabulary holds: runs of spaces, symbols, room for its script, and the sample behind it."""

import json

import pytest
import tokenizers

from transformer_jax.config.schema import DataConfig
from transformer_jax.data import demo
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.errors import InputError
from transformer_jax.storage.huggingface.tokenizer_export import ConvertedTokenizer
from transformer_jax.tasks import samples
from transformer_jax.tokenizers.trained import SentencePieceTokenizer
from transformer_jax.tokenizers.vocabulary import VocabularyPlan

LINES = [english for english, _ in demo.pairs("val")[:40]]


def exported_ids(tokenizer, texts):
    """The ids that the tokenizers library gives with the files of an export."""
    files = ConvertedTokenizer(tokenizer, 64, marks_start=False, marks_end=False).files()
    pipeline = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
    if hasattr(pipeline, "compile"):
        pipeline = pipeline.compile()
    return [list(encoding.ids) for encoding in pipeline.encode_batch(texts)]


def test_indentation_takes_one_token():
    code = [" " * (4 * (index % 4)) + line for index, line in enumerate(LINES)]
    tokenizer = SentencePieceTokenizer.train(code, 500, sentences=False)
    [indented, plain] = tokenizer.encode([" " * 8 + "x", " x"])
    assert len(indented) <= len(plain) + 1
    texts = [" " * count + "the" for count in range(40)]
    assert tokenizer.decode(tokenizer.encode(texts)) == texts
    assert exported_ids(tokenizer, texts) == tokenizer.encode(texts)


@pytest.mark.parametrize("sentences", [True, False])
def test_a_symbol_is_one_token_anywhere_and_in_an_export(sentences):
    symbols = ("<2de>", "{name}", "%d", 'a,"b', "[x]")
    tokenizer = SentencePieceTokenizer.train(LINES, VocabularyPlan(400, symbols=symbols), sentences)
    for symbol in symbols:
        texts = [symbol, f"{symbol} The dog.", f"the{symbol}dog", f"the {symbol} {symbol}{symbol}."]
        encoded = tokenizer.encode(texts)
        assert [tokenizer.pieces(ids).count(symbol) for ids in encoded] == [1, 1, 1, 3]
        assert tokenizer.decode(encoded) == texts
        assert exported_ids(tokenizer, texts) == encoded


def test_a_reserved_language_tag_can_be_chosen_though_the_sample_lacks_it():
    tokenizer = SentencePieceTokenizer.train(LINES, VocabularyPlan(400, symbols=(">>de<<",)), sentences=True)
    assert list(tokenizer.languages.ids) == ["de"]


def test_a_special_token_cannot_be_a_symbol():
    with pytest.raises(InputError, match="</s> cannot be a symbol"):
        SentencePieceTokenizer.train(LINES, VocabularyPlan(400, symbols=("</s>",)), sentences=True)


def test_symbols_are_given_as_a_list_or_as_text():
    for given in ["[a]", "%d"], "[a],%d", "[a], %d", json.dumps(["[a]", "%d"]):
        assert DataConfig(symbols=given).symbols == ("[a]", "%d")
    with pytest.raises(ValueError, match="symbols must be a list of symbols without spaces"):
        DataConfig(symbols=["a b"])


def test_only_a_recipes_size_grows_and_only_for_a_large_alphabet():
    chinese = ["".join(map(chr, range(0x4E00, 0x4E00 + 3350)))]
    assert VocabularyPlan(4000, may_grow=True).size_for(chinese) == 5504  # 256 + 3,350 + 1,872, rounded up
    assert VocabularyPlan(6956, may_grow=True).size_for(chinese) == 6956  # 3,350 merges, so just enough
    assert VocabularyPlan(6954, may_grow=True).size_for(chinese) == 7040
    assert VocabularyPlan(8000, may_grow=True).size_for(chinese) == 8000
    assert VocabularyPlan(4000, may_grow=False).size_for(chinese) == 4000
    assert VocabularyPlan(37_000, may_grow=True).size_for(chinese) == 37_000
    assert VocabularyPlan(4000, may_grow=True).size_for(LINES) == 4000


def test_a_sample_is_bounded_and_covers_the_whole_corpus(monkeypatch):
    monkeypatch.setattr(samples, "TOKENIZER_CHARACTERS", 8 * 100)
    corpus = Corpus("sorted", lambda: (Example([f"{n:08}"], "sorted", n) for n in range(10_000)))
    assert samples.document_sample(corpus) == [f"{n:08}" for n in range(0, 10_000, 128)]
