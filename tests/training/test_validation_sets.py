"""What makes a validation set the same one, and what it shares with the training text."""

import dataclasses
import itertools

import pytest

from tests.support import train_arguments
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data import overlap
from transformer_jax.data.example import Example
from transformer_jax.data.overlap import Overlap, find_overlaps
from transformer_jax.training.validation import search_identity


def test_a_new_decode_setting_leaves_stored_identities_alone_until_it_is_used():
    @dataclasses.dataclass(frozen=True)
    class Later(DecodeConfig):
        novelty: int = 0

    stored = ["4", "0.6", "50", "None", "True"]
    assert search_identity(Later(split_sentences=True)) == stored
    assert search_identity(Later(split_sentences=True, novelty=2)) == [*stored, "novelty=2"]


def examples(*rows):
    return [Example(texts, "text", line) for line, texts in enumerate(rows, 1)]


def test_a_pair_is_found_in_any_case_and_in_either_direction():
    validation = examples(["A cat.", "Eine Katze."], ["A dog.", "Ein Hund."], ["A cow.", "Eine Kuh."], ["", ""])
    training = [
        examples(["a dog. ", "ein hund."], ["A cat.", "Ein Kater."], ["", ""]),
        examples(["Eine Kuh.", "A cow."]),
    ]
    assert find_overlaps([validation], training) == ([Overlap(2, 3, "text, line 2")], True)


def test_documents_are_compared_by_their_long_lines():
    seen, new = "To be, or not to be, that is the question.", "Whether 'tis nobler in the mind to suffer"
    overlaps, _ = find_overlaps([examples([f"HAMLET:\n{seen}\n{new}\n"])], [examples([f"HAMLET:\n  {seen}\nExit."])])
    assert overlaps == [Overlap(1, 2, "text, line 1")]


def test_a_huge_corpus_is_searched_only_so_far(monkeypatch):
    monkeypatch.setattr(overlap, "SEARCHED_CHARACTERS", 100)
    endless = (Example([str(number), "x"], "text", number) for number in itertools.count())
    assert find_overlaps([examples(["7", "x"], ["7000", "x"])], [endless]) == ([Overlap(1, 2, "text, line 1")], False)


@pytest.mark.slow
def test_a_run_reports_the_overlap_of_each_new_validation_set_once(command, corpus, tmp_path):
    def log(steps, lines):
        pairs = zip(*((corpus / f"train.{side}").read_text().splitlines() for side in ("en", "de")), strict=True)
        rows = [("Unseen words.", "Neue Wörter."), *itertools.islice(pairs, lines)]
        path = tmp_path / f"{lines}.tsv"
        path.write_text("en\tde\n" + "".join(f"{en}\t{de}\n" for en, de in rows))
        settings = {"data_val": path, "train_steps": steps, "train_bleu_sentences": 0}
        status, _, err = command(*train_arguments(corpus, tmp_path / "run", **settings))
        assert status == 0
        return err

    assert "3 of the 4 validation lines" in log(steps=2, lines=3)
    assert "validation lines" not in log(steps=3, lines=3)
    assert "5 of the 6 validation lines" in log(steps=4, lines=5)
