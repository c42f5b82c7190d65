import gzip
import io

import pytest

from transformer_jax.data import demo, lines
from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.example_format import DOCUMENTS_ONLY, DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS
from transformer_jax.errors import InputError

PAIRS = [["Yes, I do.", "Ja; gern."], ['"Go," he said.', "„Geh“"], ["a\u2028b\u0085c\rd", "Tür"]]
TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS)
CSV = '"Yes, I do.",Ja; gern.\n"""Go,"" he said.",„Geh“\na\u2028b\u0085c\rd,Tür\n'
JSON = ['"Yes, I do."', '"Ja; gern."'], [r'"\"Go,\" he said."', '"„Geh“"'], ['"a\u2028b\u0085c\\rd"', r'"T\u00fcr"']


def read(folder, name, content, columns="", example_format=TRANSLATION_PAIRS):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [list(example.texts) for example in open_corpus(str(folder / name), example_format, columns).read()]


def read_aligned(folder, source, target):
    (folder / "a.en").write_bytes(source)
    (folder / "a.de").write_bytes(target)
    return [list(e.texts) for e in open_corpus(f"{folder}/a.en,{folder}/a.de", TRANSLATION_PAIRS).read()]


SAME_AS_CLEAN = {
    "tsv": ("a.tsv", TSV, ""),
    "bom and crlf": ("a.tsv", "\ufeff" + TSV.replace("\n", "\r\n"), ""),
    "no final newline": ("a.tsv", TSV[:-1], ""),
    "blank rows": ("a.tsv", "\n" + TSV + "\t\n\n", ""),
    "gzip": ("A.TSV.GZ", gzip.compress(TSV.encode()), ""),
    "header": ("a.tsv", "English\tGerman\n" + TSV, ""),
    "header by name": ("a.tsv", "Ours\tTheirs\n" + TSV, "OURS, theirs"),
    "extra columns": ("a.tsv", TSV.replace("\n", "\tCC-BY\t\n"), ""),
    "by number": ("a.tsv", "".join(f"7\t{b}\t{a}\n" for a, b in PAIRS), "3,2"),
    "spreadsheet quotes": ("a.tsv", TSV.replace('"Go," he said.', '"""Go,"" he said."'), ""),
    "all quoted": ("a.tsv", "".join('"{}"\t"{}"\n'.format(a.replace('"', '""'), b) for a, b in PAIRS), ""),
    "csv": ("a.csv", CSV, ""),
    "title rows": ("a.csv", "sep=,\nMy sentences\n\nen,de\n" + CSV, ""),
    "csv header": ("a.csv", "\ufeffsource_text,target_text\r\n" + CSV, ""),
    "semicolons": ("a.csv", 'Yes, I do.;"Ja; gern."\n"""Go,"" he said.";„Geh“\n"a\u2028b\u0085c\rd";Tür\n', ""),
    "jsonl": ("a.jsonl", "".join(f'{{"en": {a}, "de": {b}}}\n' for a, b in JSON), ""),
    "jsonl lists": ("a.jsonl", "".join(f"[{a}, {b}]\n\n" for a, b in JSON), ""),
    "jsonl nested": (
        "a.jsonl",
        "".join(f'{{"id": 1, "translation": {{"de": {b}, "En": {a}}}}}\n' for a, b in JSON),
        "en,DE",
    ),
}


@pytest.mark.parametrize(("name", "content", "columns"), SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_a_file_as_people_save_it_gives_the_clean_pairs(tmp_path, name, content, columns):
    assert read(tmp_path, name, content, columns) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.tsv", b"a\tb\ncaf\xe9\tb\n", "", r"a\.tsv, line 2: byte 0xE9 is not UTF-8"),
        ("a.tsv", "a\tb\n".encode("utf-16"), "", r"line 1: byte 0xFF is not UTF-8"),
        ("a.csv", b"a,b\n\0\1\n", "", r"line 2: a NUL byte"),
        ("a.tsv", "a\tb\rc\td\r", "", "CR alone"),
        ("a.tsv", "a\tb\nc\n", "", r"a\.tsv, line 2: 1 column"),
        ("a.tsv", "a\tb\nc\td\te\n", "", r"line 2: 3 column"),
        ("a.tsv", "id\ten\n1\ta\n2\tc\n", "", r"1 column\(s\) hold text .* 1 'id': '1'; 2 'en': 'a'"),
        ("a.tsv", "en\tde\na\tb\n", "en,fr", r"data\.columns=fr .* 'en', 'de'"),
        ("a.tsv", "a\tb\n", "0,1", r"data\.columns=0 .*from 1"),
        ("a.csv", 'a,b\n"c,d\ne,f\n', "", r"a\.csv, line 2: a broken row"),
        ("a.csv", "a,b;c\nd,e;f\n", "", "both ',' and ';'"),
        ("a.jsonl", '{"a": "x", "b": "y"}\n{"a": "x"\n', "", r"line 2: not valid JSON"),
        ("a.jsonl", '{"en": "x", "de": "y"}\n{"en": "x"}\n', "", r"line 2: the field 'de' is missing"),
        ("a.jsonl", r'["x", "\ud83d"]', "", r"line 1: .*surrogate"),
        ("a.tsv.gz", gzip.compress(TSV.encode(), mtime=0)[:-9], "", r"cannot read .*a\.tsv\.gz"),
        ("a.txt", "a\n", "", "translation needs pairs"),
    ],
)
def test_a_broken_or_ambiguous_file_names_the_cause(tmp_path, name, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content, columns)


