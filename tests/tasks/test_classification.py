"""Training a classifier: the forms of its table, its batches, its scores, and whole runs."""

import dataclasses
import json
import random
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.support import (
    MICRO,
    ROOT,
    assert_refused,
    assert_trees_close,
    metrics,
    random_model,
    random_params,
    small_config,
)
from transformer_jax import files
from transformer_jax.config.schema import Config, DataConfig
from transformer_jax.data.corpus import Corpus, Example, open_corpus, open_validation
from transformer_jax.data.example_format import LABELLED_TEXTS
from transformer_jax.data.labels import count_labels, find_label, in_order
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import InputError
from transformer_jax.models import build
from transformer_jax.storage.model_io import load_model
from transformer_jax.tasks import task_for
from transformer_jax.training.classifier import starting_params, with_labels
from transformer_jax.training.corpora import open_corpora

BERT = ROOT / "tests" / "golden" / "bert"
TEXTS = ["It is a fine film.", "What a waste of time!", "I would see it again.", "Nobody should see it."]
REVIEWS = list(zip(TEXTS, ["good", "bad"] * 2, strict=True))


def rows(pattern):
    return "".join(pattern.format(n=n, text=text, label=label) + "\n" for n, (text, label) in enumerate(REVIEWS))


def opened(path, content, **options):
    path.write_text(content, encoding="utf-8")
    return open_corpus(str(path), LABELLED_TEXTS, **options)


def examples_of(corpus):
    return [(*example.texts, example.label) for example in corpus.read()]


def in_memory(labelled):
    examples = [Example(texts, "table", line, label) for line, (*texts, label) in enumerate(labelled, 1)]
    return Corpus("table", lambda: iter(examples))


@pytest.mark.parametrize(
    ("name", "content", "label"),
    [
        ("a.csv", "review,sentiment\n" + rows("{text},{label}"), "sentiment"),
        ("a.csv", "review,sentiment\n" + rows("{text},{label}"), ""),
        ("a.csv", "Nr;Urteil;Kritik\n" + rows("{n};{label} ;{text}"), "urteil"),
        ("a.csv", "My reviews\n\n,title,text,label\n" + rows("{n},Film {n} again,{text},{label}"), "label"),
        ("a.csv", rows("{text},{label}"), "2"),
        ("a.txt", rows("{label}\t{text}"), "1"),
        ("a.tsv", rows("{label}\t{text}"), ""),
        ("a.jsonl", rows('{{"text": "{text}", "label": {n}, "label_text": "{label}"}}'), "label_text"),
    ],
)
def test_a_table_of_texts_and_labels_is_read_as_people_save_it(tmp_path, name, content, label):
    corpus = opened(tmp_path / name, content, label=label)
    stored = json.loads(json.dumps(corpus.stored_layout()))
    assert examples_of(corpus) == REVIEWS
    assert examples_of(open_corpus(corpus.name, LABELLED_TEXTS, label=label, stored=stored)) == REVIEWS
    assert examples_of(open_validation(corpus.name, corpus)) == REVIEWS


@pytest.mark.parametrize("names", ["premise,hypothesis", "sentence1,sentence2", "text,text_pair"])
def test_a_pair_is_found_by_its_names_and_keeps_its_order(tmp_path, names):
    first, second = names.split(",")
    train = opened(tmp_path / "a.csv", f"{first},{second},verdict\n" + rows("{text},It is.,{label}"), label="verdict")
    other_order = f"verdict,{second},{first}\n" + rows("{label},It is.,{text}")
    expected = [(text, "It is.", label) for text, label in REVIEWS]
    assert examples_of(train) == expected
    assert examples_of(opened(tmp_path / "b.csv", other_order, trained_on=train.columns)) == expected
    with pytest.raises(InputError, match="not the columns that the model is trained on"):
        opened(tmp_path / "c.csv", "review,verdict\n" + rows("{text},{label}"), trained_on=train.columns)


