"""Corpora as people lay them out: each gives the right text, or is refused with the way to settle it."""

import csv
import gzip
import io
import json
import logging
import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import metrics, train_arguments
from transformer_jax.data import lines
from transformer_jax.data.corpus import open_corpus, open_validation
from transformer_jax.data.example_format import DOCUMENTS_ONLY, DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS
from transformer_jax.errors import InputError

THINGS = {"tea": "Tee", "milk": "Milch", "bread": "Brot", "rice": "Reis", "fish": "Fisch", "cheese": "Käse"}
PAIRS = [[f"I like {english}.", f"Ich mag {german}."] for english, german in THINGS.items()]
BACKWARDS = [pair[::-1] for pair in PAIRS]
DOCUMENTS = [[english] for english, _ in PAIRS]
CREDITS = "CC-BY 2.0 (France) Attribution: tatoeba.org #28772{i} (CM) & #85978{i} (Roujin)"


def rows(template, header=""):
    """A line for each pair, with <en>, <de> and <i> filled in."""
    filled = (
        template.replace("<en>", en).replace("<de>", de).replace("<i>", str(i)).replace("<odd>", ["neg", "pos"][i % 2])
        for i, (en, de) in enumerate(PAIRS)
    )
    return "".join(line + "\n" for line in [header, *filled] if line)


def texts(corpus):
    return [list(example.texts) for example in corpus.read()]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def read(write):
    return lambda name, content, example_format=TRANSLATION_PAIRS, **options: texts(
        open_corpus(write(name, content), example_format, **options)
    )


@pytest.fixture
def log():
    """What the package has logged. The commands give its logger their own handler, which `caplog` does not see."""
    logger = logging.getLogger("transformer_jax")
    handler = logging.StreamHandler(io.StringIO())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield handler.stream.getvalue
    logger.removeHandler(handler)
    logger.setLevel(level)


BESIDE_PAIRS = {
    "nested after an id": ("a.jsonl", rows('{"id": "<i>", "translation": {"en": "<en>", "de": "<de>"}}')),
    "ids with a letter": ("a.csv", rows("s<i>,<en>,<de>", "id,en,de")),
    "scores": ("a.tsv", rows("1.2<i>\t<en>\t<de>")),
    "scores with a comma": ("a.tsv", rows("-1,2<i> %\t<en>\t<de>")),
    "language codes": ("a.tsv", rows("eng\tdeu\t<en>\t<de>") * 50),
    "rare language codes": ("a.tsv", rows("kab_Latn\tzgh\t<en>\t<de>")),
    "Tatoeba's export": ("a.tsv", rows("12<i>\t<en>\t77<i>\t<de>")),
    "urls": ("a.tsv", rows("https://a.example/(<i>)\thttp://b.example/?p=<i>\t<en>\t<de>")),
    "hashes and times": ("a.csv", rows("9f3c-a<i>e,2024-01-0<i> 12:00:00,<en>,<de>")),
    "labels": ("a.tsv", rows("<odd>\t<en>\t<de>")),
    "a constant sentence": ("a.tsv", rows("Translate this, please.\t<en>\t<de>")),
    "an unnamed index": ("a.csv", rows("<i>,<en>,<de>", ",en,de")),
    "ids of letters": ("a.csv", rows("<en>,<de>,x<odd>", "document,summary,id")),
    "notes": ("a.csv", rows("Note <i> is here.,<en>,<de>", "Bemerkung,English,German")),
    "the target first": ("a.csv", rows("de,<de>,en,<en>", "tgt_lang,target_text,src_lang,source_text")),
    "credits": ("a.tsv", rows("<en>\t<de>\t" + CREDITS.format(i="<i>"))),
    "Indonesian": ("a.jsonl", rows('{"en": "<en>", "id": "<de>"}')),
    "a title": ("a.csv", "Sentences,\n,\n" + rows("<en>,<de>", "en,de")),
    "Excel's separator": ("a.csv", "sep=;\n" + rows("<en>;<de>")),
    "groups of columns": ("a.csv", "Details,,Values\n" + rows("<i>,<en>,<de>", "id,en,de")),
    "verses": ("a.tsv", rows("1 Samuel 3:<i>\t<en>\t<de>")),
    "dates in words": ("a.tsv", rows("Mon Apr 0<i> 22:19:00 PDT 2009\t<en>\t<de>")),
    "segments": ("a.csv", rows("<de>,<en>", "Target segment,Source segment")),
    "codes with scripts": ("a.csv", rows("<en>,<de>", "eng_Latn,kab_Latn")),
    "two scripts": ("a.csv", rows("<en>,<de>", "zh-Hans,zh-Hant")),
    "a rare language": ("a.jsonl", rows('{"en": "<en>", "gsw": "<de>"}')),
    "numbered names": ("a.csv", rows("<en>,<de>", "sentence1,sentence2")),
    "pandas' names": ("a.csv", rows("<en>,<de>", "0,1")),
    "pandas' names and index": ("a.csv", rows("<i>,<en>,<de>", ",0,1")),
    "a total": ("a.csv", rows("<i>,<en>,<de>", "n,en,de") + "15,,\n"),
}


