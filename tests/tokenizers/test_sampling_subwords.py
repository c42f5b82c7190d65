"""`data.segmentations`: sampled ways to cut a text, which take turns in training."""

import dataclasses
import json

import pytest

from tests.support import assert_same_weights, tokenizer, train_arguments, write_corpus
from transformer_jax.data import demo
from transformer_jax.data.turns import BatchesByTurns
from transformer_jax.tokenizers.sampling import SubwordSampler

TEXTS = [german + " 猫" for _, german in demo.pairs("val")[:100]]


def test_a_segmentation_spells_the_same_text_and_depends_on_its_seed_alone():
    pieces = tokenizer()
    usual = [pieces.as_target(ids) for ids in pieces.encode(TEXTS)]
    first, second = (list(map(SubwordSampler(pieces, seed).sample, usual)) for seed in (1, 2))
    assert pieces.decode(first) == pieces.decode(second) == TEXTS
    assert all(ids[-1] == pieces.end_id for ids in first)
    assert first != second
    assert first[::-1] == list(map(SubwordSampler(pieces, 1).sample, usual[::-1]))
    assert 1.02 < sum(map(len, first)) / sum(map(len, usual)) < 1.15


def test_each_source_goes_on_where_it_stopped():
    @dataclasses.dataclass
    class Named:
        name: str

        def batch(self, step, rows):
            return f"{self.name}{step}"

    batches = BatchesByTurns([Named("a"), Named("b")], turn_steps=2)
    assert [batches.batch(step) for step in range(1, 8)] == ["a1", "a2", "b1", "b2", "a3", "a4", "b3"]


@pytest.mark.slow
def test_a_mixture_with_segmentations_resumes_as_if_it_had_not_stopped(command, tmp_path):
    pairs = f"{write_corpus(tmp_path)}/train.en,{tmp_path}/train.de"
    mixture = json.dumps(
        [{"corpus": pairs, "prefix": "<2de> "}, {"corpus": pairs, "prefix": "<2en> ", "reverse": True}]
    )
    settings = {"data_train": mixture, "data_segmentations": 2, "train_batch_tokens": 8192}
    for name, steps in ("whole", 6), ("resumed", 2), ("resumed", 6):
        status, _, err = command(*train_arguments(tmp_path, tmp_path / name, **settings, train_steps=steps))
        assert status == 0, err
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