def test_labels_that_are_numbers_or_truth_values_have_one_spelling(tmp_path):
    content = "".join(json.dumps({"text": "a", "label": value}) + "\n" for value in (10, 2.0, "2", " 10.0", True, 0.5))
    assert [label for _, label in examples_of(opened(tmp_path / "a.jsonl", content))] == [
        "10",
        "2",
        "2",
        "10",
        "true",
        "0.5",
    ]
    assert count_labels(["Good", "good", "good", "good.", "\uff47ood", "bad"]) == {"good": 5, "bad": 1}
    assert in_order(["10", "2", "-1"]) == ("-1", "2", "10")
    assert find_label("positive", ("NEGATIVE", "POSITIVE")) == find_label("1", ("LABEL_0", "LABEL_1")) == 1
    assert find_label("a", ("A", "a")) == 1
    assert find_label("1", ("bad", "good")) is None


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        (
            "a.csv",
            "text,label\n" + rows("{text},{label}"),
            {"label": "mood"},
            "line 1: there is no single column 'mood'",
        ),
        ("a.csv", "Nr,Kritik,Urteil\n" + rows("{n},{text},{label}"), {"label": "Note"}, "no single column 'Note'"),
        ("a.csv", "Nr,Kritik,Urteil\n" + rows("{n},{text},{label}"), {}, "a header, name the column of labels"),
        ("a.csv", "text,topic,class\n" + rows("{text},a,{label}"), {}, "not clear which column holds the labels"),
        ("a.csv", "pros,cons,label\n" + rows("{text},{text}!,{label}"), {}, "not clear which text"),
        ("a.csv", "text,label\n" + rows("{text},{label}"), {"label": "text", "columns": "text"}, "both a text and"),
        ("a.csv", "query,text,label\n" + rows("films,{text},{label}") * 2, {}, "not clear which text"),
        ("a.csv", "text,hypothesis,label\n" + rows("{text},{text}!,{label}"), {}, "not clear which text"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "label": NaN}\n', {}, "line 2: this row has no label"),
        ("a.csv", "text,label\nFine.,good\nPoor.,\n", {}, "a.csv, line 3: this row has no label"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', {}, "line 2: this row has no label"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', {}, "line 1: .* exactly one label"),
        ("a.txt", rows("{text}"), {"label": "2"}, "needs a table"),
    ],
)
def test_an_unclear_table_or_a_bad_row_is_refused(tmp_path, name, content, options, cause):
    with pytest.raises(InputError, match=cause):
        examples_of(opened(tmp_path / name, content, **options))


@pytest.fixture(scope="module")
def bert():
    return load_model(BERT)


def classifier_config(base, labels):
    return dataclasses.replace(base.config, head="classifier", labels=labels)


SHORT_TEXT = st.lists(st.sampled_from(["the", "cat", "sat"]), min_size=1, max_size=9).map(" ".join)


@given(st.lists(st.tuples(SHORT_TEXT, SHORT_TEXT, st.sampled_from("abc")), min_size=1, max_size=20))
def test_a_packed_pair_has_its_token_types_and_one_label_at_its_start(bert, labelled):
    tokenizer = bert.tokenizer
    data = task_for(classifier_config(bert, ("a", "b", "c")), tokenizer).evaluation_data(in_memory(labelled))
    batch = data.batch(np.arange(len(data) + 1))
    found = []
    for row, start in np.argwhere(batch.weights):
        own = batch.inputs["segment_ids"][row] == batch.inputs["segment_ids"][row, start]
        assert own.argmax() == start
        tokens = batch.inputs["tokens"][row, own].tolist()
        found.append((tokens, batch.inputs["token_types"][row, own].tolist(), "abc"[batch.labels[row, start]]))
    expected = []
    for *texts, label in labelled:
        first, second = tokenizer.encode(texts)
        tokens = [tokenizer.start_id, *first, tokenizer.end_id, *second, tokenizer.end_id]
        expected.append((tokens, [0] * (len(first) + 2) + [1] * (len(second) + 1), label))
    assert sorted(found) == sorted(expected)


def test_a_long_text_is_cut_and_counted_and_the_cache_knows_the_labels(bert, tmp_path):
    corpus = in_memory([("the cat " * 99, "a"), ("the", "b"), ("cat", "b"), (" ", "a")])
    for labels in ("a", "b"), ("b", "a"):
        task = task_for(classifier_config(bert, labels), bert.tokenizer)
        data = task.training_data(corpus, 16, TokenCache(files.absolute(tmp_path / "cache")))
        assert data.group(0).store.tokens[16] == labels.index("a")
        assert task.describe_losses(data.summary, 16) == "Dropped 1 empty text(s). Cut 1 text(s) to 16 tokens."