@pytest.mark.parametrize(("name", "content"), BESIDE_PAIRS.values(), ids=BESIDE_PAIRS)
def test_what_is_not_text_is_passed_over(read, name, content):
    found = read(name, content)
    assert found and found == PAIRS * (len(found) // len(PAIRS))


@pytest.mark.parametrize(
    ("name", "content", "example_format", "listed"),
    [
        ("a.tsv", rows("s<i>\t<en>"), TRANSLATION_PAIRS, "1: 's0'; 2: 'I like tea.'"),
        ("a.csv", rows("<en>,<de>,<de>", "en,de,nl"), TRANSLATION_PAIRS, "2 'de': 'Ich mag Tee.'; 3 'nl'"),
        ("a.tsv", rows("<en>\t<de>"), DOCUMENTS_ONLY, "1: 'I like tea.'; 2: 'Ich mag Tee.'"),
        ("a.tsv", rows("<en>\t<i>"), DOCUMENTS_OR_PROMPTS, "1: 'I like tea.'; 2: '0'"),
        (
            "a.jsonl",
            rows('{"prompt": "<en>", "chosen": "<de>", "rejected": "<en>"}'),
            DOCUMENTS_OR_PROMPTS,
            "3 'rejected'",
        ),
        (
            "a.jsonl",
            rows('{"title": "<en>", "a": "<de>", "turns": [{"say": "<de>"}]}'),
            DOCUMENTS_OR_PROMPTS,
            "3 'turns'",
        ),
    ],
    ids=["an id and a text", "three languages", "two texts", "answers or labels", "preferences", "a conversation"],
)
def test_an_unclear_table_is_refused_with_its_columns(read, name, content, example_format, listed):
    with pytest.raises(InputError, match=r"data\.columns") as refusal:
        read(name, content, example_format)
    assert listed in str(refusal.value)
    assert len(read(name, content, example_format, columns="1" if example_format == DOCUMENTS_ONLY else "1,2")) == len(
        PAIRS
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", rows('{"instruction": "Translate.", "input": "<en>", "output": "<de>"}')),
        ("a.jsonl", rows('{"output": "<de>", "input": "<en>", "instruction": "Translate."}')),
        ("a.jsonl", rows('{"instruction": "Translate.", "context": "<en>", "response": "<de>", "category": "<odd>"}')),
        ("a.csv", rows("q<i>,Translate.,<en>,<de>", "question_id,context,question,answer")),
        ("a.csv", rows("<en>,Translate.,<de>", "question,system_prompt,response")),
    ],
    ids=["input", "in another order", "context", "question", "system"],
)
@pytest.mark.parametrize("example_format", [DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS])
def test_an_instruction_and_its_input_are_the_prompt(read, name, content, example_format):
    assert read(name, content, example_format) == [[f"Translate.\n\n{en}", de] for en, de in PAIRS]


@pytest.mark.parametrize(
    "names",
    ["reply,message", "chosen,rejected", "highlights,article", "query,question", "article,source", "user,answer"],
)
@pytest.mark.parametrize("example_format", [DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS])
def test_a_named_pair_is_refused_unless_its_names_give_the_direction(read, names, example_format):
    first, second = names.split(",")
    content = rows(json.dumps({first: "<de>", second: "<en>", "db_id": "x<i>"}))
    with pytest.raises(InputError, match=rf"names do not settle.*data\.columns.*1 '{first}': 'Ich mag Tee.'"):
        read("a.jsonl", content, example_format)
    assert read("a.jsonl", content, example_format, columns=f"{second},{first}") == PAIRS


@pytest.mark.parametrize("header", [None, True])
def test_a_header_that_only_mentions_the_sides_is_refused(read, header):
    with pytest.raises(InputError, match=r"data\.columns" if header else r"data\.header"):
        read("a.csv", rows("<de>,<en>", "Target string,Source string"), header=header)


@pytest.mark.parametrize(("answer", "prompt"), [("assistant", "user"), ("bot", "human")])
def test_an_assistant_answers_its_user(read, answer, prompt):
    assert read("a.jsonl", rows(json.dumps({answer: "<de>", prompt: "<en>"})), DOCUMENTS_OR_PROMPTS) == PAIRS


@pytest.mark.parametrize("label", ["Genesis 1:<i>", "Mon Apr 0<i> 22:19:00 PDT 2009", "Jan 1<i>, 2000"])
def test_dates_and_ids_with_spaces_are_not_text(read, label):
    content = rows(f"{label}\t<en>").replace(".", "")
    for example_format in TRANSLATION_PAIRS, DOCUMENTS_OR_PROMPTS:
        with pytest.raises(InputError, match=r"data\.columns"):
            read("a.tsv", content, example_format)
    assert read("a.tsv", content, DOCUMENTS_ONLY) == [[text.rstrip(".")] for (text,) in DOCUMENTS]


