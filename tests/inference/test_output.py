"""`--output` loses nothing: not the input, not a log that is appended to, and not a protected file."""

import dataclasses
import gzip
import os
import shutil
import sys

import numpy as np
import pytest

import transformer_jax as tj
from tests.support import FIXTURES, ROOT, assert_refused, finish, start
from transformer_jax.data.lines import read_lines
from transformer_jax.inference.inspect import AttentionMap
from transformer_jax.output import open_lines
from transformer_jax.storage.model_files import refuse_model_file
from transformer_jax.storage.model_io import load_model
from transformer_jax.storage.saved import Adapter, BaseRecord

EXPORT = FIXTURES / "format1" / "export"
MAPS = {"encoder": AttentionMap(np.ones((1, 1, 1, 1)), ["a"], ["a"])}


@pytest.fixture
def blank(tmp_path):
    """Two lines that translate to themselves, with nothing to compile."""
    (tmp_path / "blank").write_text("\n\n")
    return tmp_path / "blank"


@pytest.mark.parametrize("mode", ["a", "w"])
def test_an_open_file_that_is_named_by_its_descriptor_keeps_what_is_written_around_it(command, blank, tmp_path, mode):
    with (tmp_path / "log").open(mode) as log:
        print("before", file=log, flush=True)
        (tmp_path / "link").symlink_to(f"/dev/fd/{log.fileno()}")
        for name in f"/dev/fd/{log.fileno()}", tmp_path / "link":
            assert command("translate", EXPORT, "--input", blank, "--output", name)[0] == 0
        print("after", file=log)
    assert (tmp_path / "log").read_text() == "before\n\n\n\n\nafter\n"


@pytest.mark.slow
def test_dev_stdout_is_appended_to(blank, tmp_path):
    (tmp_path / "log").write_text("before\n")
    with (tmp_path / "log").open("a") as log:
        finish(start("translate", EXPORT, "--input", blank, "--output", "/dev/stdout", stdout=log))
    assert (tmp_path / "log").read_text() == "before\n\n\n"


def test_the_input_is_refused_as_the_output_under_any_name(command, tmp_path, monkeypatch):
    text = tmp_path / "text"
    text.write_text(" \n")
    (tmp_path / "soft").symlink_to(text)
    (tmp_path / "hard").hardlink_to(text)
    for name in "text", "soft", "hard":
        assert_refused(command("translate", EXPORT, "--input", text, "--output", tmp_path / name), name, "input file")
    with text.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert_refused(command("translate", EXPORT, "--output", text), "input file")
    assert command("translate", EXPORT, "--input", os.devnull, "--output", os.devnull)[0] == 0
    with text.open("a") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert_refused(command("translate", EXPORT, "--input", text), "stdout is the input file")
    assert text.read_text() == " \n"


def test_a_file_of_the_model_is_refused_as_the_output(command, blank, tmp_path):
    model = shutil.copytree(EXPORT, tmp_path / "model")
    for file in EXPORT.iterdir():
        assert_refused(command("translate", model, "--input", blank, "--output", model / file.name), "of the model")
    for _ in range(2):
        assert command("translate", model, "--input", blank, "--output", model / "test.de")[0] == 0


def test_no_command_writes_over_a_file_of_the_run(command, blank, tmp_path):
    run = shutil.copytree(FIXTURES / "format3" / "run", tmp_path / "run[1]")
    stored = next(path for path in (run / "checkpoints").rglob("*") if path.is_file())
    for file in run / "metrics.jsonl", run / "validations.json", run / "params.safetensors", stored:
        content = file.read_bytes()
        (link := tmp_path / f"{file.name}.svg").symlink_to(file)
        assert_refused(command("translate", run, "--input", blank, "--output", file), "of the model")
        assert_refused(command("attention", run, "a", "--output", link), "of the model")
        assert file.read_bytes() == content


def test_evaluate_in_python_spares_the_files_of_every_member(tmp_path):
    folder = shutil.copytree(EXPORT, tmp_path / "model")
    for model in tj.load(folder), tj.load([EXPORT, folder]):
        for file in folder.iterdir():
            with pytest.raises(tj.InputError, match="a file of the model"):
                model.evaluate("demo:val", output=file)


def test_an_adapter_spares_the_files_of_its_base(tmp_path):
    base = shutil.copytree(EXPORT, tmp_path / "base")
    adapter = Adapter({}, 1.0, BaseRecord("base", str(base), digest=""))
    model = tj.Model(dataclasses.replace(load_model(EXPORT), adapter=adapter))
    with pytest.raises(tj.InputError, match="a file of the model"):
        model.refuse_own_file(base / "params.safetensors")


def test_the_files_of_a_run_in_a_bucket_are_refused_too(bucket):
    run = f"{bucket.url}/run"
    for name in "params.safetensors", "model.json", "pieces.model", "skipped.json", "checkpoints/10/a":
        with pytest.raises(tj.InputError, match="a file of the model"):
            refuse_model_file(f"{run}/{name}", f"{run}@10", ["pieces.model"])
    for output in f"{run}/test.de", f"{run}2/model.json", "model.json":
        refuse_model_file(output, run, ["pieces.model"])


def test_an_output_named_gz_is_gzipped(command, blank, tmp_path):
    assert command("translate", EXPORT, "--input", blank, "--output", tmp_path / "out.gz")[0] == 0
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"\n\n"


@pytest.mark.parametrize("name", ["out.gzip", "out.bz2", "out.XZ", "out.zst"])
def test_an_output_of_any_compression_can_be_read_again(tmp_path, name):
    with open_lines(tmp_path / name) as write:
        write(["eins", ""])
        write(["zwölf"])
    assert list(read_lines(tmp_path / name)) == ["eins", "", "zwölf"]


def test_a_read_only_output_is_refused(command, blank, tmp_path):
    kept = tmp_path / "kept.svg"
    kept.write_text("mine")
    kept.chmod(0o444)
    assert_refused(command("translate", EXPORT, "--input", blank, "--output", kept), "kept.svg", "read-only")
    assert_refused(
        command("attention", ROOT / "tests" / "golden" / "bert", "a man", "--output", kept), "kept.svg", "read-only"
    )
    assert kept.read_text() == "mine"


def test_a_picture_is_written_through_a_link(tmp_path):
    (tmp_path / "link.html").symlink_to("page")
    for _ in range(2):  # before its target exists, and after
        tj.draw_attention(MAPS, tmp_path / "link.html")
        assert (tmp_path / "link.html").is_symlink() and "<script" in (tmp_path / "page").read_text()
