"""Each line of JSON is read as Python's own parser reads it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS
from transformer_jax.data.json_records import read_json_lines
from transformer_jax.errors import InputError

VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4)


@given(VALUES, st.booleans())
def test_any_value_comes_back(tmp_path_factory, value, escapes):
    path = tmp_path_factory.getbasetemp() / "value.jsonl"
    path.write_text(json.dumps({"value": value}, ensure_ascii=escapes), encoding="utf-8")
    assert repr(list(read_json_lines(path, "utf-8"))) == repr([(1, {"value": value})])


@pytest.mark.parametrize("indent", [None, 1])
def test_half_of_a_surrogate_pair_is_refused_only_where_it_is_read(tmp_path, indent):
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"text": "Whole 😀.", "title": "Cut \ud83d"}, indent=indent) + "\n")
    assert [example.texts for example in open_corpus(str(path), DOCUMENTS_OR_PROMPTS).read()] == [["Whole 😀."]]
    with pytest.raises(InputError, match="line 1: the field 'title' has half of a surrogate pair"):
        list(open_corpus(str(path), DOCUMENTS_OR_PROMPTS, columns="title").read())