def test_two_numbered_columns_are_a_pair(read):
    assert read("a.tsv", rows("Room <i>\tZimmer <i>")) == [[f"Room {i}", f"Zimmer {i}"] for i in range(6)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", rows('{"task": "<odd>", "input": "<en>", "output": "<de>"}')),
        ("a.csv", rows("<en>,<odd>,<i>,A", "question,A,B,answer")),
        ("a.csv", "task,input,output\n" + rows("one,<en>,<de>") * 50 + rows("two,<en>,<de>")),
    ],
    ids=["a task", "choices", "sorted by task"],
)
@pytest.mark.parametrize("example_format", [DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS])
def test_an_unknown_column_that_varies_beside_a_prompt_is_refused(read, name, content, example_format):
    with pytest.raises(InputError, match=r"data\.columns"):
        read(name, content, example_format)


def test_constants_and_metadata_beside_a_prompt_are_left_out(read):
    row = '{"batch": "first", "source": "<odd>", "category": "<odd>", "input": "<en>", "output": "<de>"}'
    assert read("a.jsonl", rows(row), DOCUMENTS_OR_PROMPTS) == PAIRS


@pytest.mark.parametrize("first", ["<odd>", "<i>"])
@pytest.mark.parametrize("example_format", [DOCUMENTS_OR_PROMPTS, DOCUMENTS_ONLY])
def test_a_table_named_txt_is_not_running_text(read, first, example_format):
    content = rows(f"{first}\t<en>")
    with pytest.raises(InputError, match=r"a\.txt, line 1: tabs.*data\.columns.*text:"):
        read("a.txt", content, example_format)
    assert read("a.txt", content, example_format, columns="2") == DOCUMENTS
    assert (
        texts(open_corpus("text:a.txt", example_format))
        == texts(open_corpus("a.txt", example_format, legacy=True))
        == [[content]]
    )


@pytest.mark.parametrize("content", [rows("\t<en>"), rows("\tx<i>"), rows("<en>\t<de>"), rows("<i>\t<en>") + "End\n"])
def test_running_text_may_have_tabs(read, content):
    assert read("a.txt", content, DOCUMENTS_OR_PROMPTS) == [[content]]


def test_a_refusal_says_what_is_unclear_about_one_text(read):
    with pytest.raises(InputError, match="column 3 holds text, but it is not clear whether others belong"):
        read("a.tsv", rows("<i>\teng\t<en>"), DOCUMENTS_OR_PROMPTS)


def test_a_folder_and_a_mix_of_forms_are_refused(write):
    write("mix/a.jsonl", rows('{"text": "<en>"}'))
    write("mix/_SUCCESS", "")
    assert [text for text in texts(open_corpus("mix/*", DOCUMENTS_OR_PROMPTS)) if any(text)] == DOCUMENTS
    write("mix/README.md", "My corpus.\n")
    with pytest.raises(InputError, match=r"folder.*'mix/\*'"):
        open_corpus("mix", DOCUMENTS_OR_PROMPTS)
    with pytest.raises(InputError, match=r"a\.jsonl is a table but mix/README\.md is running text"):
        open_corpus("mix/*", DOCUMENTS_OR_PROMPTS)


@pytest.mark.parametrize(
    ("train", "source", "target"),
    [
        ("train.en,train.de", "val.en.txt", "val.de.txt"),
        ("train.en,train.de", "dev.eng_Latn", "dev.deu_Latn"),
        ("train.en,train.de", "en/val.txt", "de/val.txt"),
        ("train.en,train.de", "val.de-en.en", "val.de-en.de"),
        ("en/train.txt,de/train.txt", "val_en.txt", "val_de.txt"),
        ("train.zh-Hans,train.zh-Hant", "val.zh-Hans", "val.zh-Hant"),
        ("train.src,train.tgt", "source.txt", "target.txt"),
    ],
)
def test_what_tells_aligned_files_apart_binds_their_direction(write, train, source, target):
    for name, template in zip([*train.split(","), source, target], ["<en>", "<de>"] * 2, strict=True):
        write(name, rows(template))
    trained = open_corpus(train, TRANSLATION_PAIRS)
    assert texts(open_validation(f"{source},{target}", trained)) == PAIRS
    with pytest.raises(InputError, match="trained on") as refusal:
        open_validation(f"{target},{source}", trained)
    advised = str(refusal.value).rpartition("--columns ")[2]
    assert texts(open_corpus(f"{target},{source}", TRANSLATION_PAIRS, advised, trained_on=trained.columns)) == BACKWARDS


