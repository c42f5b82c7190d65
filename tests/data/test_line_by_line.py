"""The examples that `score` gives a result for, which must line up with a corpus's lines."""

from transformer_jax.data.corpus import open_corpus
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS
from transformer_jax.data.line_by_line import line_by_line

SHARDS = ["\nA dog.\n\nA cat.\n\n\n", "\n\n", "A man.\n\n"]
LINES = "".join(SHARDS).splitlines()


def texts(name, example_format):
    return [list(example.texts) for example in line_by_line(open_corpus(str(name), example_format)).read()]


def test_aligned_shards_keep_the_blank_lines_at_their_ends(tmp_path):
    for number, text in enumerate(SHARDS):
        (tmp_path / f"{number}.en").write_text(text)
        (tmp_path / f"{number}.de").write_text(text.upper())
    assert texts(f"{tmp_path}/*.en,{tmp_path}/*.de", TRANSLATION_PAIRS) == [[line, line.upper()] for line in LINES]


def test_so_do_shards_of_plain_text(tmp_path):
    for number, text in enumerate(SHARDS):
        (tmp_path / f"{number}.txt").write_text(text)
    assert texts(tmp_path / "*.txt", DOCUMENTS_OR_PROMPTS) == [[line] for line in LINES]


def test_a_row_with_no_text_counts(tmp_path):
    (tmp_path / "a.csv").write_text("text,id\n,1\n,2\nA dog.,3\n")
    assert texts(tmp_path / "a.csv", DOCUMENTS_OR_PROMPTS) == [[""], [""], ["A dog."]]


def test_so_does_a_row_of_delimiters_alone_but_not_in_training(tmp_path):
    (tmp_path / "a.tsv").write_text("id\ten\tde\n1\tA dog.\tEin Hund.\n\t\t\n\t\n2\tA cat.\tEine Katze.\n\n")
    dog, cat = ["A dog.", "Ein Hund."], ["A cat.", "Eine Katze."]
    assert texts(tmp_path / "a.tsv", TRANSLATION_PAIRS) == [dog, ["", ""], ["", ""], cat]
    assert [list(pair.texts) for pair in open_corpus(str(tmp_path / "a.tsv"), TRANSLATION_PAIRS).read()] == [dog, cat]
