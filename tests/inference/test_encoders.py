"""`embed`, `classify` and `fill_masks`, against transformers' pipelines and sentence-transformers on tiny models."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.inference import encoder, whole_texts
from transformer_jax.tasks.encoder_inputs import EncoderInput

GOLDEN = Path(__file__).parents[1] / "golden" / "encoders"


@functools.cache
def golden(name):
    return tj.load(GOLDEN / name)


def answers(name):
    return json.loads((GOLDEN / name / "answers.json").read_text())


def first_quick(first, *others):
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in others)]


@pytest.mark.parametrize("name", first_quick("roberta-headless", "bert-headless", "distilbert-headless"))
def test_embeddings_are_those_of_sentence_transformers(name, caplog):
    expected = answers(name)
    vectors = golden(name).embed(expected["texts"])
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, expected["vectors"], rtol=0, atol=1e-4)
    assert "1 of 4 texts were cut" in caplog.text
    assert "the first in line 4" in caplog.text
    assert golden(name).embed([]).shape == (0, vectors.shape[1])


@pytest.mark.slow
def test_a_vector_does_not_depend_on_its_row_batch_or_group(monkeypatch):
    model = golden("bert-headless")
    texts = ["the cat " * (index % 7) + "a dog " * (index % 3) for index in range(50)]
    alone = np.concatenate([model.embed([text]) for text in texts])
    monkeypatch.setattr(encoder, "CPU_BATCH_TOKENS", 64)
    monkeypatch.setattr(whole_texts, "GROUP_EXAMPLES", 20)
    np.testing.assert_allclose(model.embed(iter(texts)), alone, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", first_quick("bert", "roberta", "xlm-roberta", "distilbert"))
def test_scores_of_texts_and_pairs_are_those_of_the_pipeline(family):
    expected = answers(f"{family}-classifier")
    scores = golden(f"{family}-classifier").classify(expected["texts"])
    assert scores == [pytest.approx(of_text, abs=1e-6) for of_text in expected["scores"]]


@pytest.mark.parametrize("name", first_quick("roberta", "xlm-roberta", "distilbert"))
def test_candidates_have_the_probabilities_of_the_pipeline(name):
    model = golden(name)
    expected = answers(name)
    own_spelling = expected["text"]
    of_masks, with_our_spelling = model.fill_masks([own_spelling, own_spelling.replace("<mask>", "[MASK]")], 4)

    for candidates, others, probabilities in zip(of_masks, with_our_spelling, expected["probabilities"], strict=True):
        of_text = set(range(model.tokenizer.vocab_size)) - model.tokenizer.special_ids
        best = sorted(of_text, key=lambda token: -probabilities[token])[:4]
        assert [candidate.token for candidate in candidates] == best == [candidate.token for candidate in others]
        found = [candidate.probability for candidate in candidates]
        assert found == pytest.approx([probabilities[token] for token in best], abs=1e-6)


def test_given_words_are_scored_as_they_stand_in_the_text():
    model = golden("roberta")
    expected = answers("roberta")
    [[first_mask, _], [_, _]] = model.fill_masks([expected["text"]] * 2, ["cat", "the"])
    tokens = {word: ids[0] for word, ids in zip(["cat", "the"], model.tokenizer.encode([" cat", " the"]), strict=True)}
    probabilities = {word: expected["probabilities"][0][token] for word, token in tokens.items()}
    assert {candidate.text: candidate.probability for candidate in first_mask} == pytest.approx(probabilities, abs=1e-6)
    with pytest.raises(tj.InputError, match="line 1: the candidate 'the cat' is not one token"):
        model.fill_masks([expected["text"]] * 2, ["the cat"])


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("roberta", lambda model: model.classify(["a"]), "needs model.head=classifier.*data.label"),
        ("roberta", lambda model: model.fill_masks(["a"], 0), "candidates must be"),
        ("roberta-headless", lambda model: model.fill_masks(["a"]), "not model.head=none"),
        ("roberta-headless", lambda model: model.embed(["a", None]), "line 2: None is not a string"),
        ("bert-classifier", lambda model: model.classify([("a", "b", "c")]), "line 1: .* nor a pair"),
        ("bert-classifier", lambda model: model.classify(["a", ("a", 1)]), "line 2: 1 is not a string"),
        ("bert-classifier", lambda model: model.classify(("a", "b")), "one pair or two texts"),
        ("bert-classifier", lambda model: model.classify([np.array(1)]), "line 1: .* is not a string"),
        ("bert-classifier", lambda model: model.classify({"text": ["a"]}), "not a dict"),
    ],
)
def test_bad_calls_are_refused(name, call, message):
    with pytest.raises(tj.InputError, match=message):
        call(golden(name))


@given(st.lists(st.tuples(st.integers(2, 150), st.integers(0, 150)), max_size=60))
def test_each_text_lies_whole_and_alone_in_its_segment(lengths):
    inputs = [EncoderInput([index] * first, [-index] * second) for index, (first, second) in enumerate(lengths, 1)]
    seen = []
    shapes = set()
    for arrays, spans in encoder._batches(inputs, batch_tokens=1024, max_length=300, second_type=1):
        shapes.add(arrays["tokens"].shape)
        assert np.count_nonzero(arrays["segment_ids"]) == sum(len(inputs[span.text].tokens) for span in spans)
        for text, row, columns in spans:
            in_segment = arrays["segment_ids"][row] == arrays["segment_ids"][row, columns.start]
            assert arrays["tokens"][row, in_segment].tolist() == inputs[text].tokens
            assert arrays["token_types"][row, columns].tolist() == [int(token < 0) for token in inputs[text].tokens]
            seen.append(text)
    assert sorted(seen) == list(range(len(inputs)))
    assert len(shapes) <= 1


def test_a_long_text_does_not_lengthen_the_rows_of_many_short_ones():
    inputs = [EncoderInput([1] * 400, []), *[EncoderInput([1] * 32, [])] * 2048]
    batches = list(encoder._batches(inputs, batch_tokens=1024, max_length=512, second_type=0))
    assert [arrays["tokens"].shape for arrays, _ in batches] == [(16, 64)] * 64 + [(1, 512)]
    assert sorted(span.text for _, spans in batches for span in spans) == list(range(len(inputs)))
    assert [span.text for span in batches[-1][1]] == [0]


@pytest.mark.slow
def test_a_mesh_gives_the_same_scores():
    expected = answers("roberta-classifier")
    model = tj.load(GOLDEN / "roberta-classifier", mesh={"data": 2, "fsdp": 2, "tensor": 2})
    assert model.classify(expected["texts"]) == [pytest.approx(of_text, abs=1e-6) for of_text in expected["scores"]]


def test_a_classifier_gives_no_hidden_states_for_only_part_of_a_text():
    with pytest.raises(ValueError, match=r"line 2: .* but the model has room for 30 tokens"):
        golden("roberta-classifier").hidden_states(["the cat", "the cat " * 20])
