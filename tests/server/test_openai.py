"""A language model's routes, through the official client. Its types check each reply, and offline calls the texts."""

import asyncio
import typing

import numpy as np
import openai
import pytest
from openai.types import Completion, CompletionCreateParams, EmbeddingCreateParams, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import CompletionCreateParams as ChatParams

from tests.golden.chat_styles import turns
from tests.server.running import NAME, serving
from transformer_jax.engine import ScoredToken
from transformer_jax.server import completions, fields
from transformer_jax.server.log_probs import CompletionLogProbs, TokenNames, chat_log_probs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client says so of completions

SLOW = pytest.mark.slow
REASONS = {"end_token": "stop", "stop_string": "stop", "length_limit": "length"}


@pytest.fixture(scope="module")
def client(warm_model):
    with serving(warm_model) as client:
        yield client
        assert client.metric("running_texts") == client.metric("waiting_texts") == 0


@pytest.fixture(scope="module")
def api(client):
    with client.openai() as api:
        yield api


def checked(reply, kind):
    """The client itself validates nothing."""
    return kind.model_validate(reply.to_dict(), strict=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fields.Completion, CompletionCreateParams),
        (fields.Chat, ChatParams),
        (fields.Embeddings, EmbeddingCreateParams),
    ],
)
def test_every_field_of_the_spec_has_been_decided_on(ours, theirs):
    published = {name for form in typing.get_args(theirs) or [theirs] for name in form.__annotations__}
    assert {*ours.model_fields, *ours.ignored, *ours.lacking} - {"top_k"} == published


def test_the_model_is_listed_and_no_other_is_found(api):
    assert [checked(model, Model).id for model in api.models.list()] == [NAME] == [api.models.retrieve(NAME).id]
    with pytest.raises(openai.NotFoundError, match="org/tiny") as raised:
        api.completions.create(model="davinci-002", prompt="a")
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="routes are /v1/completions"):
        api.embeddings.create(model=NAME, input="a")


@SLOW
def test_completions_of_a_batch_are_the_offline_ones(api, offline):
    for prompts in ["a", "b" * 70], [[5, 6, 7], [8]]:
        reply = checked(api.completions.create(model=NAME, prompt=prompts, n=2, seed=3, stop="dd"), Completion)
        twice = [prompt for prompt in prompts for _ in range(2)]
        expected = offline.generate(twice, 16, seed=3, stop="dd", details=True)
        assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
            (index, text, REASONS[reason]) for index, (text, reason) in enumerate(expected)
        ]
    assert reply.usage.prompt_tokens == 4


@SLOW
def test_chats_are_the_offline_ones(api, offline):
    reasons = set()
    for seed in range(10):
        messages = [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, *turns("Hi")]
        reply = api.chat.completions.create(model=NAME, messages=messages, max_completion_tokens=5, seed=seed)
        [choice] = checked(reply, ChatCompletion).choices
        text, reason = offline.chat([{"role": "system", "content": "a"}, *turns("Hi")], 5, seed=seed, details=True)
        assert (choice.message.content, choice.finish_reason) == (text, REASONS[reason])
        assert reply.usage.completion_tokens == len(text) + (reason == "end_token")
        reasons.add(choice.finish_reason)
    assert reasons == {"stop", "length"}


def test_a_streamed_completion_adds_up_to_the_whole_one(api):
    asked = {"model": NAME, "prompt": ["ab", "c"], "seed": 1, "echo": True, "logprobs": 2, "stop": ["cc", "ab"]}
    whole = api.completions.create(**asked)
    *events, last = api.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [part for event in events for part in event.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in "tokens", "text_offset":
            assert [x for part in parts for x in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)
    assert "stop" in {choice.finish_reason for choice in whole.choices}


def test_a_streamed_chat_adds_up_to_the_whole_one(api):
    asked = {"model": NAME, "messages": turns("Hi"), "max_tokens": 9, "seed": 2, "n": 3}
    asked |= {"logprobs": True, "top_logprobs": 3}
    whole = checked(api.chat.completions.create(**asked), ChatCompletion)
    events = [checked(event, ChatCompletionChunk) for event in api.chat.completions.create(**asked, stream=True)]
    assert len({choice.message.content for choice in whole.choices}) > 1
    for choice in whole.choices:
        parts = [part for event in events for part in event.choices if part.index == choice.index]
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == choice.message.content
        assert all(len(token.top_logprobs) == 3 for token in choice.logprobs.content)


def test_the_log_probabilities_of_a_whole_chat_are_not_written_on_the_event_loop(api, monkeypatch):
    def refusing_a_loop(*arguments):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return chat_log_probs(*arguments)

    monkeypatch.setattr(completions, "chat_log_probs", refusing_a_loop)
    assert (
        api.chat.completions.create(model=NAME, messages=turns("Hi"), max_tokens=2, logprobs=True).choices[0].logprobs
    )


def test_a_top_p_of_zero_is_greedy(api):
    greedy, narrowest = (
        api.completions.create(model=NAME, prompt="a", **{name: 0}) for name in ("temperature", "top_p")
    )
    assert narrowest.choices == greedy.choices


def test_a_request_without_a_seed_gets_a_new_one_each_time(api):
    assert len({api.completions.create(model=NAME, prompt="a").choices[0].text for _ in range(3)}) > 1


@SLOW
def test_an_echoed_prompt_has_the_log_probabilities_of_score(api, offline):
    text = "abc\n" * 20  # more than one chunk
    reply = api.completions.create(model=NAME, prompt=text, max_tokens=0, echo=True, logprobs=1)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    found = choice.logprobs
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    [score] = offline.score([text[:3]], [text[3:]])
    assert sum(found.token_logprobs[-score.tokens :]) == pytest.approx(score.log_prob, abs=1e-3)
    for token, log_prob, top in list(zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True))[1:]:
        assert top[token] == log_prob and len(top) <= 2


