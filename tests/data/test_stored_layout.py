"""A stored layout reads a corpus as it was read then, whatever would be guessed today."""

import json
from pathlib import Path

import pytest

from tests.support import assert_refused, metrics, train_arguments
from transformer_jax.data import column_names, demo
from transformer_jax.data.corpus import open_corpus, open_validation
from transformer_jax.data.example_format import DOCUMENTS_ONLY, DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError

PAIRS = [["Hi.", "Hallo."], ["Yes, I do.", "Ja."]]
ENGLISH_FIRST = "en\tde\nHi.\tHallo.\nYes, I do.\tJa.\n"
GERMAN_FIRST = "de\ten\nHallo.\tHi.\nJa.\tYes, I do.\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).write_text(content)
    return name


def texts(corpus):
    return [list(example.texts) for example in corpus.read()]


def through_json(corpus):
    return json.loads(json.dumps(corpus.stored_layout()))


def guess_the_other_direction(monkeypatch):
    monkeypatch.setattr(column_names, "SOURCES", ("target",))
    monkeypatch.setattr(column_names, "TARGETS", ("source",))


# The files, the corpus's name, the example format, and the examples.
CORPORA = {
    "a titled CSV": (
        {"a.csv": 'Title\ntarget; id; source\nHallo.; 1; Hi.\nJa.; 2; "Yes, I do."\n'},
        "a.csv",
        TRANSLATION_PAIRS,
        PAIRS,
    ),
    "shards": (
        {"1.tsv": ENGLISH_FIRST, "2.tsv": ENGLISH_FIRST, "3.tsv": "en\tde\n", "4.tsv": GERMAN_FIRST},
        "*.tsv",
        TRANSLATION_PAIRS,
        PAIRS * 3,
    ),
    "a table named txt": ({"a.txt": ENGLISH_FIRST}, "a.txt", TRANSLATION_PAIRS, PAIRS),
    "a joined prompt": (
        {"part-0": '{"output": "3", "input": "1 2", "instruction": "Add."}\n'},
        "part-0",
        DOCUMENTS_OR_PROMPTS,
        [["Add.\n\n1 2", "3"]],
    ),
    "a JSON array": ({"a.json": '[\n{"text": "Hi."}\n]'}, "a.json", DOCUMENTS_ONLY, [["Hi."]]),
    "running text": ({"a.txt": "Once.\nTwice.\n"}, "a.txt", DOCUMENTS_ONLY, [["Once.\nTwice.\n"]]),
    "aligned": ({"a.en": "Hi.\nYes, I do.\n", "a.de": "Hallo.\nJa.\n"}, "a.en,a.de", TRANSLATION_PAIRS, PAIRS),
}


@pytest.mark.parametrize(("files", "name", "example_format", "examples"), CORPORA.values(), ids=CORPORA)
def test_nothing_is_guessed_again(monkeypatch, files, name, example_format, examples):
    for file, content in files.items():
        write(file, content)
    first = open_corpus(name, example_format)
    monkeypatch.delattr("transformer_jax.data.corpus.guess_corpus_layout")
    again = open_corpus(name, example_format, stored=through_json(first))
    assert texts(again) == examples
    assert (again.fingerprint, again.columns) == (first.fingerprint, first.columns)
    assert through_json(again) == through_json(first)


def test_a_changed_rule_spares_a_stored_corpus_that_has_moved(monkeypatch):
    write("a.tsv", GERMAN_FIRST.replace("de\ten", "target\tsource"))
    stored = through_json(hold_out(open_corpus("a.tsv", TRANSLATION_PAIRS), 0.5)[0])
    Path("a.tsv").rename("b.tsv")
    guess_the_other_direction(monkeypatch)
    assert texts(open_corpus("b.tsv", TRANSLATION_PAIRS)) == [pair[::-1] for pair in PAIRS]
    assert texts(open_corpus("b.tsv", TRANSLATION_PAIRS, stored=stored)) == PAIRS


def test_a_layout_is_not_applied_to_other_text():
    train = open_corpus(write("train.tsv", ENGLISH_FIRST), TRANSLATION_PAIRS)
    stored = through_json(open_validation(write("val.tsv", ENGLISH_FIRST), train))
    assert texts(open_validation(write("val.tsv", GERMAN_FIRST), train, stored)) == PAIRS


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.tsv", {"columns": "de,en"}),
        ("a.tsv", {"header": False}),
        ("a.tsv", {"encoding": "cp1252"}),
        ("text:a.tsv", {}),
    ],
)
def test_a_layout_does_not_overrule_new_settings(name, settings):
    first = open_corpus(write("a.tsv", ENGLISH_FIRST), DOCUMENTS_OR_PROMPTS)
    changed = open_corpus(name, DOCUMENTS_OR_PROMPTS, **settings, stored=through_json(first))
    assert changed.fingerprint == open_corpus(name, DOCUMENTS_OR_PROMPTS, **settings).fingerprint
    assert changed.fingerprint != first.fingerprint


def test_shards_that_are_alike_share_an_entry():
    for number in range(50):
        write(f"{number}.tsv", f"Word{'s' * number}\tWort{'e' * number}\nHi.\tHallo.\n")
    [entry] = through_json(open_corpus("*.tsv", TRANSLATION_PAIRS, header=False))["files"]
    assert entry["count"] == 50


@pytest.mark.parametrize(
    "damage", [{"files": []}, {"files": [{"count": 1, "form": "xls", "table": None}]}, {"files": 3}]
)
def test_a_damaged_layout_is_refused(damage):
    stored = through_json(open_corpus(write("a.tsv", ENGLISH_FIRST), TRANSLATION_PAIRS))
    with pytest.raises(InputError, match=r"stored layout of a\.tsv is damaged"):
        open_corpus("a.tsv", TRANSLATION_PAIRS, stored=stored | damage)


@pytest.mark.slow
def test_a_run_resumes_by_its_layouts_after_the_rules_have_changed(command, monkeypatch):
    for name, pairs in {"train.tsv": demo.pairs("test"), "val.tsv": demo.pairs("val")[:5]}.items():
        write(name, "target\tsource\n" + "".join(f"{german}\t{english}\n" for english, german in pairs))

    def train(workdir, steps):
        settings = {"data_train": "train.tsv", "data_val": "val.tsv", "train_bleu_sentences": 0}
        return command(*train_arguments("", workdir, train_steps=steps, **settings))

    assert train("whole", 3)[0] == 0
    assert train("run", 1)[0] == 0

    # A run that was stored without layouts gets them at its next resume.
    record = json.loads(Path("run/model.json").read_text())
    layouts = record["run"].pop("layouts")
    write("run/model.json", json.dumps(record))
    with monkeypatch.context() as patch:
        guess_the_other_direction(patch)
        assert_refused(train("run", 2), "other text or columns")
    assert train("run", 2)[0] == 0
    assert json.loads(Path("run/model.json").read_text())["run"]["layouts"] == layouts

    guess_the_other_direction(monkeypatch)
    assert train("run", 3)[0] == 0
    for key in "loss", "val_loss":
        assert metrics("run", key)[-1] == metrics("whole", key)[-1]
    assert_refused(command("train", "--workdir", "run", "--config.data.columns=1,2"), "other text or columns")
