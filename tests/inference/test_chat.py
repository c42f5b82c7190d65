"""`model.chat` and the chat command, and the stop strings, token ids and special tokens of `generate`."""

import functools
import io
import itertools
import signal
import sys

import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from tests.golden import chat_styles
from tests.golden.chat_styles import turns
from tests.support import assert_refused, random_params, small_config
from transformer_jax.cli import options
from transformer_jax.cli.generate import ESCAPES
from transformer_jax.engine import Update, prefix_cache
from transformer_jax.errors import InputError
from transformer_jax.inference import generate
from transformer_jax.inference.continuation import Continuation, Ending
from transformer_jax.inference.model import Model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.chat import chat_format
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.tokenizer_json import PipelineTokenizer

SLOW = pytest.mark.slow
LETTERS = "abcd\n"


@functools.cache
def chat_model(template=None):
    """A random model that writes a few letters and ChatML's end of turn, which is no special token."""
    files = chat_styles.files("chatml", template)
    tokenizer = PipelineTokenizer(files, epath.Path("folder"), Conventions())
    allowed = {*itertools.chain(*tokenizer.encode([*LETTERS, "<|im_end|>"]))}
    generation = {"suppress_tokens": sorted(set(range(tokenizer.vocab_size)) - allowed)}
    tokenizer = PipelineTokenizer(files, epath.Path("folder"), Conventions(generation=generation))
    config = small_config(
        kind="decoder", decoder_layers=1, positions="rope", vocab_size=tokenizer.vocab_size, max_length=128
    )
    return Model(SavedModel(config, random_params(config, scale=0.2), tokenizer))


@pytest.fixture
def model(monkeypatch):
    """The model, which the commands load too."""
    monkeypatch.setattr(options, "load_model", lambda args: chat_model("") if args.model == "plain" else chat_model())
    return chat_model()


def long_seed(model, messages):
    """A seed whose reply has at least six letters."""
    return next(seed for seed in range(99) if len(model.chat(messages, 12, seed=seed)) >= 6)


def pipe(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_a_reply_ends_at_the_end_of_turn_or_at_its_limit(model):
    outputs = [model.chat(turns("Hi"), 5, seed=seed, details=True) for seed in range(12)]
    assert {output.finish_reason for output in outputs} == {"end_token", "length_limit"}
    for text, reason in outputs:
        assert set(text) <= set(LETTERS)
        assert (len(text) == 5) == (reason == "length_limit")


def test_a_reply_is_the_same_streamed_and_ends_before_a_stop_string(model):
    seed = long_seed(model, turns("Hi"))
    whole = model.chat(turns("Hi"), 12, seed=seed)
    assert "".join(model.stream_chat(turns("Hi"), 12, seed=seed)) == whole
    stop = whole[3:6]
    expected = whole.partition(stop)[0]
    assert model.chat(turns("Hi"), 12, seed=seed, stop=stop, details=True) == (expected, "stop_string")
    parts = list(model.stream_chat(turns("Hi"), 12, seed=seed, stop=["x", stop], details=True))
    assert "".join(part.text for part in parts) == expected
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop_string"]


def test_the_cache_outlasts_a_call_and_a_dropped_stream_and_changes_no_reply(model, monkeypatch):
    seed = long_seed(model, turns("Hi"))
    stream = model.stream_chat(turns("Hi"), 12, seed=seed)
    start = next(stream)
    stream.close()
    messages = turns("Hi", start, "And?")
    starts = []
    extend = prefix_cache._extend
    monkeypatch.setattr(prefix_cache, "_extend", lambda *args: starts.append(int(args[3])) or extend(*args))
    reused = model.chat(messages, 12, seed=seed)
    model._on_device._prefix_cache.clear()
    assert model.chat(messages, 12, seed=seed) == reused
    assert starts[0] >= len(chat_format(model.tokenizer).prompt(turns("Hi"))) - 1
    assert starts[1] == 0


@SLOW
def test_two_streams_can_take_turns(model):
    asked = [(messages, long_seed(model, messages)) for messages in (turns("Hi"), turns("Ho"))]
    streams = [model.stream_chat(messages, 12, seed=seed) for messages, seed in asked]
    columns = zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)
    assert list(map("".join, columns)) == [model.chat(messages, 12, seed=seed) for messages, seed in asked]


@given(st.text("abé", max_size=12), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3), st.integers(1, 5))
def test_a_text_never_shows_part_of_a_stop_string_however_its_tokens_arrive(text, stops, step):
    tokenizer = chat_model().tokenizer
    [tokens] = tokenizer.encode([text])
    prefixes = (text[:length] for length in range(len(text) + 1))
    cuts = (prefix.removesuffix(stop) for prefix in prefixes for stop in sorted(stops, key=len, reverse=True)
            if prefix.endswith(stop))  # fmt: skip
    expected = next(cuts, text)

    continuation = Continuation(tokenizer, [], Ending((), tuple(stops)))
    updates = [Update(0, tokens[start : start + step]) for start in range(0, len(tokens), step)]
    for update in [*updates, Update(0, [], finish_reason="length_limit")]:
        continuation.add(update)
        assert expected.startswith(continuation.output.text)
        if continuation.output.finish_reason:
            break
    assert continuation.output == (expected, "length_limit" if expected == text else "stop_string")


