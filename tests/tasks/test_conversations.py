"""Fine-tuning on conversations: the forms of a row, what is scored, and whole runs."""

import csv
import io
import json
import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.support import MICRO, ROOT, assert_refused, metrics
from transformer_jax import files
from transformer_jax.data import packing
from transformer_jax.data.conversations import as_pair
from transformer_jax.data.corpus import Corpus, Example, open_corpus, open_validation
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS, TRANSLATION_PAIRS
from transformer_jax.data.tables import SAMPLE_ROWS
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import InputError
from transformer_jax.storage.model_io import load_model
from transformer_jax.tasks import Conversations
from transformer_jax.tokenizers.chat import chat_format

# The test model has a token for each character, and its two markers are single characters too.
CHARACTERS = "§«»\n .?abcdefghijklmnopqrstuvwxyz"
TEMPLATE = (
    "{% for message in messages %}«{{ message.role }}\n{{ message.content }}»\n{% endfor %}"
    "{% if add_generation_prompt %}«assistant\n{% endif %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(*rows):
    csv.writer(out := io.StringIO()).writerows(rows)
    return out.getvalue()


def opened(path, content, **options):
    path.write_text(content, encoding="utf-8")
    return open_corpus(str(path), DOCUMENTS_OR_PROMPTS, **options)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = shutil.copytree(ROOT / "tests" / "golden" / "llama-tied", tmp_path_factory.mktemp("chat") / "model")
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(CHARACTERS)}, []))
    pipeline.add_special_tokens(list("§«»"))
    pipeline.decoder = tokenizers.decoders.Fuse()
    pipeline.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "§", "chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def task(chat_model):
    return Conversations(tokenizer=load_model(chat_model).tokenizer, max_length=200, vocab_size=96)


def segments(data):
    """Each conversation's text, with a `_` for each character that is not scored beside it."""
    batch = data.batch(np.arange(len(data)))
    found = []
    for tokens, ids, labels, weights in zip(*batch.inputs.values(), batch.labels, batch.weights, strict=True):
        assert not weights[ids == 0].any()
        for number in range(1, ids.max() + 1):
            own = ids == number
            assert tokens[own][1:].tolist() == labels[own][:-1].tolist()
            text = "".join(CHARACTERS[token] for token in [tokens[own][0], *labels[own]])
            found.append((text, "".join(c if w else "_" for c, w in zip(text, [0, *weights[own]], strict=True))))
    return sorted(found)


WORDS = st.text("abc .", min_size=1, max_size=8).filter(str.strip)


@given(st.lists(st.lists(WORDS, min_size=2, max_size=7), min_size=1, max_size=12))
def test_each_reply_and_its_end_are_scored_and_nothing_else(task, conversations):
    examples = [Example(as_pair(turns(*texts)), "chats", 1, messages=turns(*texts)) for texts in conversations]
    expected = []
    for texts in conversations:
        exchanges = list(zip(texts[::2], texts[1::2], strict=False))  # a last question has nothing to teach
        given_and_written = [(f"«user\n{question}»\n«assistant\n", f"{reply}»") for question, reply in exchanges]
        text = "\n".join(context + reply for context, reply in given_and_written)
        expected.append((text, "_".join("_" * len(context) + reply for context, reply in given_and_written)))
    assert segments(task.evaluation_data(Corpus("chats", lambda: iter(examples)))) == sorted(expected)


def test_a_reply_follows_the_prompt_that_chat_gives(task):
    messages = turns("a marker » in text", "yes.", "and?", "no.")
    [encoded] = task.encode([Example(as_pair(messages), "chats", 1, messages=messages)])
    [(_, second_reply)] = encoded.gaps
    assert encoded.context == chat_format(task.tokenizer).prompt(messages[:1])
    assert encoded.context + encoded.target[:second_reply] == chat_format(task.tokenizer).prompt(messages[:3])


def test_blank_replies_and_those_of_weight_zero_are_passed_over(task, tmp_path):
    messages = turns("a", "b", "c", " ", "e", "f")
    messages[1]["weight"] = 0
    [(_, scored)] = segments(task.evaluation_data(opened(tmp_path / "a.jsonl", json_lines({"messages": messages}))))
    assert scored.strip("_") == "f»"