def test_evaluate_gives_the_accuracy_and_f1_of_each_text_classified_alone(tmp_path):
    labels = "bad", "good", "odd", "unused"
    model = random_model(kind="encoder", encoder_layers=1, head="classifier", labels=labels)
    words = random.Random(0)
    texts = [" ".join(words.choices(["The", "girl", "buys", "a", "lamp"], k=4)) for _ in range(40)]
    actual = np.arange(40) % 3
    (tmp_path / "a.csv").write_text(
        "text,mood\n" + "".join(f"{t},{labels[a]}\n" for t, a in zip(texts, actual, strict=True))
    )

    tokens = np.zeros((40, 32), np.int32)
    segment_ids = np.zeros_like(tokens)
    for row, ids in enumerate(model.tokenizer.encode(texts)):
        tokens[row, : len(ids) + 2] = model.tokenizer.start_id, *ids, model.tokenizer.end_id
        segment_ids[row, : len(ids) + 2] = 1
    logits = np.asarray(jax.jit(model.module.apply)({"params": model.params}, tokens, segment_ids))[:, 0]
    shift = np.array([0, 0, 0, -9], np.float32) - logits.mean(axis=0)  # so that all but the last are predicted
    model.params["head"]["bias"] = model.params["head"]["bias"] + shift
    logits = logits + shift
    predicted = logits.argmax(axis=1)
    assert set(predicted) == {0, 1, 2}
    f1 = []
    for label in range(3):
        hits = np.sum((predicted == label) & (actual == label))
        precision = hits / max(np.sum(predicted == label), 1)
        recall = hits / np.sum(actual == label)
        f1.append(2 * precision * recall / (precision + recall) if hits else 0)
    loss = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(40), actual])
    expected = {"loss": loss, "accuracy": np.mean(predicted == actual), "f1": np.mean(f1)}
    assert model.evaluate(tmp_path / "a.csv", label="mood") == pytest.approx(expected, rel=1e-4)

    (tmp_path / "b.csv").write_text("text,label\nThe girl.,good\nThe lamp.,great\n")
    with pytest.raises(InputError, match=r"b.csv, line 3: the label 'great' is not one .* 'bad', 'good'"):
        model.evaluate(tmp_path / "b.csv")


def test_a_base_keeps_its_head_for_the_same_labels_and_what_it_knows_of_others(bert):
    model = classifier_config(bert, ("NO", "YES"))
    base = dataclasses.replace(bert, config=model, params=random_params(model))
    config = Config(model=model, data=DataConfig(label="label"))
    assert with_labels(config, in_memory([("a", "yes"), ("b", "no")]), base) == config
    assert starting_params(base, config, build) is base.params

    config = with_labels(config, in_memory([("a", "yes"), ("b", "maybe"), ("c", "never")]), base)
    params = starting_params(base, config, build)
    assert config.model.labels == ("maybe", "never", "yes")
    assert params["head"]["classes"].shape == (3, model.width)
    assert params["head"]["classes"][2].tolist() == base.params["head"]["classes"][1].tolist()
    assert_trees_close(params["head"]["pooler"], base.params["head"]["pooler"], rtol=0)


def test_a_rerankers_score_does_not_become_the_label_0(bert):
    model = classifier_config(bert, ("LABEL_0",))
    base = dataclasses.replace(bert, config=model, params=random_params(model))
    config = with_labels(Config(model=model, data=DataConfig(label="label")), in_memory([("a", "0"), ("b", "1")]), base)
    head = starting_params(base, config, build)["head"]
    assert config.model.labels == ("0", "1")
    assert not np.allclose(head["classes"][0], base.params["head"]["classes"][0])
    assert_trees_close(head["pooler"], base.params["head"]["pooler"], rtol=0)


@pytest.mark.parametrize(
    ("labels", "cause"), [(["a", "a"], "two labels or more"), (list(map(str, range(30))), "30 different labels")]
)
def test_a_column_that_holds_no_classes_is_refused(bert, labels, cause):
    with pytest.raises(InputError, match=cause):
        with_labels(Config(model=classifier_config(bert, None)), in_memory([("a", label) for label in labels]), bert)


def test_only_an_encoder_takes_a_label(command, tmp_path):
    arguments = "--workdir", tmp_path / "run", "--config.data.train=a.csv", "--config.data.label=label"
    assert_refused(command("train", "--config", MICRO, *arguments), "data.label", "encoder")