@given(st.text("a 日🙂", max_size=20), st.text("a 日🙂", max_size=4))
def test_a_continuation_is_the_rest_of_the_text_however_its_prompt_ends(prompt, rest):
    tokenizer = chat_model().tokenizer
    prompt_tokens, tokens = tokenizer.encode([prompt, rest])
    continuation = Continuation(tokenizer, prompt_tokens, Ending(()))
    continuation.add(Update(0, tokens, finish_reason="length_limit"))
    assert continuation.output.text == rest


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.chat(turns("a", "b")), "nothing to reply to"),
        (lambda model: model.chat(turns("a" * 200)), "too long: it has 2.. tokens.*holds 128"),
        (lambda model: model.stream_chat(turns("a" * 10**6)), "1,000,... characters"),
        (lambda model: model.chat(turns("a", "b" * 10**6, "c")), "1,000,... characters"),
        (lambda model: model.chat(turns(*[""] * 9999)), "9,999 messages"),
        (lambda model: model.chat(turns("a"), stop=""), "cannot be empty"),
        (lambda model: model.chat(turns("a"), stop=[3]), "3 is not a string"),
        (lambda model: model.generate(["a"], stop=3), "stop must be a string or a list"),
        (lambda model: model.generate([1, 2]), "line 1: 1 is not a string, and each prompt's token ids go in a list"),
        (lambda model: model.generate(["a", [1, 9999]]), "line 2: 9999 is no token id"),
        (lambda model: model.generate([[]]), "not a string or a list of token ids"),
        (lambda model: model.generate([[1.0]]), "not a string or a list of token ids"),
        (lambda model: model.generate([[1] * 128]), "128 tokens, but the model has room for 127"),
    ],
)
def test_bad_input_is_refused(model, call, words):
    with pytest.raises(InputError, match=words):
        call(model)


def test_the_command_answers_a_prompt_and_piped_lines(model, command, monkeypatch):
    first = model.chat(turns("Hi", system="Be"), 6, seed=3)
    second = model.chat(turns("Hi", first, "And?", system="Be"), 6, seed=3)
    arguments = "chat", "model", "--system", "Be", "--max-tokens", 6, "--seed", 3
    assert command(*arguments, "--prompt", "Hi")[:2] == (0, first + "\n")
    pipe(monkeypatch, "Hi\n\nAnd?\n" + "a" * 99)
    status, out, err = command(*arguments)
    assert out.split("\n") == [first.translate(ESCAPES), "", second.translate(ESCAPES), ""]
    assert status == 1 and "error: stdin, line 4: the conversation is too long" in err
    assert_refused(command("chat", "plain"), "no chat template", "generate")


def test_in_a_terminal_ctrl_c_stops_only_the_reply_and_a_full_context_only_the_message(model, command, monkeypatch):
    seed = long_seed(model, turns("Hi"))
    asked = []

    def interrupted_once(messages, **settings):
        for part in Model.stream_chat(model, messages, **settings):
            if not asked:
                signal.raise_signal(signal.SIGINT)
            asked.append(messages)
            yield part

    monkeypatch.setattr(model, "stream_chat", interrupted_once)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n" + "a" * 200 + "\nAnd?\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    status, out, err = command("chat", "model", "--seed", seed, "--max-tokens", 12)
    assert status == 0 and err.count("error: the conversation is too long") == 1
    assert asked[-1] == turns("Hi", out[0], "And?")


@SLOW
def test_generate_takes_ids_and_special_tokens_and_says_once_that_they_stay_text(model, command, monkeypatch):
    monkeypatch.setattr(model, "_has_warned_of_special_tokens", False)
    text = "a<|begin|>b"
    [a, b] = model.tokenizer.encode(["a", "b"])
    ids = [*a, model.tokenizer.added_tokens["<|begin|>"], *b]
    requests = model._requests([text, ids], 8, generate.Sampling(), 0, True, str)
    assert [request.tokens for request in requests] == [ids, ids]

    [expected] = model.generate(np.array([ids]), 8, 0)
    arguments = "generate", "model", "--max-tokens", 8, "--temperature", 0
    assert command(*arguments, "--prompt", ids, "--token-ids") == (0, expected + "\n", "")
    assert command(*arguments, "--prompt", text, "--special-tokens") == (0, expected + "\n", "")
    assert command(*arguments, "--prompt", text, "--no-special-tokens")[2] == ""
    assert_refused(command(*arguments, "--prompt", "1 x", "--token-ids"), "needs whole numbers")
    pipe(monkeypatch, f"{text}\n{text}\n")
    [message] = command(*arguments)[2].splitlines()
    assert "<|begin|>" in message and "--special-tokens" in message and "chat" in message


@SLOW
def test_stop_strings_end_each_text_of_a_batch_and_a_stream(model):
    prompts = [f"text {number}" for number in range(12)]
    whole = model.generate(prompts, 30)
    expected = [(text.partition("ab")[0], "stop_string" if "ab" in text else "length_limit") for text in whole]
    assert len({reason for _, reason in expected}) == 2
    assert model.generate(prompts, 30, stop="ab", details=True) == expected
    assert ["".join(model.stream(prompt, 30, stop="ab")) for prompt in prompts] == [text for text, _ in expected]
