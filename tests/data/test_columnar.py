"""Parquet and Arrow files give what the same rows give as JSON Lines."""

import datetime
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_jax.data import columnar
from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS, LABELLED_TEXTS, TRANSLATION_PAIRS
from transformer_jax.errors import InputError

FORMS = ["rows.parquet", "stream.arrow", "file.feather"]
SENTENCES = [f"The sentence with the number {number} is here." for number in range(7)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy!"}]


def write(path, table, batch_rows=3, **options):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=batch_rows, **options)
    else:
        new_writer = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
        with new_writer(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=batch_rows)
    return str(path)


def examples(name, example_format=DOCUMENTS_OR_PROMPTS, **options):
    return [
        (list(e.texts), e.label, list(e.messages), e.line) for e in open_corpus(name, example_format, **options).read()
    ]


def texts(name, **options):
    return [text for [text], *_ in examples(name, **options)]


@pytest.mark.parametrize("file_name", FORMS)
@pytest.mark.parametrize(
    ("example_format", "row"),
    [
        (DOCUMENTS_OR_PROMPTS, lambda i, text: {"id": i, "Text": text, "meta": {"url": f"http://a.org/{i}"}}),
        (
            DOCUMENTS_OR_PROMPTS,
            lambda i, text: {"instruction": text, "input": "Ä b." if i % 2 else None, "output": text},
        ),
        (DOCUMENTS_OR_PROMPTS, lambda i, text: {"system": text if i else None, "messages": CHAT, "score": 0.5}),
        (TRANSLATION_PAIRS, lambda i, text: {"translation": {"de": f" Der {i}. Satz.", "en": text}}),
        (LABELLED_TEXTS, lambda i, text: {"text": text, "label": i % 2}),
        (LABELLED_TEXTS, lambda i, text: {"premise": text, "hypothesis": text[::-1], "label": i > 3}),
    ],
)
def test_rows_are_read_as_in_json_lines(tmp_path, file_name, example_format, row):
    rows = [row(i, text) for i, text in enumerate(SENTENCES)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = examples(str(tmp_path / "rows.jsonl"), example_format)
    assert len(expected) == len(rows)
    assert examples(write(tmp_path / file_name, pa.Table.from_pylist(rows)), example_format) == expected


@settings(max_examples=10)
@given(st.lists(st.text(), min_size=1, max_size=9), st.sampled_from(FORMS), st.integers(1, 4))
def test_any_text_comes_back(tmp_path_factory, written, file_name, batch_rows):
    path = tmp_path_factory.getbasetemp() / file_name
    assert texts(write(path, pa.table({"text": written}), batch_rows), columns="text") == written


@pytest.mark.parametrize("file_name", FORMS[:2])
def test_every_way_of_storing_text_is_read_whatever_stands_beside_it(tmp_path, file_name):
    nanoseconds = pa.array(range(1, 8), pa.timestamp("ns", "UTC"))
    columns = {
        "large": pa.array(SENTENCES, pa.large_string()),
        "view": pa.array(SENTENCES, pa.string_view()),
        "coded": pa.array(SENTENCES).dictionary_encode(),
        "binary": pa.array([text.encode() for text in SENTENCES]),
        "map": pa.array([[("en", text)] for text in SENTENCES], pa.map_(pa.string(), pa.string())),
        "time": nanoseconds,
        "meta": pa.StructArray.from_arrays([nanoseconds, pa.array([b"\xff"] * 7)], ["seen", "image"]),
        "days": pa.array([[datetime.date(2020, 1, 1)]] * 7),
        "span": pa.array(range(7), pa.duration("ns")),
    }
    name = write(tmp_path / file_name, pa.table(columns))
    for column in "large", "view", "coded", "binary", "en":
        assert texts(name, columns=column) == SENTENCES


@pytest.mark.parametrize("file_name", FORMS)
def test_only_the_picked_columns_are_converted(tmp_path, file_name):
    write(tmp_path / file_name, pa.table({"id": range(7), "inner": [{"TEXT": text} for text in SENTENCES]}))
    open_table = columnar.parquet_table if "parquet" in file_name else columnar.arrow_table
    assert [fields for _, fields in open_table(tmp_path / file_name).records_with(["text"])] == [
        {"text": text} for text in SENTENCES
    ]


@pytest.mark.parametrize("file_name", FORMS)
def test_a_bad_row_is_named(tmp_path, file_name):
    name = write(tmp_path / file_name, pa.table({"text": [*SENTENCES[:4], None]}))
    with pytest.raises(InputError, match=f"{name}, row 5: the field 'text' is null"):
        texts(name)
    assert next(open_corpus(name, DOCUMENTS_OR_PROMPTS).read()).where == f"{name}, row 1"

    not_utf8 = pa.array([b"Good.", b"Fine.", b"Well.", b"Right.", b"B\xe4d."]).view(pa.string())
    name = write(tmp_path / file_name, pa.table({"text": not_utf8}))
    with pytest.raises(InputError, match=f"{name}(, row 5|.*after row 3): .*UTF-?8"):
        texts(name)


@pytest.mark.parametrize("file_name", FORMS)
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, file_name):
    path = tmp_path / file_name
    write(path, pa.table({"text": SENTENCES}))
    content = path.read_bytes()
    step = 8 if file_name == "stream.arrow" else 200  # a stream's batches end at multiples of 8
    for size in range(0, len(content), step):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=f"^cannot read {path}: it is cut short, damaged"):
            texts(str(path))


@pytest.mark.slow
@pytest.mark.parametrize("file_name", FORMS)
def test_damage_anywhere_gives_no_other_error(tmp_path, file_name):
    path = tmp_path / file_name
    write(path, pa.table({"text": SENTENCES, "meta": [{"tags": ["a"]}] * 7}))
    content = np.frombuffer(path.read_bytes(), np.uint8)
    refused = 0
    for index in range(len(content)):
        path.write_bytes(np.where(np.arange(len(content)) == index, content ^ 0x55, content).tobytes())
        try:
            texts(str(path))
        except InputError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > len(content) // 10


def test_parquets_checksums_are_checked(tmp_path):
    path = tmp_path / "a.parquet"
    write(path, pa.table({"text": SENTENCES}), compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"number 4", b"number 9"))
    with pytest.raises(InputError, match=r"damaged.*after row 3"):
        texts(str(path))


def test_the_folder_of_a_saved_dataset_is_refused_with_its_pattern(tmp_path):
    write(tmp_path / "data-00000-of-00001.arrow", pa.table({"text": SENTENCES}))
    (tmp_path / "state.json").write_text("{}")
    with pytest.raises(InputError, match=re.escape(f"such as '{tmp_path}/*.arrow'")):
        texts(str(tmp_path))