def test_a_prompt_is_joined_from_the_parts_that_a_row_has(read):
    content = '{"a": "Add.", "c": "0"}\n{"a": "Add.", "b": "", "c": "0"}\n{"a": "Add.", "b": "1 2", "c": "3"}\n'
    assert read("a.jsonl", content, DOCUMENTS_OR_PROMPTS, columns="a+b,c") == [
        ["Add.", "0"],
        ["Add.", "0"],
        ["Add.\n\n1 2", "3"],
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", rows('{"content": "<en>", "lang": "Python", "repo": "user/project<i>"}')),
        ("a.jsonl", rows('{"url": "http://a.example/<i>", "title": "<de>", "body": "<en>"}')),
        ("a.csv", rows("<odd>,<en>", "label,sentence")),
        ("a.csv", rows("<en>,<odd>", "review,sentiment")),
        ("a.csv", rows("<i>,<en>", "id,tweet")),
        ("a.csv", rows("<odd>,<en>,", "label,sentence,")),
    ],
    ids=["content", "body", "label", "sentiment", "numbered", "an empty column"],
)
@pytest.mark.parametrize("example_format", [DOCUMENTS_OR_PROMPTS, DOCUMENTS_ONLY])
def test_a_language_model_gets_the_text_field(read, name, content, example_format):
    assert read(name, content, example_format) == DOCUMENTS


def test_a_decoder_must_be_told_whether_an_unnamed_number_belongs_to_its_text(read):
    content = rows("<i>\t<en>")
    assert read("a.tsv", content, DOCUMENTS_ONLY) == DOCUMENTS
    with pytest.raises(InputError, match=r"data\.columns.*1: '0'; 2: 'I like tea\.'"):
        read("a.tsv", content, DOCUMENTS_OR_PROMPTS)
    assert read("a.tsv", content, DOCUMENTS_OR_PROMPTS, columns="2") == DOCUMENTS


def test_a_text_field_that_holds_the_answer_is_the_document(read):
    whole = rows('{"instruction": "<en>", "input": "", "output": "<de>", "text": "<en> <de>"}')
    assert read("a.jsonl", whole, DOCUMENTS_OR_PROMPTS) == [[f"{en} {de}"] for en, de in PAIRS]
    with pytest.raises(InputError, match=r"data\.columns"):
        read("a.jsonl", rows('{"instruction": "Do <i>.", "text": "<en>", "output": "<de>"}'), DOCUMENTS_OR_PROMPTS)


PLAIN_ROW = '{"instruction": "Greet.", "output": "Hi."}\n'
ROW_WITH_INPUT = '{"instruction": "Add.", "input": "1 2", "output": "3"}\n'


@pytest.mark.parametrize("columns", ["", "instruction+input,output"])
def test_a_part_of_the_prompt_may_first_appear_in_any_row(read, columns):
    found = read("a.jsonl", PLAIN_ROW * 1000 + ROW_WITH_INPUT, DOCUMENTS_OR_PROMPTS, columns=columns)
    assert found == [["Greet.", "Hi."]] * 1000 + [["Add.\n\n1 2", "3"]]


@pytest.mark.parametrize(("columns", "prompt"), [("", "Add.\n\n1 2"), ("instruction,output", "Add.")])
def test_a_part_of_the_prompt_may_first_appear_in_a_later_file(write, columns, prompt):
    trained = open_corpus(write("1.jsonl", PLAIN_ROW), DOCUMENTS_OR_PROMPTS, columns)
    later = write("2.jsonl", ROW_WITH_INPUT)
    assert texts(open_corpus("*.jsonl", DOCUMENTS_OR_PROMPTS, columns)) == [["Greet.", "Hi."], [prompt, "3"]]
    assert texts(open_validation(later, trained)) == [[prompt, "3"]]
    assert texts(open_corpus(later, DOCUMENTS_OR_PROMPTS, trained_on=trained.columns)) == [[prompt, "3"]]


@pytest.mark.parametrize("second", [rows("<de>,<en>", "de,en"), rows("<de>,<i>,<en>", "German,id,English")])
@pytest.mark.parametrize("columns", ["", "1,2", "en,de"])
def test_the_first_header_binds_the_other_shards(write, second, columns):
    write("1.csv", rows("<en>,<de>", "en,de"))
    write("2.csv", second)
    assert texts(open_corpus("*.csv", TRANSLATION_PAIRS, columns)) == PAIRS * 2


