"""Every option of `translate`, `evaluate` and `attention` changes the result, or is refused."""

import dataclasses
import io
import json
import sys

import pytest

import transformer_jax as tj
from tests.support import FIXTURES, ROOT, assert_refused
from transformer_jax.data import demo

EXPORT = FIXTURES / "format1" / "export"
GOLDEN = ROOT / "tests" / "golden"
SOURCES, REFERENCES = zip(*demo.pairs("val")[:2], strict=True)
PAIR = f"{SOURCES[0]}\t{REFERENCES[0]}\n"


def test_another_encoding_is_read_from_a_file_a_pipe_and_a_corpus(command, tmp_path, monkeypatch):
    path = tmp_path / "a.tsv"
    path.write_text(PAIR)
    scores = command("evaluate", EXPORT, path)[1]
    path.write_text(PAIR, "utf-16")
    assert command("evaluate", EXPORT, path, "--encoding", "utf-16")[1] == scores
    assert_refused(command("evaluate", EXPORT, path), "--encoding")

    path.write_text(SOURCES[0], "utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    for source in [], ["--input", path]:
        assert command("translate", EXPORT, *source, "--encoding", "utf-16") == (0, f"{REFERENCES[0]}\n", "")
    assert_refused(command("translate", EXPORT, "--input", path), "--encoding")
    assert_refused(command("translate", EXPORT, "--input", path, "--encoding", "klingon"), "klingon")
    assert_refused(command("generate", GOLDEN / "gpt2", "--input", path, "--encoding", "ascii"), "a.tsv, line 1")
    assert_refused(command("generate", GOLDEN / "gpt2", "--prompt", "a", "--encoding", "utf-16"), "--prompt")


def test_each_option_of_evaluate_changes_its_scores(command, tmp_path):
    (tmp_path / "a.tsv").write_text(f"{SOURCES[1]}\tEin ganz anderer Satz.\n{PAIR}")

    def scores(*options):
        return json.loads(command("evaluate", EXPORT, tmp_path / "a.tsv", "--json", *options)[1])

    plain = scores("--no-header")
    assert plain["bleu"] < 90 and scores("--header")["bleu"] == pytest.approx(100)
    assert scores("--columns", "2,1")["chrf"] < plain["chrf"]
    assert scores("--prefix", "The dog ")["perplexity"] != plain["perplexity"]
    assert scores("--bleu-tokenizer", "char")["bleu"] != plain["bleu"]
    assert_refused(command("evaluate", EXPORT, tmp_path / "a.tsv", "--beam", "65"), "1 to 64")
    assert_refused(command("evaluate", EXPORT, tmp_path / "a.tsv", "--bleu-tokenizer", "jieba"), "jieba", "13a")


@pytest.mark.parametrize(
    "option", ["--beam=2", "--prefix=a", "--split-sentences", "--no-split-sentences", "--bleu-tokenizer=zh"]
)
def test_a_translators_options_are_refused_for_another_model(command, option):
    assert_refused(command("evaluate", GOLDEN / "gpt2", "demo:val", option), "encoder-decoder")


def test_evaluate_follows_the_script_of_its_references(tmp_path, monkeypatch):
    model = tj.load(EXPORT)
    (tmp_path / "a.tsv").write_text("I like tea.\t我喜欢喝茶。\n")
    monkeypatch.setattr(model.tokenizer, "decode", lambda ids: ["我喜欢喝茶。"] * len(ids))
    scores = model.evaluate(tmp_path / "a.tsv")
    assert scores["bleu"] == pytest.approx(100) and "tok:zh" in scores["bleu_signature"]


def test_a_new_model_translates_a_line_as_its_clean_spelling():
    model = tj.load(EXPORT)
    model.tokenizer = model.tokenizer.for_new_run()
    model.decode = dataclasses.replace(model.decode, split_sentences=True)
    odd = " ".join(SOURCES).replace(" ", "\u00a0 ").replace("he", "h\u00ade")
    assert model.translate([odd, "\u200b"]) == [" ".join(model.translate(SOURCES)), ""]


@pytest.mark.parametrize("name", ["t5", "bert"])
def test_characters_that_the_tokenizer_lacks_are_named(command, tmp_path, name):
    status, _, err = command("attention", GOLDEN / name, "a 茶 man", "--output", tmp_path / "a.html")
    assert status == 0 and err.count("'茶' (1)") == 1
    if name == "t5":
        (tmp_path / "in").write_text("\na 茶 man\n")
        assert "in, line 2: '茶' (1)" in command("translate", GOLDEN / name, "--input", tmp_path / "in")[2]
