"""Characters that an imported tokenizer lacks are counted and named, and too many are refused."""

import pytest

import transformer_jax as tj
from tests.golden.variants import HERE, variant
from tests.support import assert_refused, tokenizer
from transformer_jax.tokenizers import unknown


@pytest.mark.parametrize("name", ["gpt2", "bert", "marian", "t5"])
def test_every_kind_of_tokenizer_names_what_it_lacks(name, caplog):
    imported = tj.load(HERE / name).tokenizer
    unknown.warn(imported, ["the cat", ">>de<< the cat"] if name == "marian" else ["the cat"], str)
    unknown.warn(tokenizer(), ["Łukasz 我"], str)
    assert not caplog.text
    unknown.warn(imported, ["the cat", "the {cat} Ł", "a {"], lambda index: f"line {index + 1}")
    assert "4 character(s)" in caplog.text and "line 2: '{' (2), '}' (1), 'Ł' (1)" in caplog.text


def test_generating_and_scoring_name_unknown_characters(command, tmp_path):
    folder = variant("greedy", tmp_path)
    (tmp_path / "text.txt").write_text("The cat sat on the mat.\nThe {cat} sat on the mat.\n" * 2)
    for arguments in (
        ("generate", folder, "--prompt", "The {cat sat on the mat}"),
        ("evaluate", folder, tmp_path / "text.txt"),
    ):
        status, _, err = command(*arguments)
        assert status == 0 and "unknown to the model's tokenizer" in err and "'{'" in err


@pytest.mark.parametrize(
    ("name", "row", "side"),
    [
        ("t5", "The cat sat.\t我喜欢喝茶。", "targets"),
        ("marian", "The cat sat.\t我喜欢喝茶。", "targets"),
        ("t5", "the cat sat on the mat and the dog runs in the park: 我喜欢喝茶。\tThe cat sat.", "sources"),
        ("gpt2", "The cat sat.\t我喜欢喝茶。", "answers"),
    ],
)
def test_largely_unknown_text_is_refused_for_scoring_and_training(name, row, side, command, tmp_path):
    corpus = tmp_path / "rows.tsv"
    corpus.write_text(
        "".join(row.replace("我", first).replace("sat.", f"sat{end}") + "\n" for first, end in ["我.", "他!"])
    )
    words = f"of the {side}", "'喜' (2)", f"{corpus}, line 1"
    assert_refused(command("evaluate", HERE / name, corpus), *words)
    settings = f"--config.train.init_from={HERE / name}", f"--config.data.train={corpus}"
    assert_refused(command("train", "--config", "finetune", "--workdir", tmp_path / "run", *settings), *words)
