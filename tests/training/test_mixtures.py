"""Lists of corpora: how they are written and opened, and whole runs on them."""

import json
import shutil

import numpy as np
import pytest

import transformer_jax as tj
from tests.support import (
    MICRO,
    assert_refused,
    assert_same_weights,
    config_file,
    finish,
    metrics,
    random_model,
    start,
    write_corpus,
)
from transformer_jax.config import load_config
from transformer_jax.config.corpus_lists import CorpusEntry
from transformer_jax.config.draft import flatten
from transformer_jax.errors import InputError
from transformer_jax.storage.native import RunRecord
from transformer_jax.storage.saved import SavedModel
from transformer_jax.training.corpora import open_corpora
from transformer_jax.training.prefixes import open_like_base, trained_prefixes

TO_GERMAN = {"corpus": "train.en,train.de", "prefix": "<2de> "}
TO_ENGLISH = {"corpus": "train.en,train.de", "prefix": "<2en> ", "reverse": True}
BOTH_WAYS = [TO_GERMAN | {"weight": 3}, TO_ENGLISH]
VALIDATION = [
    TO_GERMAN | {"corpus": "val.en,val.de", "name": "de"},
    TO_ENGLISH | {"corpus": "val.en,val.de", "name": "en", "weight": 3},
    {"corpus": "val.de,val.en", "prefix": "<2en> ", "name": "watched", "weight": 0},
]


def micro(**data):
    return load_config(MICRO, {f"data.{key}": value for key, value in data.items()})


def pairs(*members):
    return [tuple(example.texts) for member in members for example in member.corpus.read()]


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(write_corpus(tmp_path))
    (tmp_path / "a.tsv").write_text("en\tde\ndog\tHund\n")
    (tmp_path / "b.tsv").write_text("de\ten\nKatze\tcat\n")
    (tmp_path / "c.tsv").write_text("fr\ten\nchat\tcat\n")
    return tmp_path


def test_a_list_is_the_same_as_json_in_a_file_and_from_python(tmp_path):
    entries = [{"corpus": "a.tsv", "weight": 3, "reverse": True}, "b.tsv"]
    expected = (CorpusEntry("a.tsv", weight=3.0, reverse=True), CorpusEntry("b.tsv"))
    assert micro(train=json.dumps(entries)).data.train == expected
    assert load_config(config_file(tmp_path, MICRO, f"config.data.train = {entries}")).data.train == expected
    assert load_config({"data": {"train": entries}}).data.train == expected
    assert micro(train="[ab].tsv").data.train == "[ab].tsv"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train", '[{"corpus": "a", "wieght": 2}]', "entry 1: there is no key 'wieght'; did you mean weight"),
        ("train", '["a", {"corpus": "b", "weight": 0}]', "entry 2: weight must be above 0"),
        *(("train", f'[{{"corpus": "a", "weight": {w}}}]', "weight must be") for w in ("-1", "NaN", '"2"', "true")),
        ("train", '[{"corpus": "a", "reverse": "yes"}]', "reverse must be true or false"),
        ("train", '[{"weight": 2}]', "names no corpus"),
        ("train", '[["a", "b"]]', "must be a corpus, or a dict"),
        ("train", "[]", "is an empty list"),
        ("train", "[{corpus: a}]", "is not JSON"),
        ("val", '[{"corpus": "a", "weight": 0}]', "needs an entry with a weight above 0"),
        ("val", '[{"corpus": "a", "name": "x"}, {"corpus": "b", "name": "x"}]', "two entries with the name 'x'"),
    ],
)
def test_a_bad_list_gets_one_message(key, value, message):
    with pytest.raises(InputError, match=f"^data.{key} .*{message}"):
        load_config({}, {f"data.{key}": value})


@pytest.mark.parametrize(
    ("prefix", "tags"),
    [("<2de> ", ("<2de>",)), (">>fr<< [law] ", (">>fr<<", "[law]")), ("deu_Latn ", ("deu_Latn",)), ("translate: ", ())],
)
def test_a_sentence_is_no_tag(prefix, tags):
    assert load_config({"data": {"train": "a.tsv", "prefix": prefix}}).data.tags == tags


def test_only_what_changes_the_batches_changes_the_fingerprint(tables):
    def fingerprint(train):
        return open_corpora(micro(train=train)).train.fingerprint

    def weighted(*weights):
        return [{"corpus": "a.tsv", "weight": weights[0]}, {"corpus": "b.tsv", "weight": weights[1]}]

    assert fingerprint("a.tsv") == fingerprint([{"corpus": "a.tsv", "name": "a"}])
    assert fingerprint(weighted(3, 1)) == fingerprint(weighted(0.3, 0.1))
    changed = [{"corpus": "a.tsv", "reverse": True}], [{"corpus": "a.tsv", "prefix": "<x> "}], ["a.tsv", "b.tsv"]
    others = ["a.tsv", *changed, weighted(3, 1), weighted(1, 1)]
    assert len(set(map(fingerprint, others))) == len(others)


