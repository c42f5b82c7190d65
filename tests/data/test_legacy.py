"""A run stored in format 1 or 2 resumes on the examples that it trained on, however they would be read today."""

import pytest

from transformer_jax.data.corpus import open_corpus, open_validation
from transformer_jax.data.example_format import DOCUMENTS_ONLY, DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS

# The files, their name, the example format and data.columns; then the examples and the fingerprint that 0.2.0 gave.
STORED = {
    "ids": (({"a.csv": "id,en,de\ns1,Hi.,Hallo.\n"}, "a.csv", TRANSLATION_PAIRS, ""), [["s1", "Hi."]], "bbda4b683f7a"),
    "three texts": (
        ({"a.tsv": "Hi.\tHallo.\tSalut.\n"}, "a.tsv", TRANSLATION_PAIRS, ""),
        [["Hi.", "Hallo."]],
        "5cfdca099b4c",
    ),
    "no answer": (
        ({"a.jsonl": '{"instruction": "Add.", "input": "1 2", "output": "3"}\n'}, "a.jsonl", DOCUMENTS_OR_PROMPTS, ""),
        [["Add.", "1 2"]],
        "439cd861f43e",
    ),
    "labels": (({"a.csv": "label,sentence\npos,Good.\n"}, "a.csv", DOCUMENTS_ONLY, ""), [["pos"]], "bb4afb5608ef"),
    "shards": (
        ({"1.csv": "en,de\nHi.,Hallo.\nen,de\n", "2.csv": "de,en\nJa.,Yes.\n"}, "*.csv", TRANSLATION_PAIRS, ""),
        [["Hi.", "Hallo."], ["en", "de"], ["Ja.", "Yes."]],
        "37148b8f11c8",
    ),
    "JSON as text": (
        ({"a.json": '{"text": "Hi."}\n'}, "a.json", DOCUMENTS_OR_PROMPTS, ""),
        [['{"text": "Hi."}\n']],
        "a0fe114d594f",
    ),
    "semicolons": (
        ({"a.csv": "text;\nint a = 1;\n"}, "a.csv", DOCUMENTS_OR_PROMPTS, ""),
        [["int a = 1"]],
        "57fb41616b34",
    ),
    "an unknown header": (
        ({"a.csv": "en,gsw\nHi.,Hoi.\n"}, "a.csv", TRANSLATION_PAIRS, ""),
        [["en", "gsw"], ["Hi.", "Hoi."]],
        "08ea84a36bd4",
    ),
    "a lone CR": (
        ({"a.tsv": "Hi.\tHallo.\rYes.\tJa.\r\n"}, "a.tsv", TRANSLATION_PAIRS, ""),
        [["Hi.", "Hallo.\rYes."]],
        "d572c40e933e",
    ),
    "names under a title": (
        ({"a.csv": "Title\nOurs;Theirs\nHi.;Hallo.\n"}, "a.csv", TRANSLATION_PAIRS, "theirs, OURS"),
        [["Hallo.", "Hi."]],
        "e5f622e8c615",
    ),
    "aligned": (
        ({"a.en": "1\tHi.\n2\tYes.\n", "a.de": "Hallo.\nJa.\n"}, "a.en,a.de", TRANSLATION_PAIRS, "en,de"),
        [["1\tHi.", "Hallo."], ["2\tYes.", "Ja."]],
        "fc8600d86178",
    ),
}


@pytest.mark.parametrize(("stored", "examples", "fingerprint"), STORED.values(), ids=STORED)
def test_a_stored_run_keeps_its_examples_and_fingerprint(tmp_path, monkeypatch, stored, examples, fingerprint):
    files, name, example_format, columns = stored
    monkeypatch.chdir(tmp_path)
    for file, content in files.items():
        (tmp_path / file).write_bytes(content.encode())
    corpus = open_corpus(name, example_format, columns, legacy=True)
    assert corpus.fingerprint.startswith(fingerprint)
    for opened in corpus, open_validation(name, corpus):
        assert [list(example.texts) for example in opened.read()] == examples
