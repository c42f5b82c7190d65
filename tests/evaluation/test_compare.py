"""Scores of files, several references and the paired bootstrap, against sacreBLEU's own command."""

import gzip
import io
import json
import random
import subprocess
import sys
import unicodedata

import pytest
import sacrebleu

import transformer_jax as tj
from tests.support import FIXTURES, assert_refused
from transformer_jax.data import demo
from transformer_jax.evaluation import bleu

PAIRS = demo.pairs("val")[:40]
MODEL = FIXTURES / "format1" / "export"


def damaged(rate, seed):
    rng = random.Random(seed)
    return [" ".join(word if rng.random() > rate else "etwas" for word in text.split()) for _, text in PAIRS]


def write(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = {"test.de": damaged(0, 0), "other.de": damaged(0.2, 1), "a.de": damaged(0.3, 2), "b.de": damaged(0.27, 3)}
    for name, lines in (texts | {"test.en": [source for source, _ in PAIRS]}).items():
        write(tmp_path / name, lines)
    return tmp_path


def sacrebleus_command(arguments):
    command = [sys.executable, "-m", "sacrebleu", *arguments.split(), "--metrics", "bleu", "chrf", "--width", "4"]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout


def test_a_file_scores_as_in_sacrebleus_command(folder, command):
    status, out, _ = command("compare", "a.de", "--reference", "test.de", "--reference", "other.de", "--json")
    ours = json.loads(out)
    assert status == 0 and ours["system"] == "a.de"
    expected = json.loads(sacrebleus_command("test.de other.de --input a.de"))
    for name, theirs in zip(["bleu", "chrf"], expected, strict=True):
        assert ours[name] == pytest.approx(theirs["score"], abs=1e-4)
        assert ours[f"{name}_signature"] == theirs["signature"]
    assert ours["bleu"] > tj.compare(["a.de"], ["test.de"])[0]["bleu"]


def test_the_paired_bootstrap_is_that_of_sacrebleus_command(folder, command):
    ours = tj.compare([folder / "a.de", damaged(0.27, 3)], ["other.de"], corpus="test.en,test.de")
    table = sacrebleus_command("test.de other.de --input a.de b.de --paired-bs --format text")
    assert "bleu_p_value" not in ours[0]
    for name in "bleu", "chrf":
        for scores in ours:
            assert f"{scores[name]:.4f} ({scores[f'{name}_mean']:.4f} ± {scores[f'{name}_ci']:.4f})" in table
        assert f"(p = {ours[1][f'{name}_p_value']:.4f})" in table
        assert ours[1][f"{name}_signature"] in table


def test_a_clear_gain_is_starred_and_a_tie_is_not(folder, command):
    status, out, _ = command("compare", "a.de", "test.de", "a.de", "--reference", "test.de")
    _, _, better, same, *_ = out.splitlines()
    assert status == 0 and better.count("0.001 *") == 2
    assert same.count("1.000") == 2 and "*" not in same


def test_comparing_does_not_import_jax(folder):
    program = (
        "import sys; from transformer_jax.cli import main; assert not main(sys.argv[1:]) and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, "compare", "a.de", "--corpus", "test.en,test.de"], check=True)


def test_a_table_gives_the_references_of_its_target_column(folder):
    write(folder / "test.tsv", ["de\ten", *(f"{target}\t{source}" for source, target in PAIRS)])
    assert tj.compare(["a.de"], corpus="test.tsv", columns="en,de") == tj.compare(["a.de"], ["test.de"])


def test_references_in_a_bucket_or_another_encoding_score_alike(folder, bucket):
    bucket.put("test.de.gz", gzip.compress((folder / "test.de").read_text(encoding="utf-8").encode("cp1252")))
    assert tj.compare(["a.de"], [f"{bucket.url}/test.de.gz"], encoding="cp1252") == tj.compare(["a.de"], ["test.de"])


@pytest.mark.parametrize("count", [39, 41])
def test_a_file_with_the_wrong_number_of_lines_is_refused(folder, command, count):
    write(folder / "wrong.de", ["Ein Buch."] * count)
    words = f"wrong.de has {count} line(s)", "has 40"
    assert_refused(command("compare", "a.de", "wrong.de", "--reference", "test.de"), *words)
    assert_refused(command("compare", "a.de", "--corpus", "test.en,test.de", "--reference", "wrong.de"), *words)
    assert_refused(command("evaluate", MODEL, "test.en,test.de", "--reference", "wrong.de", "--output", "new"), *words)
    assert not (folder / "new").exists()


def test_other_bad_input_is_refused(folder, command, monkeypatch):
    write(folder / "empty.de", [])
    assert_refused(command("compare", "a.de"), "--reference")
    assert_refused(command("compare", "none.de", "--reference", "test.de"), "cannot read none.de")
    assert_refused(command("compare", "empty.de", "--reference", "empty.de"), "empty.de has no text")
    assert_refused(command("compare", "a.de", "--reference", "test.de", "--columns", "1,2"), "--corpus")
    monkeypatch.setattr(bleu, "MOST_RESAMPLED_LINES", 39)
    assert_refused(command("compare", "a.de", "b.de", "--reference", "test.de"), "at most 39 lines")
    with pytest.raises(tj.InputError, match="systems must be a list"):
        tj.compare("a.de", ["test.de"])
    with pytest.raises(tj.InputError, match="system 1, line 2: None is not a string"):
        tj.compare([["a", None]], [["a", "b"]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"corpus": 3}, "the corpus, .*: 3 is not a string or a path"),
        ({"corpus": "test.en,test.de", "columns": [1, 2]}, "columns, .* is not a string"),
        ({"corpus": "test.en,test.de", "header": "no"}, "header must be True, False or None"),
        ({"references": ["test.de"], "encoding": None}, "the encoding: None is not a string"),
        ({"references": ["Ein Buch. " * 40, "Eine Lampe."]}, r"as in references=\[lines\]"),
        ({"references": ["test.de"], "skip_bad_lines": True}, "are for a --corpus"),
    ],
)
def test_a_wrong_argument_gets_one_message(folder, arguments, message):
    with pytest.raises(tj.InputError, match=message):
        tj.compare(["a.de"], **arguments)


