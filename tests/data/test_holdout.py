import pytest

from transformer_jax.data import holdout
from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS
from transformer_jax.data.holdout import hold_out
from transformer_jax.errors import InputError


def corpus_of(folder, name, content, example_format=TRANSLATION_PAIRS):
    (folder / name).write_text(content)
    return open_corpus(str(folder / name), example_format)


def texts(corpus):
    return [tuple(example.texts) for example in corpus.read()]


def numbered_pairs(numbers):
    return "".join(f"Number {i}.\tNummer {i}.\n" for i in numbers)


def test_the_parts_make_up_the_corpus_in_any_order_of_its_rows(tmp_path):
    corpus = corpus_of(tmp_path, "a.tsv", "en\tde\n" + numbered_pairs(range(1000)))
    train, held = hold_out(corpus, 0.02)
    assert len(texts(held)) == 20
    assert sorted(texts(train) + texts(held)) == sorted(texts(corpus))
    assert train.columns == held.columns == "en,de"
    reordered = corpus_of(tmp_path, "b.tsv", numbered_pairs(reversed(range(1000))))
    assert texts(hold_out(reordered, 0.02)[1]) == texts(held)[::-1]
    parts = corpus, train, held, *hold_out(corpus, 0.03)
    assert len({part.fingerprint for part in parts}) == 5


def test_the_split_never_changes(tmp_path):
    """A stored run holds only the share, so another split would resume it on its own validation set."""
    held = hold_out(corpus_of(tmp_path, "a.tsv", numbered_pairs(range(100))), 0.03)[1]
    assert [source for source, _ in texts(held)] == ["Number 31.", "Number 41.", "Number 65."]


def test_a_source_and_its_duplicates_stay_on_one_side(tmp_path):
    again = "".join(f"NUMBER  {i}.\tZahl {i}.\n" for i in range(200))
    parts = hold_out(corpus_of(tmp_path, "a.tsv", numbered_pairs(range(200)) * 2 + again), 0.1)
    train, held = ({source.split()[1] for source, _ in texts(part)} for part in parts)
    assert len(held) == 20 and len(train) == 180


def test_a_large_corpus_is_split_without_reading_it_first(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "COUNTED_UNITS", 50)
    held = hold_out(corpus_of(tmp_path, "a.tsv", numbered_pairs(range(5000))), 0.1)[1]
    assert len(texts(held)) == pytest.approx(500, abs=3 * (5000 * 0.1 * 0.9) ** 0.5)
    hold_out(corpus_of(tmp_path, "b.tsv", numbered_pairs(range(5000)) + "a broken row\n"), 0.1)


@pytest.mark.parametrize("end", [".\n", ".\nAnd so on.\n\n", ". "], ids=["lines", "paragraphs", "one line"])
def test_one_running_text_is_split_between_its_passages(tmp_path, end):
    corpus = corpus_of(tmp_path, "a.txt", "".join(f"This is {i % 500}{end}" for i in range(1000)), DOCUMENTS_OR_PROMPTS)
    (whole,), (train,), (held,) = (texts(part)[0] for part in (corpus, *hold_out(corpus, 0.1)))
    assert sorted(train + held) == sorted(whole)
    assert len(held) / len(whole) == pytest.approx(0.1, abs=0.005)
    assert not {word for word in held.split() if word[0].isdigit()} & set(train.split())


def test_neither_part_is_empty(tmp_path):
    corpus = corpus_of(tmp_path, "a.tsv", numbered_pairs(range(3)))
    assert [len(texts(part)) for share in (0.001, 0.999) for part in hold_out(corpus, share)] == [2, 1, 1, 2]
    with pytest.raises(InputError, match="too few different examples"):
        hold_out(corpus_of(tmp_path, "b.tsv", numbered_pairs([1, 1])), 0.5)