def test_tables_with_one_prefix_go_one_way_and_so_do_their_validation_sets(tables):
    into_english = {"corpus": "a.tsv", "prefix": "<2en> ", "reverse": True}
    train = ["a.tsv", "b.tsv", {"corpus": "b.tsv", "columns": "de,en"}, into_english]
    val = ["b.tsv", into_english | {"corpus": "b.tsv"}, into_english | {"reverse": False}]
    corpora = open_corpora(micro(train=train, val=val))
    assert pairs(*corpora.mixture) == [("dog", "Hund"), ("cat", "Katze"), ("Katze", "cat"), ("<2en> Hund", "dog")]
    assert pairs(*corpora.validation_sets) == [("cat", "Katze"), ("<2en> Katze", "cat"), ("<2en> Hund", "dog")]


def test_a_validation_set_is_read_like_whichever_corpus_has_its_languages(tables):
    corpora = open_corpora(micro(train=["b.tsv", "c.tsv"], val="c.tsv", prefix="<2en> "))
    assert pairs(corpora.validation_sets[0]) == [("<2en> chat", "cat")]
    assert trained_prefixes(corpora, None) == {"<2en> ": ["de,en", "fr,en"]}


def test_a_held_out_pair_is_trained_on_in_neither_direction(tables):
    corpora = open_corpora(micro(train=BOTH_WAYS, val=0.1))
    trained = {text.split("> ")[-1] for member in corpora.mixture for pair in pairs(member) for text in pair}
    for held_out in corpora.validation_sets:
        assert len(pairs(held_out)) == 50
        assert trained.isdisjoint(target for _, target in pairs(held_out))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": BOTH_WAYS, "data.val": "val.en,val.de"}, "must say which of the prefixes '<2de> ', '<2en> '"),
        ({"data.train": BOTH_WAYS, "data.val": [TO_GERMAN | {"prefix": "<2ge> "}]}, "must say which of the prefixes"),
        ({"data.train": [TO_ENGLISH], "data.val": "val.en,val.de"}, "must say whether val.en,val.de is reversed"),
        ({"data.train": BOTH_WAYS, "model.kind": "decoder"}, "entry 1: prefix is for a translator"),
        ({"data.train": ["a.tsv", "nothing.tsv"]}, "nothing.tsv: no such file"),
    ],
)
def test_what_is_unclear_or_meaningless_is_refused(tables, settings, message):
    with pytest.raises(InputError, match=message):
        open_corpora(load_config(MICRO, settings))


def test_fine_tuning_keeps_to_the_prefixes_and_directions_of_its_base(tables):
    def fine_tuned(prefixes, **data):
        base = SavedModel(micro().model, {}, None, prefixes=prefixes)
        _, corpora = open_like_base(micro(**data), base, None, [f"data.{key}" for key in data])
        return pairs(corpora.mixture[0]), list(trained_prefixes(corpora, base))

    one = {"<2de> ": ["en,de"]}
    two = one | {"<2en> ": ["de,en"]}
    assert fine_tuned(one, train="b.tsv") == ([("<2de> cat", "Katze")], ["<2de> "])
    assert fine_tuned(two, train="a.tsv", prefix="<2en> ") == ([("<2en> Hund", "dog")], ["<2en> ", "<2de> "])
    assert fine_tuned(two, train=[{"corpus": "b.tsv", "prefix": "<2de> "}])[0] == [("<2de> cat", "Katze")]
    (tables / "tagged.tsv").write_text("source\ttarget\n<2de> dog\tHund\n")
    assert fine_tuned(two, train="tagged.tsv", columns="1,2") == ([("<2de> dog", "Hund")], ["<2de> ", "<2en> "])
    with pytest.raises(InputError, match=r"a.tsv has none: choose one with --config.data.prefix"):
        fine_tuned(two, train="a.tsv")


def test_a_resumed_run_turns_its_tables_as_it_did_without_its_base(tables):
    config = micro(train=["b.tsv", "a.tsv"])
    begun = open_corpora(config, base_columns={"": "en,de"})
    record = RunRecord(flatten(config), "", [], begun.train.fingerprint, begun.absolute_names, begun.layouts)
    assert pairs(*open_corpora(config, record).mixture) == pairs(*begun.mixture) == [("cat", "Katze"), ("dog", "Hund")]