def test_decomposed_accents_that_would_lower_a_score_unseen_get_a_warning(folder, command):
    lines = ["Ein Buch.", unicodedata.normalize("NFD", "Das Mädchen."), *["Das Mädchen."] * 38]
    write(folder / "mac.de", lines)
    for arguments in "mac.de --reference test.de", "a.de --reference mac.de", "a.de --corpus test.en,mac.de":
        assert "mac.de: 1 line(s) are not in Unicode's NFC" in command("compare", *arguments.split())[2]
    assert not command("compare", "a.de", "--reference", "test.de")[2]


def test_a_system_may_come_through_a_pipe(folder, command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((folder / "a.de").read_bytes())))
    assert command("compare", "-", "--reference", "test.de") == command("compare", "a.de", "--reference", "test.de")


def test_a_broken_row_can_be_skipped_as_evaluate_skips_it(folder, command):
    write(folder / "test.tsv", [*map("\t".join, PAIRS[:9]), "one column", *map("\t".join, PAIRS[10:])])
    assert_refused(command("compare", "a.de", "--corpus", "test.tsv"), "line 10")
    status, out, err = command("compare", "a.de", "--corpus", "test.tsv", "--skip-bad-lines", "--json")
    references = [target * (line != 10) for line, (_, target) in enumerate(PAIRS, 1)]
    assert json.loads(out)["bleu"] == pytest.approx(sacrebleu.corpus_bleu(damaged(0.3, 2), [references]).score)
    assert status == 0 and "1 broken row(s)" in err


def test_text_in_the_place_of_a_model_is_told_where_it_goes(folder, command):
    assert_refused(command("evaluate", MODEL, "test.en", "test.de"), "test.en is a file", "test.en,test.de")
    assert_refused(command("translate", MODEL, "test.en"), "test.en is a file", "--input")


def test_the_output_is_never_an_input(folder, command):
    (folder / "link").symlink_to("other.de")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for output in "test.en", folder / "test.de", "link":
        result = command("evaluate", MODEL, "test.en,test.de", "--reference", "other.de", "--output", output)
        assert_refused(result, output, "an input file too")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_evaluate_keeps_translations_that_line_up_and_score_the_same(folder, command):
    for name in "test.en", "test.de", "other.de":
        lines = (folder / name).read_text(encoding="utf-8").splitlines()
        write(folder / name, [*lines[:3], "", *lines[3:6]])
    references = "test.en,test.de", "--reference", "other.de", "--json"
    scores = json.loads(command("evaluate", MODEL, *references, "--output", "out.de")[1])

    def read(name):
        return (folder / name).read_text(encoding="utf-8").splitlines()

    assert read("out.de") == tj.load(MODEL).translate(read("test.en"))
    assert scores["chrf"] == sacrebleu.corpus_chrf(read("out.de"), [read("test.de"), read("other.de")]).score
    assert "nrefs:2" in scores["bleu_signature"]
    again = json.loads(command("compare", "out.de", "--corpus", *references)[1])
    assert again.pop("system") == "out.de" and again.items() <= scores.items()
