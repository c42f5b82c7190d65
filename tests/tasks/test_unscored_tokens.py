"""A language model makes no logits for prompts, and its likelihood is the same."""

import numpy as np
import pytest

from tests.support import random_model
from transformer_jax.data import demo
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.tasks import task_for

PAIRS = list(demo.pairs("val"))[:40]


def task_and_data(model, rows):
    task = task_for(model.config, model.tokenizer, label_smoothing=0.1)
    return task, task.evaluation_data(Corpus("a", lambda: (Example(texts, "a", 1) for texts in rows)))


@pytest.mark.parametrize(
    ("kind", "rows", "skips"),
    [("decoder", PAIRS, True), ("decoder", [pair[:1] for pair in PAIRS], False), ("encoder-decoder", PAIRS, False)],
)
def test_only_a_corpus_with_many_unscored_tokens_skips_them(kind, rows, skips):
    task, data = task_and_data(random_model(kind=kind), rows)
    assert task.for_data(data).skip_unscored == skips


@pytest.mark.slow
def test_the_loss_of_answers_is_the_same_without_the_prompts_logits():
    model = random_model(kind="decoder")
    task, data = task_and_data(model, PAIRS)
    batch = data.batch(np.arange(len(data)))
    whole = task.loss(model.module, model.params, batch)
    skipping = task.for_data(data).loss(model.module, model.params, batch)
    assert skipping.objective == pytest.approx(float(whole.objective), rel=1e-5)
    np.testing.assert_allclose(skipping.log_probs, whole.log_probs * batch.weights, rtol=1e-5)