def test_offsets_point_at_each_tokens_text_even_after_characters_of_several_tokens(offline):
    text = "a é 日本 b"
    first, *others = offline.tokenizer.encode([text])[0]
    written = CompletionLogProbs(TokenNames(offline.tokenizer), text)
    found = written.of_prompt(first, [ScoredToken(token, -np.inf, {}) for token in others])
    assert found["text_offset"] == sorted(found["text_offset"]) and set(found["token_logprobs"]) == {None, -9999}
    pairs = zip(found["tokens"], found["text_offset"], strict=True)
    assert [(token, offset) for token, offset in pairs if token in ("a", "b")] == [("a", 0), ("b", 7)]


COMPLETION = "/v1/completions", {"prompt": "a"}
CHAT = "/v1/chat/completions", {"messages": turns("Hi")}


@pytest.mark.parametrize(
    ("route", "changes", "words"),
    [
        (COMPLETION, {"frequency_penalty": 0.5}, "does not support frequency_penalty"),
        (COMPLETION, {"logit_bias": {"1": 5}}, "does not support logit_bias"),
        (COMPLETION, {"best_of": 2}, "does not support best_of"),
        (COMPLETION, {"min_p": 0.1}, "does not know the field 'min_p'"),
        (COMPLETION, {"prompt": "a" * 120}, "prompt 1 (with 16 new tokens to come): 120 tokens"),
        (COMPLETION, {"prompt": [[1], [10**30]]}, "is no token id"),
        (COMPLETION, {"prompt": [1, True]}, "not a string or a list of token ids"),
        (COMPLETION, {"prompt": []}, "prompt: "),
        (COMPLETION, {"prompt": ["a"] * 3, "n": 100}, "300 texts"),
        (COMPLETION, {"prompt": "\ud800"}, "not JSON"),
        (COMPLETION, {"max_tokens": "5"}, "max_tokens: "),
        (COMPLETION, {"max_tokens": 10**30}, "max_tokens must be from 1 to 127"),
        (COMPLETION, {"temperature": -1}, "temperature must be"),
        (COMPLETION, {"temperature": float("nan")}, "not JSON"),
        (COMPLETION, {"logprobs": 6}, "logprobs: "),
        (COMPLETION, {"stop": [""]}, "cannot be empty"),
        (CHAT, {"tools": [{"type": "function"}]}, "does not support tools"),
        (CHAT, {"response_format": {"type": "json_object"}}, "does not support response_format"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content must be"),
        (CHAT, {"messages": [{"role": ["user"], "content": "a"}]}, "the role must be"),
        (CHAT, {"messages": turns("a" * 200)}, "too long"),
        (CHAT, {"top_logprobs": 1}, "needs logprobs"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
    ],
)
def test_a_bad_request_gets_an_error_object(client, route, changes, words):
    path, body = route
    status, reply = client.ask(path, body | changes | {"stream": True})
    error = ErrorObject.model_validate(reply["error"], strict=True)
    assert (status, error.type) == (400, "invalid_request_error") and words in error.message


def test_fields_that_ask_for_nothing_are_taken(client):
    harmless = {"frequency_penalty": 0.0, "logit_bias": {}, "stop": None, "user": "me", "seed": -1, "max_tokens": 2}
    assert client.ask(COMPLETION[0], COMPLETION[1] | harmless | {"best_of": 1})[0] == 200
    assert client.ask(CHAT[0], CHAT[1] | harmless | {"tools": [], "store": False, "max_tokens": 4096})[0] == 200