def test_conversations_that_cannot_be_used_are_counted(task, tmp_path, caplog):
    rows = [turns("a", "b"), turns("c", "d"), turns("e", "f"), turns("g", "h"), turns("a"), [], turns("a", "b" * 30)]
    corpus = opened(tmp_path / "a.jsonl", json_lines(*({"messages": row} for row in rows)))
    summary = task.training_data(corpus, 40, TokenCache(files.absolute(tmp_path / "cache"))).summary
    assert task.describe(summary) == "4 conversations, 88 tokens of which 8 are the assistant's"
    assert task.describe_losses(summary, 40) == "Dropped 2 with no assistant turn and 1 too long (over 40 tokens)."
    assert len(list(task.usable_held_out(corpus, 40).read())) == 4
    with caplog.at_level(logging.WARNING):
        assert len(task.evaluation_data(corpus).store.lengths) == 5
    assert "2 with no assistant turn" in caplog.text


@given(st.integers(0, 2**16), st.sampled_from([20, 100, 300]))
def test_rows_are_full_and_little_longer_than_the_longest_conversation(seed, longest):
    sizes = np.random.default_rng(seed).integers(longest // 8, longest + 1, 1000, np.int32)
    packed = packing.pack_whole(sizes, np.zeros_like(sizes), packing.tight_row_length(sizes), 0)
    assert sorted(packed.example) == list(range(1000))
    assert sizes.sum() / ((len(packed.row_starts) - 1) * packed.row_length) > 0.95
    assert packed.row_length <= 1.25 * longest + 16


CHAT = [{"role": "system", "content": "be brief"}, *turns("hi", "hello")]
SHARE_GPT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]
IN_PARTS = [
    {"Role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}], "name": None} for m in CHAT
]
FORMS = {
    "openai.jsonl": json_lines({"messages": CHAT}, {"messages": CHAT}),
    "array.json": json.dumps([{"id": 1, "messages": CHAT}, {"id": 2, "messages": CHAT}], indent=2),
    "repeated.jsonl": json_lines({"prompt": "hi", "text": "all of it", "system": "be brief", "messages": CHAT}) * 2,
    "sharegpt.json": json.dumps([{"system": "be brief", "conversations": SHARE_GPT}] * 2),
    "bare.jsonl": json_lines(CHAT, CHAT),
    "bare.json": json.dumps([CHAT, CHAT], indent=1),
    "parts.jsonl": json_lines({"messages": IN_PARTS, "tools": None}) * 2,
    "string.jsonl": json_lines({"messages": json.dumps(CHAT)}) * 2,
    "completion.jsonl": json_lines({"prompt": CHAT[:2], "completion": CHAT[2:]}) * 2,
    "other_name.jsonl": json_lines({"id": 1, "dialogue": CHAT}) * 2,
    "other_name_and_system.jsonl": json_lines({"system": "be brief", "dialogue": CHAT[1:]}) * 2,
    "camel_case.jsonl": json_lines({"systemPrompt": "be brief", "messages": CHAT[1:]}) * 2,
    "system_message.jsonl": json_lines({"system_message": "be brief", "messages": CHAT[1:]}) * 2,
    "with_answer.jsonl": json_lines({"messages": CHAT, "answer": "hello"}) * 2,
    "alone.csv": as_csv(["messages"], [json.dumps(CHAT)], [json.dumps(CHAT)]),
    "numbered.csv": as_csv(["id", "conversations"], [1, json.dumps(CHAT)], [2, json.dumps(CHAT)]),
}


@pytest.mark.parametrize("name", FORMS)
def test_conversations_are_read_as_people_save_them(tmp_path, name):
    corpus = opened(tmp_path / name, FORMS[name])
    again = open_corpus(corpus.name, DOCUMENTS_OR_PROMPTS, stored=json.loads(json.dumps(corpus.stored_layout())))
    as_validation = open_validation(corpus.name, opened(tmp_path / "train.jsonl", FORMS["openai.jsonl"]))
    for each in corpus, again, as_validation:
        assert [example.messages for example in each.read()] == [CHAT, CHAT]


def test_a_system_prompt_may_first_appear_in_any_row(tmp_path):
    rows = json_lines({"messages": CHAT[1:]}) * SAMPLE_ROWS + json_lines({"system": "be brief", "messages": CHAT[1:]})
    *_, before, last = opened(tmp_path / "a.jsonl", rows).read()
    assert (before.messages, last.messages) == (CHAT[1:], CHAT)


@pytest.mark.parametrize("text", ['[{"from": "Paris", "to": "Rome"}]', '[{"role": "cook"}]', json.dumps(CHAT)])
def test_json_among_documents_or_as_an_answer_stays_text(tmp_path, text):
    documents = opened(tmp_path / "a.jsonl", json_lines({"text": text}, {"text": "One."}, {"text": "Two."}))
    pairs = opened(tmp_path / "b.jsonl", json_lines({"prompt": "List them.", "completion": text}) * 2)
    assert next(documents.read()).texts == [text]
    assert next(pairs.read()).texts == ["List them.", text]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", json_lines({"messages": turns("a", "b", "c"), "response": "d"}), "reply seems to be in 'response'"),
        ("a.jsonl", json_lines({"messages": turns("a", "b", "c"), "response": CHAT[-1]}), "reply seems to be in"),
        ("a.jsonl", json_lines({"instructions": "be brief", "messages": CHAT[1:]}), "may be a system prompt"),
        ("a.csv", as_csv(["messages", "tools"], [json.dumps(CHAT), '[{"name": "add"}]']), "line 2: a list of 'tools'"),
    ],
)
def test_a_part_of_a_conversation_that_would_be_lost_is_refused(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        list(opened(tmp_path / name, content).read())


def test_fine_tuning_asks_for_its_base_before_it_reads_the_corpus(command, tmp_path):
    arguments = "--workdir", tmp_path / "run", "--config.data.train=missing.jsonl"
    assert_refused(command("train", "--config", "finetune", *arguments), "needs a trained model", "train.init_from")


def test_a_translator_says_what_conversations_need(tmp_path):
    (tmp_path / "a.jsonl").write_text(FORMS["openai.jsonl"])
    with pytest.raises(InputError, match=r"holds conversations.*train\.init_from"):
        open_corpus(str(tmp_path / "a.jsonl"), TRANSLATION_PAIRS)


def test_columns_choose_between_conversations_or_a_text(tmp_path):
    row = json_lines({"chosen": CHAT, "rejected": turns("hi", "go"), "text": "plain"})
    assert next(opened(tmp_path / "a.jsonl", row, columns="chosen").read()).messages == CHAT
    assert not opened(tmp_path / "a.jsonl", row, columns="text").holds_conversations


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "hi"}, "'messages' is missing"),
        ({"messages": 7}, "not a list"),
        ({"messages": str(CHAT)}, "not a list in JSON"),
        ({"messages": ["hi"]}, "message 1 must be like"),
        ({"messages": [CHAT[1], {"role": "asistant", "content": "a"}]}, "message 2 has the role 'asistant'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "message 1 has no 'content'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
        ({"messages": turns("\ud800", "a")}, "surrogate"),
        ({"messages": CHAT, "tools": [{"name": "add"}]}, "'tools' is not supported"),
        ({"messages": [CHAT[1], {"role": "assistant", "tool_calls": [{"name": "add"}]}]}, "leave out"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(task, tmp_path, row, cause):
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{cause}"):
        task.evaluation_data(opened(tmp_path / "chats.jsonl", json_lines({"messages": CHAT}, row)))


def test_single_messages_and_mixed_shards_are_refused(tmp_path):
    with pytest.raises(InputError, match="each row is one message"):
        opened(tmp_path / "one.json", json.dumps(CHAT, indent=1))
    (tmp_path / "a.jsonl").write_text(FORMS["openai.jsonl"])
    (tmp_path / "b.jsonl").write_text(json_lines({"prompt": "hi", "answer": "hello"}))
    with pytest.raises(InputError, match="cannot mix conversations"):
        open_corpus(f"{tmp_path}/*.jsonl", DOCUMENTS_OR_PROMPTS)


@pytest.mark.parametrize("model", ["model.kind=decoder", f"train.init_from={ROOT}/tests/golden/llama-tied"])
def test_a_model_with_no_template_is_told_what_to_do(command, tmp_path, model):
    (tmp_path / "a.jsonl").write_text(FORMS["openai.jsonl"])
    arguments = "--workdir", tmp_path / "run", f"--config.data.train={tmp_path}/a.jsonl", f"--config.{model}"
    result = command("train", "--config", MICRO if "kind" in model else "finetune", *arguments)
    assert_refused(result, "no chat template", "-Instruct", "chat_template.jinja")


@pytest.mark.slow
def test_a_run_learns_from_conversations_mixed_with_documents(command, chat_model, tmp_path):
    words = [a + b for a in "abcdefgh" for b in "ijklmnop"]
    (tmp_path / "chats.jsonl").write_text(json_lines(*({"messages": turns(word, "yes.")} for word in words)))
    (tmp_path / "book.txt").write_text("the cat sat on the mat.\n" * 50)
    corpora = json.dumps(
        [{"corpus": str(path), "name": path.stem} for path in map(tmp_path.joinpath, ["book.txt", "chats.jsonl"])]
    )
    settings = {"train.init_from": chat_model, "data.train": corpora, "data.val": corpora, "train.steps": 40}
    settings |= {"optimizer.learning_rate": 0.03, "train.batch_tokens": 512}
    options = [f"--config.{key}={value}" for key, value in settings.items()]
    status, _, err = command("train", "--config", "finetune", "--workdir", tmp_path / "run", *options)
    assert status == 0, err
    for name in "book", "chats":
        (_, before), (_, after) = metrics(tmp_path / "run", f"val_loss/{name}")
        assert after < before / 4


@pytest.mark.slow
def test_a_run_learns_its_replies_resumes_and_exports(command, chat_model, tmp_path):
    words = [a + b for a in "abcdefgh" for b in "ijklmnop"]
    rows = [{"messages": turns(word, "yes.", *["more?", "yes."] * (index % 2))} for index, word in enumerate(words)]
    (tmp_path / "chats.jsonl").write_text(json_lines(*rows))

    def train(name, steps):
        settings = f"train.init_from={chat_model} data.train={tmp_path}/chats.jsonl data.val=0.1 train.steps={steps}"
        settings += (
            " optimizer.learning_rate=0.03 optimizer.schedule=constant optimizer.warmup=1 train.batch_tokens=512"
        )
        options = [f"--config.{setting}" for setting in settings.split()]
        status, _, err = command("train", "--config", "finetune", "--workdir", tmp_path / name, *options)
        assert status == 0, err

    train("whole", 60)
    train("resumed", 30)
    shutil.rmtree(tmp_path / "resumed" / "tokens", ignore_errors=True)
    train("resumed", 60)
    assert metrics(tmp_path / "resumed") == metrics(tmp_path / "whole")
    (_, before), (_, after) = metrics(tmp_path / "whole", "val_loss")
    assert after < 0.1 < before

    assert command("export", tmp_path / "whole", tmp_path / "out", "--format", "huggingface")[0] == 0
    model = tj.load(tmp_path / "out")
    assert model.evaluate(tmp_path / "chats.jsonl")["perplexity"] < 1.1
    assert model.chat(turns("zz"), temperature=0) == "yes."


@pytest.mark.slow
def test_a_mesh_and_accumulation_change_no_loss(command, chat_model, tmp_path):
    """The replies differ in length, so the devices and the microbatches skip different numbers of tokens."""
    rows = [{"messages": turns("q" * (1 + index % 5), "ab" * (1 + index % 9))} for index in range(60)]
    corpus = tmp_path / "chats.jsonl"
    corpus.write_text(json_lines(*rows))

    def losses(name, layout):
        settings = f"train.init_from={chat_model} data.train={corpus} data.val={corpus} train.steps=3 {layout}"
        settings += " optimizer.learning_rate=0.01 optimizer.schedule=constant optimizer.warmup=1"
        options = [f"--config.{setting}" for setting in f"{settings} train.batch_tokens=1024".split()]
        status, _, err = command("train", "--config", "finetune", "--workdir", tmp_path / name, *options)
        assert status == 0, err
        return [loss for key in ("loss", "val_loss") for _, loss in metrics(tmp_path / name, key)]

    plain = losses("plain", "")
    assert losses("split", "mesh.fsdp=2 mesh.context=2 mesh.tensor=2 train.accumulate=2") == pytest.approx(plain, 1e-3)
    first_val_loss = plain[-2]
    log_probs, tokens, _ = np.transpose(list(tj.load(chat_model).score_corpus(corpus)))
    assert first_val_loss == pytest.approx(-log_probs.sum() / tokens.sum(), 1e-4)


def test_the_threads_that_tokenise_share_one_chat_format(chat_model):
    tokenizer = load_model(chat_model).tokenizer
    together = threading.Barrier(8)

    def format_of(_):
        together.wait()
        return chat_format(tokenizer)

    with ThreadPoolExecutor(together.parties) as pool:
        assert len(set(pool.map(format_of, range(together.parties)))) == 1
