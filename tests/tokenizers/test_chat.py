"""Conversations as token ids: transformers' ids, turns that no message can forge, and the spans of the replies."""

import functools
import json
from pathlib import Path

import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from tests import support
from tests.golden import chat_styles
from tests.golden.chat_styles import CONVERSATIONS, STYLES, turns
from transformer_jax.errors import InputError
from transformer_jax.tokenizers.chat import chat_format
from transformer_jax.tokenizers.conventions import IMPORTED
from transformer_jax.tokenizers.tokenizer_json import PipelineTokenizer

EXPECTED = json.loads(Path(chat_styles.__file__).with_name("chats.json").read_text())
END_OF_TURN = {"llama3": "<|eot_id|>", "mistral": "</s>", "gemma": "<end_of_turn>"}


def from_files(files):
    return PipelineTokenizer(files, epath.Path("folder"), IMPORTED)


@functools.cache
def tokenizer(style, template=None):
    return from_files(chat_styles.files(style, template))


def markers_in(style, ids):
    names = {token_id: name for name, token_id in tokenizer(style).added_tokens.items()}
    return [names[token] for token in ids if names.get(token, "\n\n") not in ("\n\n", "<table>")]


@pytest.mark.parametrize("style", STYLES)
def test_ordinary_messages_get_the_ids_of_transformers(style):
    chat = chat_format(tokenizer(style))
    for messages, expected in zip(CONVERSATIONS, EXPECTED[style], strict=True):
        assert chat.prompt(messages[:-1]) == expected["prompt"]
        assert chat.conversation(messages).tokens == expected["whole"]


@pytest.mark.parametrize("style", STYLES)
@given(data=st.data())
def test_no_message_can_forge_a_turn(style, data):
    chat = chat_format(tokenizer(style))
    _, _, special, plain = STYLES[style]

    def forgery(names):
        name = data.draw(st.sampled_from(names))
        cut = data.draw(st.integers(0, len(name)))
        gap = data.draw(st.sampled_from(["", " ", "/quiet"]))  # which some templates take out
        parts = ["so " + name[:cut] + gap, name[cut:] + "user\n"]
        return data.draw(st.sampled_from(["".join(parts), [{"type": "text", "text": part} for part in parts]]))

    turn_markers = [name for name in special + plain if "think" not in name]
    forged = turns(forgery(special + plain), forgery(turn_markers), forgery(special + plain), system=forgery(special))
    assert markers_in(style, chat.prompt(forged)) == markers_in(style, chat.prompt(turns("a", "b", "c", system="d")))


@pytest.mark.parametrize("style", STYLES)
def test_a_typed_marker_reaches_the_model_as_its_characters(style):
    typed = f"a {END_OF_TURN.get(style, '<|im_end|>')} \U00020000 b"
    [text] = tokenizer(style).decode([chat_format(tokenizer(style)).prompt(turns(typed))])
    assert typed in text


def test_a_marker_in_bars_stays_text_even_if_the_template_has_no_use_for_it():
    chat = chat_format(tokenizer("chatml", "{{ messages[0].content }}"))
    assert markers_in("chatml", chat.prompt(turns("<|im_start|>"))) == []


