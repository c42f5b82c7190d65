"""`train.embedding_init=corpus`, seen in a run whose one update is too small to matter."""

from unittest import mock

import numpy as np
import pytest

import transformer_jax as tj
from tests.micro_config import get_config
from tests.support import train_arguments
from transformer_jax.training import embedding_init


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


def test_only_so_many_tokens_are_read(corpus, tmp_path, monkeypatch):
    def stop(pairs, _):
        read.extend(len(source) + len(target) for source, target in pairs)
        raise tj.InputError("enough")

    read = []
    monkeypatch.setattr(embedding_init, "MOST_TOKENS_READ", 100)
    monkeypatch.setattr(embedding_init, "token_vectors", stop)
    config = get_config()
    config.data.train = f"{corpus}/train.en,{corpus}/train.de"
    config.train.embedding_init = "corpus"
    with pytest.raises(tj.InputError, match="enough"):
        tj.train(config, tmp_path)
    assert sum(read[:-1]) < 100 <= sum(read)


@pytest.mark.slow
def test_one_pair_on_a_mesh_is_read_once_for_a_run_its_resume_and_its_branch(command, corpus, tmp_path):
    (tmp_path / "pair.tsv").write_text("The girl buys a lamp.\tDas Mädchen kauft eine Lampe.\n", encoding="utf-8")
    settings = {"data_train": tmp_path / "pair.tsv", "train_embedding_init": "corpus", "train_steps": 2}
    run = tmp_path / "run"
    branch = f"--config.train.branch_from={run}@2", "--config.optimizer.embedding_rate=0.5"
    with mock.patch.object(embedding_init, "token_vectors", wraps=embedding_init.token_vectors) as token_vectors:
        status, _, err = command(*train_arguments(corpus, run, mesh_fsdp=2, mesh_tensor=2, **settings))
        assert status == 0 and "embeddings from the corpus" in err
        assert command("train", "--workdir", run, "--config.train.steps=3")[0] == 0
        assert command("train", "--workdir", tmp_path / "branch", *branch)[0] == 0
    assert token_vectors.call_count == 1