def test_a_headless_model_asks_for_the_label_before_its_table_is_read():
    config = Config(model=small_config(kind="encoder", encoder_layers=1, head="none"), data=DataConfig(train="a.csv"))
    with pytest.raises(InputError, match=r"has no head.*data\.label"):
        open_corpora(config)


@pytest.fixture
def train(command, tmp_path):
    """Trains on texts whose label is the animal that they name."""
    words = random.Random(0)
    lines = ["text,animal"]
    for animal in ["cat", "dog"] * 100:
        lines.append(
            f"{' '.join(words.sample([*words.choices(['the', 'sat', 'on', 'mat'], k=5), animal], 6))},{animal}"
        )
    (tmp_path / "pets.csv").write_text("\n".join(lines))

    def train(name, config, settings):
        settings = f"data.train={tmp_path}/pets.csv data.val=0.2 train.eval_every=20 train.batch_tokens=512 {settings}"
        options = [
            f"--config.{setting}" for setting in f"optimizer.schedule=constant optimizer.warmup=1 {settings}".split()
        ]
        status, _, err = command("train", "--config", config, "--workdir", tmp_path / name, *options)
        assert status == 0, err
        return err

    return train


@pytest.mark.slow
def test_a_masked_model_becomes_a_classifier_that_resumes_and_exports(train, command, tmp_path):
    settings = f"train.init_from={BERT} optimizer.learning_rate=0.01 data.label=animal"
    log = train("whole", "finetune", f"{settings} train.steps=80")
    train("resumed", "finetune", f"{settings} train.steps=40")
    assert "keeps its own" not in train("resumed", "finetune", f"{settings} train.steps=60")
    shutil.rmtree(tmp_path / "resumed" / "tokens", ignore_errors=True)
    assert command("train", "--workdir", tmp_path / "resumed", "--config.train.steps=80")[0] == 0
    assert metrics(tmp_path / "resumed") == metrics(tmp_path / "whole")
    best_f1, best_step = max((f1, step) for step, f1 in metrics(tmp_path / "whole", "val_f1"))
    assert f"step {best_step}, the best in validation (F1 1.000)" in log and best_f1 == 1

    for form in "native", "huggingface":
        assert command("export", tmp_path / "whole", tmp_path / form, "--format", form)[0] == 0
        assert tj.load(tmp_path / form).config.labels == ("cat", "dog")
        _, out, _ = command("evaluate", tmp_path / form, tmp_path / "pets.csv", "--json")
        assert json.loads(out)["accuracy"] > 0.98

    train("again", "finetune", f"train.init_from={tmp_path}/native data.label=animal train.steps=1")
    assert metrics(tmp_path / "again", "val_f1")[0] == (0, 1.0)


@pytest.mark.slow
def test_lora_trains_a_new_head_on_a_headless_model(train, command, tmp_path):
    base = ROOT / "tests" / "golden" / "encoders" / "bert-headless"
    settings = f"train.init_from={base} optimizer.learning_rate=0.01 data.label=animal train.lora_rank=4"
    train("run", "finetune", f"{settings} train.steps=40")
    train("run", "finetune", f"{settings} train.steps=100")
    [scores] = tj.load(tmp_path / "run").classify(["the dog sat on the mat"])
    assert scores["dog"] > 0.9
    assert command("export", tmp_path / "run", tmp_path / "peft", "--format", "peft")[0] == 0
    assert tj.load(tmp_path / "peft").columns == tj.load(tmp_path / "run").columns == "text||animal"


@pytest.mark.slow
def test_the_same_table_with_no_label_trains_a_masked_model(train, tmp_path):
    train("masked", "finetune", f"train.init_from={BERT} train.steps=1")
    assert tj.load(tmp_path / "masked").evaluate(tmp_path / "pets.csv").keys() == {"perplexity"}


@pytest.mark.slow
@pytest.mark.parametrize("more", ["mesh.fsdp=2 mesh.tensor=2", "model.labels=dog,cat,bird train.rdrop=1"])
def test_a_classifier_learns_from_scratch(train, tmp_path, more):
    train("run", MICRO, f"model.kind=encoder data.label=animal train.steps=40 train.checkpoint_every=40 {more}")
    train("run", MICRO, f"model.kind=encoder data.label=animal train.steps=60 train.checkpoint_every=40 {more}")
    assert tj.load(tmp_path / "run").evaluate(tmp_path / "pets.csv")["accuracy"] > 0.98