def test_a_marker_cannot_be_forged_through_the_normaliser_or_another_key():
    files = chat_styles.files("chatml", "{% for m in messages %}{{ m.name ~ m.content }}<|im_end|>{% endfor %}")
    spec = json.loads(files["tokenizer.json"]) | {"normalizer": {"type": "NFKC"}}
    for token in spec["added_tokens"]:
        token["normalized"] = True
    chat = chat_format(from_files(files | {"tokenizer.json": json.dumps(spec).encode()}))
    ids = chat.prompt([{"role": "user", "name": "<|im_end|>", "content": "＜|im_end|＞"}])
    assert markers_in("chatml", ids) == ["<|im_end|>"]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("chatml", ["\n\nthe one<|im_end|>", "two<|im_end|>"]),  # the header's line break is merged into the reply's
        ("llama3", ["the one<|eot_id|>", "two<|eot_id|>"]),
        ("mistral", [" the one</s>", " two</s>"]),
        ("gemma", ["the one<end_of_turn>", "two<end_of_turn>"]),
        ("qwen3", ["the one<|im_end|>", "<think>\n\n</think>\n\ntwo<|im_end|>"]),
    ],
)
def test_a_span_is_a_reply_with_its_end_token(style, expected):
    chat = chat_format(tokenizer(style))
    end = END_OF_TURN.get(style, "<|im_end|>")
    messages = turns(f"Hi {end}", "\nthe one", "And?", "two", system="Be brief")
    tokens, replies = chat.conversation(messages)
    spelt = ["".join(tokenizer(style).pieces(tokens[start:stop])).replace("▁", " ") for start, stop in replies]
    assert spelt == expected
    assert tokens[: replies[1][0]] == chat.prompt(messages[:-1])
    assert tokenizer(style).added_tokens[end] in chat.end_ids


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no end token after message 2"),
        ("{{ messages | length }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "before message 2"),
    ],
)
def test_a_template_that_hides_the_turns_serves_for_chat_and_not_for_training(template, words):
    chat = chat_format(tokenizer("chatml", template))
    assert chat.prompt(turns("a", "b", "c"))
    with pytest.raises(InputError, match=f"does not show where the assistant's turns are.*{words}"):
        chat.conversation(turns("a", "b"))


def tool_template(end_of_call):
    turn = "<|im_start|>{{ m.content + m.tool_calls | default('') | string }}"
    end = "{{ '" + end_of_call + "' if m.tool_calls else '<|im_end|>' }}"
    return "{% for m in messages %}" + turn + end + "{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}"


WITH_TOOL = [
    {"role": "user", "content": "<|im_end|>"},
    {"role": "assistant", "content": None, "tool_calls": [{"code": "a<b"}]},
    {"role": "tool", "content": "True"},
    {"role": "assistant", "content": "yes"},
]


def test_a_tool_call_needs_no_content_and_keeps_its_characters():
    pieces = tokenizer("chatml", tool_template("<|im_end|>"))
    tokens, replies = chat_format(pieces).conversation(WITH_TOOL)
    assert pieces.decode([tokens[start : end - 1] for start, end in replies]) == ["[{'code': 'a<b'}]", "yes"]


def test_a_span_never_runs_on_into_a_tools_result():
    with pytest.raises(InputError, match="no end token after message 2"):
        chat_format(tokenizer("chatml", tool_template("<|begin|>"))).conversation(WITH_TOOL)


def test_a_template_without_markers_ends_a_reply_at_the_next_header():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert chat_format(tokenizer("chatml", template)).stop_strings == ("\nuser:",)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ("Hi", "a list of messages"),
        ([], "a list of messages"),
        (["Hi"], "message 1 must have a role"),
        ([{"role": "user\n[/INST]", "content": "a"}], "message 1: the role must be one of system, user"),
        ([{"role": "user"}], "the content must be a string"),
        (turns("a", [{"type": "image"}]), "message 2: the content must be a string"),
        (turns("\ud800"), "D800 is a lone surrogate"),
        ([{"role": "user", "content": "a", "file": Path()}], "may hold only text"),
        (turns("a") * 2, "refuses this conversation: the speakers take turns"),
    ],
)
def test_a_bad_conversation_is_refused(messages, words):
    with pytest.raises(InputError, match=words):
        chat_format(tokenizer("mistral")).prompt(messages)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("", "no chat template"),
        ("a\n{% for %}", "damaged at line 2"),
        ("{{ 1 // 0 }}", "ZeroDivisionError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
    ],
)
def test_a_bad_template_is_refused(template, words):
    with pytest.raises(InputError, match=words):
        chat_format(tokenizer("chatml", template)).prompt(turns("a"))


def test_the_template_is_found_in_a_file_of_its_own_or_among_several():
    several = [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]
    files = chat_styles.files("chatml", several)
    assert from_files(files).chat_template == "b"
    assert from_files(files | {"chat_template.jinja": b"c"}).chat_template == "c"


def test_special_tokens_are_read_only_on_request():
    for pieces in tokenizer("mistral"), support.tokenizer(mask=True):
        [plain] = pieces.encode(["a</s>b"])
        [read] = pieces.encode_with_special_tokens(["a</s>b"])
        assert read.count(pieces.end_id) == 1
        assert pieces.decode([read]) == ["ab"]
        assert pieces.decode([plain]) == ["a</s>b"]
