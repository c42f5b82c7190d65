"""`train.embedding_init=corpus`, seen in a run whose one update is too small to matter."""

import numpy as np

import transformer_jax as tj
from tests.micro_config import get_config


def test_a_new_translators_words_start_near_their_translations(tmp_path):
    config = get_config()
    config.model.update(width=64, vocab_size=1000)
    config.data.update(train="demo:test")
    config.optimizer.learning_rate = 1e-9
    config.train.update(steps=1, embedding_init="corpus")
    model = tj.train(config, tmp_path)

    table = np.asarray(model.params["embedding"]["tokens"])
    lengths = np.linalg.norm(table, axis=1, keepdims=True)
    assert 0.9 < lengths.mean() < 1.1  # as those of a random table are
    english = [ids for [ids] in model.tokenizer.encode(["girl", "lamp", "buys", "because"])]
    german = [ids for [ids] in model.tokenizer.encode(["Mädchen", "Lampe", "kauft", "weil"])]
    similarity = (table / lengths)[english] @ (table / lengths)[german].T
    assert similarity.argmax(axis=1).tolist() == [0, 1, 2, 3]
    assert similarity.diagonal().min() > 0.3  # by chance it would be 0, give or take 0.13
