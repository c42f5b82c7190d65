"""Which prefix a source gets, for a model that was trained with none, one or several."""

import pytest

from tests.support import tokenizer
from transformer_jax.errors import InputError
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tasks.sources import SourceReader

T5 = "translate English to German: "
BOTH = ["<2de> ", "<2en> "]


@pytest.mark.parametrize(
    ("trained", "given", "line", "sources"),
    [
        ([], "", "Go. Stop.", ["Go.", "Stop."]),
        ([], "<x> ", "Go. Stop.", ["<x> Go.", "<x> Stop."]),
        ([T5], "", "Go. Stop.", [f"{T5}Go.", f"{T5}Stop."]),
        ([T5], T5, "Go.", [f"{T5}Go."]),
        ([T5], "", f"{T5}Go. Stop.", [f"{T5}Go.", f"{T5}Stop."]),
        ([T5], "fix: ", "Go.", ["fix: Go."]),
        ([T5], "", " ", []),
        (["law "], "", "lawyers go.", ["law lawyers go."]),
        (BOTH, "<2en> ", "Geh. Halt.", ["<2en> Geh.", "<2en> Halt."]),
        (BOTH, "<2en>", "Geh.", ["<2en> Geh."]),
        (BOTH, "<2en> ", "<2en> Geh.", ["<2en> Geh."]),
        (BOTH, "<2en> ", "<2de> Go.", ["<2de> Go."]),
        ([T5], T5, f"{T5}Go.", [f"{T5}Go."]),
        (["law "], "law ", "law is hard.", ["law law is hard."]),
        (BOTH, "", "", []),
        (["<law> ", "<news> "], "", "<law> Go. Stop.", ["<law> Go.", "<law> Stop."]),
        (["<2de> ", "<2de> <law> "], "<2de> ", "<law> Go. Stop.", ["<2de> <law> Go.", "<2de> <law> Stop."]),
        (["", "<bt> "], "", "Go.", ["Go."]),
    ],
)
def test_each_sentence_gets_the_prefix_once(trained, given, line, sources):
    reader = SourceReader(tokenizer(), Prefixes(given, trained), model_splits=True, split=None)
    reader.check(line, "line 1")
    assert reader.read(line) == sources


@pytest.mark.parametrize(("given", "problem"), [("", "and this has none"), ("<2", "not '<2'")])
def test_a_model_with_several_prefixes_needs_one_of_them(given, problem):
    with pytest.raises(InputError, match=f"line 7: .* '<2de> ', '<2en> ' before every source, {problem}"):
        Prefixes(given, BOTH).check("Go.", "line 7")


def test_a_prefix_that_fits_no_line_is_refused_at_once_so_that_it_is_not_skipped_as_a_bad_line():
    with pytest.raises(InputError, match="'<2de> ', '<2en> ', not '<2fr>'"):
        Prefixes("<2fr>", BOTH)