@pytest.mark.parametrize(
    ("first", "columns", "numbers"),
    [(rows("<en>,<de>", "en,de"), "en,de", ""), (rows("<de>,<en>", "target,source"), "", "2,1")],
    ids=["by name", "backwards"],
)
def test_a_shard_with_no_header_is_read_as_the_first_or_refused(write, first, columns, numbers):
    write("1.csv", first)
    write("2.csv", first.partition("\n")[2])
    with pytest.raises(InputError, match=r"2\.csv.*data\.columns"):
        open_corpus("*.csv", TRANSLATION_PAIRS, columns)
    for settled in numbers, numbers or "1,2":
        assert texts(open_corpus("*.csv", TRANSLATION_PAIRS, settled)) == PAIRS * 2


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("en,de", "en,fr", "not the columns .*, en,de"),
        ("en,de", "source,target", "the first file's columns, en,de"),
        ("Quelle,Ziel", "Ziel,Quelle", r"data\.header"),
    ],
)
def test_a_shard_with_another_header_is_refused(write, first, second, message):
    write("1.csv", rows("<en>,<de>", first))
    write("2.csv", rows("<de>,<en>", second))
    with pytest.raises(InputError, match=rf"2\.csv.*{message}"):
        open_corpus("*.csv", TRANSLATION_PAIRS)


def test_a_shard_may_hold_only_its_header(write):
    write("1.csv", "en,de\n")
    write("2.csv", rows("<en>,<de>", "en,de"))
    assert texts(open_corpus("*.csv", TRANSLATION_PAIRS)) == PAIRS


def test_headers_that_cat_left_are_no_examples(read):
    assert read("a.csv", rows("<en>,<de>", "en,de") * 2) == PAIRS * 2
    with pytest.raises(InputError, match="line 8: a second header"):
        read("a.csv", rows("<en>,<de>", "en,de") + rows("<de>,<en>", "de,en"))


@pytest.mark.parametrize("train", ["train.csv", "train.en,train.de"])
def test_validation_and_evaluation_keep_the_direction_of_training(write, train):
    write("train.csv", rows("<en>,<de>", "en,de"))
    write("train.en", rows("<en>"))
    write("train.de", rows("<de>"))
    trained = open_corpus(train, TRANSLATION_PAIRS, header=train.endswith(".csv"))
    for name in (
        write("named.csv", rows("<de>,<en>", "de,en")),
        write("named.jsonl", rows('{"German": "<de>", "English": "<en>"}')),
        write("plain.tsv", rows("<en>\t<de>")),
        write("codes.tsv", rows("eng\tdeu\t<en>\t<de>")),
        write("roles.csv", rows("<en>,<de>", "source,target")),
        "train.en,train.de",
    ):
        assert texts(open_validation(name, trained)) == PAIRS
        assert texts(open_corpus(name, TRANSLATION_PAIRS, trained_on=trained.columns)) == PAIRS
    for name in "train.de,train.en", write("french.csv", rows("<de>,<en>", "fr,en")):
        with pytest.raises(InputError, match="trained on"):
            open_validation(name, trained)
    assert texts(open_corpus("named.csv", TRANSLATION_PAIRS, "de,en", trained_on=trained.columns)) == BACKWARDS


@pytest.mark.slow
def test_a_run_stores_its_columns_for_validation_and_evaluate(write, command):
    write("train.csv", rows("s<i>,<en>,<de>", "id,en,de"))
    write("named.csv", rows("<de>,<en>", "de,en"))
    write("plain.tsv", rows("<en>\t<de>"))
    settings = {"data_train": "train.csv", "data_val": "named.csv", "train_steps": 1, "train_bleu_sentences": 0}
    assert command(*train_arguments("", "run", **settings))[0] == 0
    named, plain = (json.loads(command("evaluate", "run", name, "--json")[1]) for name in ("named.csv", "plain.tsv"))
    assert named == plain
    assert math.exp(metrics("run", "val_loss")[-1][1]) == pytest.approx(plain["perplexity"], rel=1e-4)


def test_columns_by_number_serve_for_files_with_and_without_the_header(write):
    trained = open_corpus(write("train.csv", rows("<en>,<de>", "en,de")), TRANSLATION_PAIRS, "2,1")
    for name in write("plain.csv", rows("<en>,<de>")), write("named.csv", rows("<de>,<en>", "de,en")):
        assert texts(open_corpus(name, TRANSLATION_PAIRS, trained_on=trained.columns)) == BACKWARDS


JSON_ROWS = [{"text": text, "url": "http://a.example"} for (text,) in DOCUMENTS]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in JSON_ROWS)
JSON_FORMS = {
    "a.json": JSON_LINES,
    "c4-train.00000-of-01024.json.gz": gzip.compress(JSON_LINES.encode(), mtime=0),
    "a.ndjson": JSON_LINES,
    "part-00000": JSON_LINES,
    "array.json": json.dumps(JSON_ROWS),
    "array.jsonl": json.dumps(JSON_ROWS),
    "indented.json": "\ufeff" + json.dumps(JSON_ROWS, indent=2),
    "strings.json": json.dumps([text for (text,) in DOCUMENTS]),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in JSON_ROWS),
}


@pytest.mark.parametrize("name", JSON_FORMS)
def test_json_is_rows_under_any_name(read, name):
    assert read(name, JSON_FORMS[name], DOCUMENTS_OR_PROMPTS) == DOCUMENTS


