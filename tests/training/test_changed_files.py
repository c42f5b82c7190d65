"""What a resume says when a corpus has other files than it had."""

import json

import pytest

from transformer_jax.config import load_config
from transformer_jax.config.draft import flatten
from transformer_jax.errors import DifferentRunError
from transformer_jax.storage.native import RunRecord
from transformer_jax.storage.run import RunFolder
from transformer_jax.training.changed_files import refuse_changed_files
from transformer_jax.training.corpora import open_corpora


@pytest.mark.parametrize(
    ("written", "removed", "message"),
    [
        ("code0.txt", None, r"code\*.txt has changed since the run began \(the last one written is \S*code0.txt\)"),
        ("code2.txt", None, r"code\*.txt had 2 file\(s\) when the run began, and has 3 \(.*code2.txt\)"),
        (None, "web1.txt", r"web\*.txt had 2 file\(s\) when the run began, and has 1\. "),
    ],
)
def test_the_corpus_and_the_file_are_named(tmp_path, monkeypatch, written, removed, message):
    monkeypatch.chdir(tmp_path)
    for name in "web0.txt", "web1.txt", "code0.txt", "code1.txt":
        (tmp_path / name).write_text(f"The text of {name}.\n")
    config = load_config("lm_tiny", {"data.train": json.dumps(["web*.txt", "code*.txt"]), "data.val": ""})
    first = open_corpora(config)
    record = RunRecord(flatten(config), "", [], first.train.fingerprint, first.absolute_names, first.layouts)
    refuse_changed_files(open_corpora(config, record), record, RunFolder("run"))

    if written:
        last_tick = (tmp_path / "code1.txt").stat().st_ctime_ns
        (tmp_path / written).write_text("Another text.\n")
        while (tmp_path / written).stat().st_ctime_ns == last_tick:
            (tmp_path / written).touch()
    if removed:
        (tmp_path / removed).unlink()
    with pytest.raises(DifferentRunError, match=message):
        refuse_changed_files(open_corpora(config, record), record, RunFolder("run"))
