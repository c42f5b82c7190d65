"""A new translator reads every spelling of a source alike, here and in the files that other libraries run."""

import dataclasses
import functools
import json
import unicodedata

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.golden.own_models import CORPUS, own_model
from tests.golden.variants import HERE
from tests.support import FIXTURES, small_config
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.storage.model_io import export_model, load_model
from transformer_jax.tasks import task_for
from transformer_jax.tokenizers import pipelines
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

CLEAN = "The café sat 10² on\u200d the\u200c mat."
NOISY = " The\u00a0cafe\u0301  s\u00adat\t10² \u200b on\u200d the\u200c\u202fm\ufeffat.\u3000"
NOISY += "\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u061c\u2060"
TAGGED = [">>de<< The cat", ">>de<<The cat", ">>pt_BR<< The cat"]


@functools.cache
def tagged(name):
    pieces = SentencePieceTokenizer.train([*CORPUS, *TAGGED], 330, sentences=True)
    return dataclasses.replace(own_model(name), tokenizer=pieces)


def source_ids(tokenizer, texts):
    return tokenizer.encode(list(map(tokenizer.clean_source, texts)))


def file_ids(folder, texts):
    pipeline, _ = pipelines.compiled(json.loads((folder / "tokenizer.json").read_text()))
    return [list(pipeline.encode(text).ids) for text in texts]


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    export_model(tagged("marian"), folder := tmp_path_factory.mktemp("marian"), "huggingface")
    return folder


def test_sources_are_cleaned_and_targets_keep_their_characters():
    pieces = own_model("marian").tokenizer
    corpus = Corpus("pair", lambda: iter([Example([NOISY, NOISY], "pair", 1)]))
    store = task_for(small_config(vocab_size=330, max_length=128), pieces).evaluation_data(corpus).store
    cut = store.lengths[0, 0]
    assert pieces.decode([store.tokens[:cut], store.tokens[cut:]]) == [CLEAN, NOISY]


def test_stored_runs_and_imported_models_read_sources_as_they_did():
    for folder in FIXTURES / "format1" / "export", HERE / "t5":
        assert tj.load(folder).tokenizer.clean_source(NOISY) == NOISY


@pytest.mark.parametrize("form", ["native", "huggingface"])
@pytest.mark.parametrize("name", ["marian", "t5"])
def test_exports_clean_sources_and_not_targets(name, form, tmp_path):
    export_model(tagged(name), tmp_path, form)
    pieces = tj.load(tmp_path).tokenizer
    assert source_ids(pieces, [NOISY, *TAGGED]) == tagged(name).tokenizer.encode([CLEAN, *TAGGED])
    assert pieces.decode(pieces.encode_targets([NOISY])) == [NOISY]


@given(st.text(st.characters(categories=["L", "P", "Zs"], max_codepoint=0xD7A3), max_size=12), st.booleans())
@example(NOISY, False)
@example("Việt 한국 が", True)
def test_both_exported_tokenizers_give_our_ids(marian, text, decomposed):
    text = unicodedata.normalize("NFD", text) if decomposed else text
    ours = source_ids(tagged("marian").tokenizer, [text])
    assert file_ids(marian, [text]) == ours
    assert sentencepiece.SentencePieceProcessor(model_file=str(marian / "source.spm")).encode([text]) == ours


def test_a_language_tag_is_one_token_as_marians_tokenizer_expects(marian):
    pieces, vocabulary = tagged("marian").tokenizer, json.loads((marian / "vocab.json").read_text())
    [rest] = pieces.encode(["The cat"])
    assert source_ids(pieces, TAGGED) == [[vocabulary[tag], *rest] for tag in (">>de<<", ">>de<<", ">>pt_BR<<")]
    texts = [*TAGGED, ">>fr<< was never trained on"]
    assert file_ids(marian, texts) == source_ids(pieces, texts)
    assert pieces.decode(source_ids(pieces, ["The >>de<< cat"])) == ["The >>de<< cat"]  # past the start, it is text


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_the_export_of_a_fine_tuned_translator_cleans_too(name, tmp_path):
    saved = load_model(HERE / name)
    export_model(dataclasses.replace(saved, tokenizer=saved.tokenizer.for_new_run()), tmp_path, "huggingface")
    texts = ["The\u00a0c\u00adat  cafe\u0301", "The cat café"]
    if name == "t5":
        noisy, clean = file_ids(tmp_path, texts)
    else:
        noisy, clean = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "source.spm")).encode(texts)
    assert noisy == clean
    assert source_ids(tj.load(tmp_path).tokenizer, texts) == saved.tokenizer.encode(texts[1:] * 2)