def test_a_json_array_is_read_a_row_at_a_time(write, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)
    corpus = open_corpus(
        write("a.json", json.dumps([{"text": f"{i} " + "ü" * 99} for i in range(2000)])), DOCUMENTS_OR_PROMPTS
    )
    tracemalloc.start()
    in_order = [example.texts[0] == f"{i} " + "ü" * 99 for i, example in enumerate(corpus.read())]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert in_order == [True] * 2000
    assert peak < corpus.location.files[0].stat().st_size / 4


def test_a_json_array_that_is_cut_short_is_refused(read):
    with pytest.raises(InputError, match=r"a\.json, line 25: not valid JSON"):
        read("a.json", json.dumps(JSON_ROWS, indent=2).removesuffix("\n]"), DOCUMENTS_OR_PROMPTS)


def test_markup_is_refused_unless_it_is_asked_for_as_text(write):
    markup = '<srcset setid="news">\n<seg id="1">Hello.</seg>\n</srcset>\n'
    for name in (
        write("a.sgm", markup),
        write("a.en", markup),
        write("a.csv", "```csv\ntext\nHi.\n```\n"),
        "a.sgm,a.sgm",
    ):
        with pytest.raises(InputError, match=r"markup.*text:"):
            open_corpus(name, DOCUMENTS_OR_PROMPTS)
    assert texts(open_corpus("text:a.sgm", DOCUMENTS_OR_PROMPTS)) == [[markup]]


@pytest.mark.parametrize("top", ["text\n", "sep=,\ntext\n", ""])
def test_the_rows_of_one_column_stay_as_they_are(read, top):
    cells = ["int a = 1;", "    return a;", "He came; he saw.", "Yes, he did.", "No."]
    assert read("a.csv", top + "\n".join(cells) + '\n"a ""b"",\nc"\n', DOCUMENTS_OR_PROMPTS) == [
        [cell] for cell in [*cells, 'a "b",\nc']
    ]


def test_unquoted_commas_after_an_id_do_not_make_one_column(read):
    with pytest.raises(InputError, match="line 2: 3 column"):
        read("a.csv", "1,Yes.\n2,Yes, sir.\n3,Yes, yes, sir.\n", DOCUMENTS_ONLY)


def test_a_header_of_one_name_settles_the_delimiter(read):
    assert read("a.csv", "text\nint a = 1;\n", DOCUMENTS_OR_PROMPTS) == [["int a = 1;"]]
    assert read("a.csv", "text\nHe came; he saw.\nA; b.\n", DOCUMENTS_OR_PROMPTS) == [["He came; he saw."], ["A; b."]]


@pytest.mark.parametrize("example_format", [TRANSLATION_PAIRS, DOCUMENTS_OR_PROMPTS])
@pytest.mark.parametrize("lines_of_code", [2, 5])
def test_the_lines_of_a_quoted_cell_do_not_outvote_the_header(read, example_format, lines_of_code):
    code = "\n".join(["x = 1; y = 2"] * lines_of_code)
    assert read("a.csv", f'prompt,answer\nWrite it.,"{code}"\n', example_format) == [["Write it.", code]]


def test_spaces_after_a_comma_are_text_unless_the_file_pads_its_cells(read):
    assert read("a.csv", "prompt,answer\ndef f():,    pass\n", DOCUMENTS_OR_PROMPTS) == [["def f():", "    pass"]]
    assert read("a.csv", "Title,\nprompt, answer\nOne?, Two.\n", DOCUMENTS_OR_PROMPTS) == [["One?", "Two."]]
    assert read("a.csv", "prompt, answer\nOne?, Two.\n", DOCUMENTS_OR_PROMPTS) == [["One?", "Two."]]
    assert read("a.csv", 'prompt,answer\nOne?, "Two, three."\n', DOCUMENTS_OR_PROMPTS) == [["One?", "Two, three."]]


def test_a_tsv_may_quote_its_line_breaks(read):
    assert read("a.tsv", 'text\tlabel\n"One.\nTwo."\t1\nThree.\t0\n', DOCUMENTS_ONLY) == [["One.\nTwo."], ["Three."]]
    assert read("a.tsv", '1\t"A.\nB."\tC.\n2\t"D.\nE."\tF.\n') == [["A.\nB.", "C."], ["D.\nE.", "F."]]


@pytest.mark.parametrize(
    ("first", "is_assumed", "advice"), [("it\tes", True, "header=false"), ("inglés\talemán", False, "header=true")]
)
def test_the_header_setting_settles_the_first_row_and_the_log_says_what_was_assumed(
    read, log, first, is_assumed, advice
):
    content = rows("<en>\t<de>", first)
    with_first = [first.split("\t"), *PAIRS]
    assert read("a.tsv", content, header=True) == PAIRS
    assert read("a.tsv", content, header=False) == with_first
    assert "assum" not in log()
    assert read("a.tsv", content) == (PAIRS if is_assumed else with_first)
    assert "Assuming" in log() and f"data.{advice}" in log()