def test_only_lf_ends_a_line():
    def split(data):
        return [line for block in lines.line_blocks(io.BytesIO(data), "x") for line in block]

    assert split("a\u2028b\u0085c\rd\ne\n".encode()) == ["a\u2028b\u0085c\rd", "e"]
    assert split(b"\xef\xbb\xbfhi\r\n\r\nlast") == ["hi", "", "last"]


def test_lines_are_counted_across_blocks_and_an_endless_one_is_refused_early():
    with pytest.raises(InputError, match="line 600001: byte 0xFF"):
        list(lines.line_blocks(io.BytesIO("ü\n".encode() * 600_000 + b"\xff\n"), "x"))
    endless = io.BytesIO(b"ok\n" + b"a" * 100 * 2**20)
    with pytest.raises(InputError, match="line 2: longer than the limit"):
        list(lines.line_blocks(endless, "x"))
    assert endless.tell() < 20 * 2**20


def test_aligned_files_may_differ_only_in_blank_lines_at_the_end(tmp_path):
    assert read_aligned(tmp_path, b"a\n\nc\n\n\n", b"x\r\ny\r\nz") == [["a", "x"], ["", "y"], ["c", "z"]]
    for target in b"x\ny\n", b"x\ny\n\n", b"x\ny\n\n\n":
        with pytest.raises(InputError, match=r"a\.en has 3 lines but .*a\.de has 2"):
            read_aligned(tmp_path, b"a\nb\nc\n", target)


def test_documents_and_prompts(tmp_path):
    assert read(tmp_path, "a.txt", "one\r\n\r\ntwo\n\n", example_format=DOCUMENTS_OR_PROMPTS) == [["one\n\ntwo\n"]]
    (tmp_path / "b.txt").write_text("three")
    assert [e.texts for e in open_corpus(f"{tmp_path}/*.txt", DOCUMENTS_ONLY).read()] == [["one\n\ntwo\n"], ["three\n"]]
    assert read(tmp_path, "a.jsonl", '{"url": "u", "text": "a\\nb"}', example_format=DOCUMENTS_OR_PROMPTS) == [["a\nb"]]
    assert read(tmp_path, "a.jsonl", '{"prompt": "1+1=", "answer": " 2"}', example_format=DOCUMENTS_OR_PROMPTS) == [
        ["1+1=", " 2"]
    ]


def test_the_demo_splits_share_no_sentence_and_it_follows_its_noun():
    train, val, test = (dict(demo.pairs(split)) for split in ("train", "val", "test"))
    assert not (train.keys() & val.keys() or train.keys() & test.keys() or val.keys() & test.keys())
    for noun, pronoun in {"table": "er", "lamp": "sie", "book": "es"}.items():
        german = [de for en, de in train.items() if f"{noun} because it" in en]
        assert german and all(f", weil {pronoun} " in text and text.endswith(" ist.") for text in german)


def test_an_inner_field_never_replaces_an_outer_one(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"source": "a", "target": "b", "meta": {"source": "web"}}') == [["a", "b"]]
    with pytest.raises(InputError, match=r"'text' is .*not text"):
        read(tmp_path, "a.jsonl", '{"en": {"text": "a"}, "de": {"text": "b"}}', example_format=DOCUMENTS_OR_PROMPTS)


def test_columns_that_would_turn_aligned_files_round_are_refused(corpus):
    for columns in "2,1", "de,en":
        with pytest.raises(InputError, match="name the source file first"):
            open_corpus(f"{corpus}/val.en,{corpus}/val.de", TRANSLATION_PAIRS, columns)
