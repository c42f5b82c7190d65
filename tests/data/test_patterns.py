"""Patterns as people write them for folders of shards."""

import json

import pytest

from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError
from transformer_jax.tasks.language_model import LanguageModel


def documents(name):
    return open_corpus(str(name), LanguageModel.example_format)


def test_an_empty_marker_file_does_not_divide_the_documents_that_are_held_out(tmp_path, caplog):
    texts = ["\n\n".join(f"Paragraph {part} of document {number}." for part in range(4)) for number in range(60)]
    (tmp_path / "part-0.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (tmp_path / "_SUCCESS").touch()
    with caplog.at_level("INFO", "transformer_jax"):
        sides = hold_out(documents(tmp_path / "*"), 0.2)
    assert sorted(example.texts[0] for side in sides for example in side.read() if example.texts[0]) == sorted(texts)
    assert "running text" not in caplog.text


def test_a_shells_ways_to_name_several_shards_are_refused_with_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "web0.txt", "web1.txt", "code.txt":
        (tmp_path / name).write_text("Some text.\n")
    for name in "web{0..1}.txt", "web{0,1}.txt":
        with pytest.raises(InputError, match="no braces"):
            documents(name)
    with pytest.raises(InputError, match=r'a list: .\["web\*\.txt", "code\*\.txt"\]'):
        documents("web*.txt,code*.txt")