@pytest.mark.parametrize("first", ["Hi\tHallo", "no\tnein", "No.\tNo.", "1990\t1990"])
def test_a_short_first_pair_is_no_header(read, first):
    assert read("a.tsv", rows("<en>\t<de>", first)) == [first.split("\t"), *PAIRS]


@pytest.mark.parametrize("first", ["en\tgsw", "English\tSwahili", "key\tSchlüssel"])
def test_a_first_row_with_one_well_known_name_is_refused_until_the_header_is_set(read, first):
    content = rows("<en>\t<de>", first)
    with pytest.raises(InputError, match=r"line 1: .* may be a title, a header or an example.*data\.header"):
        read("a.tsv", content)
    assert read("a.tsv", content, header=True) == PAIRS
    assert read("a.tsv", content, header=False) == [first.split("\t"), *PAIRS]


@pytest.mark.parametrize(
    ("content", "example_format", "setting"),
    [
        (rows("<i>,<en>,<de>", "Nr,Quelle,Ziel"), TRANSLATION_PAIRS, {"header": True}),
        ("Sentences,\n,\n" + rows("<en>,<de>"), TRANSLATION_PAIRS, {"header": False}),
        ("Sentences\n" + rows("<en>,<de>", "Quelle,Ziel"), TRANSLATION_PAIRS, {"header": True}),
        ("Sentences, 2024\n\n" + rows("<en>,<de>", "en,de"), TRANSLATION_PAIRS, {"columns": "en,de"}),
        ("Export\n\n" + rows("<en>", "text"), DOCUMENTS_OR_PROMPTS, {"columns": "text"}),
    ],
    ids=["unknown names", "a title alone", "a title and unknown names", "a title with a comma", "one column"],
)
def test_an_unclear_top_is_refused_with_the_setting_that_settles_it(read, content, example_format, setting):
    with pytest.raises(InputError, match=rf"may be a .*data\.{next(iter(setting))}"):
        read("a.csv", content, example_format)
    assert read("a.csv", content, example_format, **setting) == (
        DOCUMENTS if example_format == DOCUMENTS_OR_PROMPTS else PAIRS
    )


def test_a_first_pair_stays_when_there_is_said_to_be_no_header(read):
    assert read("a.tsv", "it\tes\nHi.\tHallo.\n", header=False) == [["it", "es"], ["Hi.", "Hallo."]]
    assert read("a.tsv", rows("<en>\t<de>", "Hi.\t"), header=False) == [["Hi.", ""], *PAIRS]


def test_a_word_list_may_hold_names_of_columns(read):
    pairs = [["cat", "Katze"], ["dog", "Hund"], ["it", "es"], ["house", "Haus"], ["name", "Name"]]
    assert read("a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs)) == pairs


def test_a_broken_quotation_in_one_column_is_named(read):
    with pytest.raises(InputError, match=r"line 2: a broken row \(the end of the line expected"):
        read("a.csv", 'text\n"Go" he said.\n', DOCUMENTS_OR_PROMPTS)


def test_settings_that_do_not_apply_are_refused(read):
    with pytest.raises(InputError, match=r"data\.header"):
        read("a.jsonl", JSON_LINES, DOCUMENTS_OR_PROMPTS, header=True)
    with pytest.raises(InputError, match=r"data\.columns"):
        read("a.txt", "Once upon a time.\n", DOCUMENTS_OR_PROMPTS, columns="text")
    with pytest.raises(InputError, match=r"data\.encoding"):
        open_corpus("demo:val", DOCUMENTS_OR_PROMPTS, encoding="utf-16")


def test_the_log_says_that_two_books_are_prompts_and_answers(write, log):
    open_corpus(f"{write('book1.txt', rows('<en>'))},{write('book2.txt', rows('<de>'))}", DOCUMENTS_OR_PROMPTS)
    assert "Line n of the first is the prompt, and line n of the second its answer" in log()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "Hello.\tHallo.\rThanks.\tDanke.\r\n"),
        ("a.csv", "en,de\rHello.,Hallo.\rThanks.,Danke.\n"),
        ("a.tsv", rows("<en>\t<de>") + "Hello.\tHallo.\rThanks.\tDanke.\r\n"),
    ],
)
def test_rows_that_a_lone_cr_divides_are_refused(read, name, content):
    with pytest.raises(InputError, match=r"line 1: rows end in CR alone|line 7: 3 column"):
        read(name, content)


def test_a_manythings_file_is_read_as_it_comes(read):
    pairs = [["Hi.", "嗨。"], ["Hi.", "你好。"], ["Run.", "你用跑的。"], ["Wait!", "等等！"], ["Wait!", "等一下！"]]
    assert read("cmn.txt", "".join(f"{a}\t{b}\t{CREDITS.format(i=i)}\n" for i, (a, b) in enumerate(pairs))) == pairs