@pytest.mark.slow
def test_a_model_applies_its_only_prefix_by_itself(tables):
    plain = random_model()
    model = random_model()
    model.prefixes = {"to German: ": []}
    assert model.score(["A dog."], ["Ein Hund."]) == plain.score(["A dog."], ["Ein Hund."], prefix="to German: ")
    assert model.score(["A dog."], ["Ein Hund."]) != plain.score(["A dog."], ["Ein Hund."])
    assert model.evaluate("val.en,val.de") == plain.evaluate("val.en,val.de", prefix="to German: ")


def train(workdir, *settings):
    lists = f"--config.data.train={json.dumps(BOTH_WAYS)}", f"--config.data.val={json.dumps(VALIDATION)}"
    return "train", "--config", MICRO, "--workdir", workdir, *lists, *settings


@pytest.mark.slow
def test_one_run_learns_both_directions_and_its_exports_know_that(tables, command):
    status, _, log = command(*train("run"))
    assert status == 0
    assert "Corpus 1 gets 75% of the tokens" in log and "validation watched: loss" in log
    [de], [en], [watched], [mean] = (metrics("run", f"val_loss{name}") for name in ("/de", "/en", "/watched", ""))
    assert mean[1] == pytest.approx((de[1] + 3 * en[1]) / 4)
    assert watched == en != de
    assert b"val_chrf/watched" in b"".join(path.read_bytes() for path in tables.glob("run/tensorboard/*"))

    assert command("export", "run", "exported")[0] == 0
    model = tj.load("exported")
    assert "<2en>" in model.tokenizer.pieces(model.tokenizer.encode(["<2en> Hund"])[0])
    scores = model.evaluate("val.de,val.en", prefix="<2en> ")
    assert np.log(scores["perplexity"]) == pytest.approx(en[1], rel=1e-4)
    assert scores["chrf"] == metrics("run", "val_chrf/en")[0][1]
    assert model.evaluate("a.tsv", prefix="<2en>") == model.evaluate("a.tsv", prefix="<2en> ", columns="de,en")
    assert model.translate(["<2en> Der Hund."]) == model.translate(["Der Hund."], prefix="<2en> ")
    assert_refused(command("translate", "exported", "--input", "val.de"), "val.de, line 1", "'<2de> ', '<2en> '")
    assert_refused(command("score", "exported", "val.de,val.en"), "--prefix")
    assert_refused(command("evaluate", "exported", "val.de,val.en"), "--prefix")
    assert_refused(command("evaluate", "exported", "val.en,val.de", "--prefix", "<2en> "), "trained on de,en")


@pytest.mark.slow
def test_a_mixture_gives_the_same_run_on_another_mesh_and_after_a_move(tables, command, monkeypatch, tmp_path_factory):
    settings = "--config.train.bleu_sentences=0", "--config.optimizer.schedule=constant"
    assert command(*train("whole", *settings))[0] == 0
    finish(start(*train("meshed", *settings), devices=4))
    np.testing.assert_allclose(metrics("meshed"), metrics("whole"), rtol=1e-4)

    assert command(*train("halves", *settings, "--config.train.steps=3"))[0] == 0
    reweighted = f"--config.data.train={json.dumps([TO_GERMAN, TO_ENGLISH])}"
    assert_refused(command("train", "--workdir", "halves", reweighted), "other text, columns, weights")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert command("train", "--workdir", tables / "halves", "--config.train.steps=4")[0] == 0
    monkeypatch.chdir(shutil.move(tables, "moved"))
    assert command("train", "--workdir", "halves", "--config.train.steps=6")[0] == 0
    assert metrics("halves") == metrics("whole")
    assert_same_weights("halves@6", "whole@6")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "corpora"),
    [
        ({"model.kind": "decoder"}, ["train.en", {"corpus": "train.en,train.de", "weight": 2}]),
        ({"model.kind": "encoder"}, ["train.en", "train.de"]),
        ({"model.kind": "encoder", "data.label": "label"}, ["en.csv", {"corpus": "de.csv", "columns": "satz"}]),
    ],
)
def test_every_task_trains_on_a_mixture(tables, command, settings, corpora):
    for language, column in ("en", "text"), ("de", "satz"):
        lines = (tables / f"train.{language}").read_text().replace(",", "").splitlines()
        (tables / f"{language}.csv").write_text(f"{column},label\n" + "".join(f"{x},{language}\n" for x in lines))
    settings = settings | {"data.train": json.dumps(corpora), "data.val": 0.1}
    arguments = [f"--config.{key}={value}" for key, value in settings.items()]
    status, _, log = command("train", "--config", MICRO, "--workdir", "run", *arguments)
    assert status == 0, log
    first, second, mean = (metrics("run", f"val_loss{name}")[-1][1] for name in ("/1", "/2", ""))
    assert min(first, second) < mean < max(first, second)
    assert metrics("run")[-1][1] < metrics("run")[0][1]
