"""A line of several sentences comes back whole."""

import dataclasses
import json

import pytest

import transformer_jax as tj
from tests.support import FIXTURES, assert_refused
from transformer_jax.data import demo

EXPORT = FIXTURES / "format1" / "export"
SOURCES, REFERENCES = zip(*demo.pairs("val")[:12], strict=True)


@pytest.fixture
def model():
    return tj.load(EXPORT)


def test_each_sentence_is_translated_and_blank_lines_stay(model):
    first, second, third = model.translate(SOURCES[:3])
    lines = [" ".join(SOURCES[:2]), " ", SOURCES[2]]
    assert model.translate(lines, split_sentences=True) == [f"{first} {second}", "", third]
    as_stored = model.translate(lines, warn=False)
    assert as_stored[0] != f"{first} {second}"
    model.decode = dataclasses.replace(model.decode, split_sentences=True)
    assert model.translate(lines) == [f"{first} {second}", "", third]
    assert model.translate(lines, split_sentences=False, warn=False) == as_stored


@pytest.fixture
def sources(model, monkeypatch):
    """What the model reads for a line, if it is stored with that `decode.split_sentences`."""

    def sources(line, stored, **options):
        read = []
        model.decode = dataclasses.replace(model.decode, split_sentences=stored)
        monkeypatch.setattr(
            model.tokenizer, "encode", lambda texts: read.extend(texts) or encode(["The man"] * len(texts))
        )
        model.translate([line], warn=False, **options)
        return read

    encode = model.tokenizer.encode
    return sources


@pytest.mark.parametrize(
    ("stored", "prefix", "splits"),
    [
        (None, "translate English to German: ", True),
        (None, "translate English to Brazilian Portuguese: ", True),
        (None, "Translate from Chinese (Simplified) into English: ", True),
        (None, "Translate to German: ", True),
        (None, "translate en-de: ", True),
        (None, "<2de> ", True),
        (None, "summarize: ", False),
        (None, "grammar: ", False),
        (None, "cola sentence: ", False),
        (None, "", False),
        (False, "translate English to German: ", False),
        (True, "summarize: ", False),
        (True, ">>de<< summarise: ", False),
        (True, "grammar: ", True),
        (True, "paraphrase: ", True),
        *((True, tag, True) for tag in (">>de<< >>formal<< ", "__de__ ", "[de] ", "[pt-BR] ", "deu_Latn ", "de_DE ")),
    ],
)
def test_each_sentence_gets_the_prefix_whether_it_is_given_or_in_the_line(sources, stored, prefix, splits):
    expected = [prefix + text for text in (["Go home.", "Sleep."] if splits else ["Go home. Sleep."])]
    assert sources("Go home. Sleep.", stored, prefix=prefix) == expected
    assert sources(f"{prefix}Go home. Sleep.", stored) == expected


@pytest.mark.parametrize(
    "start",
    [
        *("Note: ", "Peter: ", "peter: ", "error: ", "Summary: ", "Grammar: ", "Translate this to French: "),
        *("[sic] ", "[ok] ", "[1] ", "<em>", "__Note__ ", "en_US is a locale: "),
    ],
)
def test_ordinary_text_is_not_repeated(sources, start):
    assert sources(f"{start}Go home. Sleep.", True) == [f"{start}Go home.", "Sleep."]


def test_a_summariser_splits_only_when_told_to(sources):
    assert sources("Go home. Sleep.", True, prefix="Write a summary: ") == ["Write a summary: Go home. Sleep."]
    assert sources("summarize: Go home. Sleep.", True, split_sentences=True) == [
        "summarize: Go home.",
        "summarize: Sleep.",
    ]


def test_the_length_limit_is_a_sentences_and_its_message_names_the_line(model, command, tmp_path):
    path = tmp_path / "in"
    path.write_text(" ".join(SOURCES) + "\n")
    assert_refused(command("translate", EXPORT, "--input", path, "--no-split-sentences"), "in, line 1: ", "room for 63")
    whole = " ".join(model.translate(SOURCES)) + "\n"
    assert command("translate", EXPORT, "--input", path, "--split-sentences") == (0, whole, "")
    path.write_text(f"{SOURCES[0]}\n{SOURCES[1]} The {'man ' * 70}\n")
    assert_refused(command("translate", EXPORT, "--input", path, "--split-sentences"), "in, line 2, sentence 2: ")


def test_evaluate_scores_paragraphs_that_the_model_could_not_take_in_one_piece(model, command, tmp_path):
    path = tmp_path / "a.tsv"
    paragraph = f"{' '.join(SOURCES)}\t{' '.join(model.translate(SOURCES))}\n"
    pair = f"{SOURCES[0]}\t{model.translate(SOURCES[:1])[0]}\n"
    path.write_text(pair)
    alone = model.evaluate(path)["perplexity"]
    for text, perplexity in (paragraph, None), (pair + paragraph, alone):
        path.write_text(text)
        status, out, err = command("evaluate", EXPORT, path, "--split-sentences", "--bleu-tokenizer", "char", "--json")
        scores = json.loads(out)
        assert status == 0 and scores["bleu"] == pytest.approx(100) and "tok:char" in scores["bleu_signature"]
        assert scores.get("perplexity") == perplexity and "Perplexity leaves out 1 pair" in err
    assert_refused(command("evaluate", EXPORT, path), "a.tsv, line 2")