@pytest.mark.parametrize("folder", ["my data, v2", "thesis [2027]"])
def test_a_folder_may_have_any_name(write, folder, monkeypatch, tmp_path):
    write(f"{folder}/a.tsv", rows("<en>\t<de>"))
    for number in 1, 2:
        write(f"{folder}/d{number}.en", rows("<en>") * number)
        write(f"{folder}/d{number}.ja", rows("<de>") * number)
    assert texts(open_corpus(f"{folder}/*.tsv", TRANSLATION_PAIRS)) == PAIRS
    assert texts(open_corpus(f"{folder}/d1.en,{folder}/d1.ja", TRANSLATION_PAIRS)) == PAIRS
    monkeypatch.chdir(folder)
    corpus = open_corpus("d*.en,d[12].ja", TRANSLATION_PAIRS)
    assert texts(corpus) == PAIRS * 3
    fingerprint = corpus.fingerprint
    monkeypatch.chdir(tmp_path)
    assert open_corpus(corpus.absolute_name, TRANSLATION_PAIRS).fingerprint == fingerprint


def test_aligned_patterns_must_pair_up_by_name(write):
    for name in "d1.en", "d2.en", "d1.ja", "d3.ja":
        write(name, rows("<en>"))
    with pytest.raises(InputError, match="do not pair up"):
        open_corpus("d*.en,d*.ja", TRANSLATION_PAIRS)


@pytest.mark.parametrize("encoding", ["utf-16", "shift_jis"])
def test_another_encoding_is_read_once_it_is_named(read, encoding, monkeypatch):
    content = "en\tja\r\nTea.\tお茶。\r\nA table.\t表。\r\n".encode(encoding)
    with pytest.raises(InputError, match=r"not UTF-8.*data\.encoding or --encoding"):
        read("excel.txt", content)
    assert read("excel.txt", content, encoding=encoding) == [["Tea.", "お茶。"], ["A table.", "表。"]]
    monkeypatch.setattr(lines, "BLOCK_BYTES", 3)  # so that blocks end inside characters
    assert read("excel.tsv", content, encoding=encoding) == [["Tea.", "お茶。"], ["A table.", "表。"]]
    with pytest.raises(InputError, match=f"line 4: byte .* is not {encoding.upper()}"):
        read("excel.tsv", content + b"\x81", encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-9", "base64", ""])
def test_an_unknown_encoding_is_refused(read, encoding):
    with pytest.raises(InputError, match="not a text encoding"):
        read("a.tsv", rows("<en>\t<de>"), encoding=encoding)


def test_the_fingerprint_follows_what_is_read(write):
    write("a.csv", rows("<en>,<de>", "en,de"))

    def fingerprint(**options):
        return open_corpus("a.csv", TRANSLATION_PAIRS, **options).fingerprint

    assert fingerprint() == fingerprint(columns="en,de", header=True, encoding="UTF8")
    others = fingerprint(columns="de,en"), fingerprint(header=False), fingerprint(encoding="cp1252")
    assert len({fingerprint(), *others}) == 4


PHRASES = st.text(st.sampled_from("ab ü好,;|\t\n\"'\\\u2028\u0085#1"), max_size=8)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    phrases=st.lists(st.tuples(PHRASES, PHRASES), min_size=1, max_size=6),
    extras=st.lists(st.sampled_from(["id", "score", "url", "lang"]), unique=True),
    form=st.sampled_from([",", ";", "\t", "jsonl", "json"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
    data=st.data(),
)
def test_what_the_standard_library_writes_is_read_back(
    tmp_path_factory, phrases, extras, form, line_end, encoding, data
):
    pairs = [[f"Say {a} {i}.", f"Sag {b} {i}."] for i, (a, b) in enumerate(phrases)]
    names = data.draw(st.permutations(["source", "target", *extras]))
    records = []
    for i, (source, target) in enumerate(pairs):
        fields = {"id": f"s{i}", "score": i / 3, "url": f"http://a.example/{i}", "lang": "de"}
        records.append({name: (fields | {"source": source, "target": target})[name] for name in names})
    path = tmp_path_factory.getbasetemp() / f"written.{form if form.isalpha() else 'csv'}"
    with path.open("w", encoding=encoding, newline="") as file:
        if form == "json":
            json.dump(records, file, ensure_ascii=False, indent=data.draw(st.sampled_from([None, 1])))
        elif form == "jsonl":
            file.writelines(json.dumps(record, ensure_ascii=False) + line_end for record in records)
        else:
            writer = csv.DictWriter(file, names, delimiter=form, lineterminator=line_end)
            writer.writeheader()
            writer.writerows(records)
    assert texts(open_corpus(str(path), TRANSLATION_PAIRS, encoding=encoding)) == pairs
