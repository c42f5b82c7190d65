"""The token ids of a conversation.

A template writes markers and messages into one text:

    <|im_start|>user\\nHello<|im_end|>\\n<|im_start|>assistant\\nHi!<|im_end|>\\n

Only the template's markers may become tokens, or a message could forge a turn. To tell them apart, the conversation is
also rendered *disguised*: in the messages, each character that can begin or end a marker is swapped for an unused one.
However the template then trims, splits or joins the messages, every marker in that text is its own.
"""

import contextlib
import datetime
import itertools
import json
import re
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import Tokenizer, common_length, pattern_of
from transformer_jax.tokenizers.chat.messages import ROLES, Message, checked_messages, map_strings, with_joined_parts
from transformer_jax.tokenizers.chat.template import ChatTemplate
from transformer_jax.tokenizers.markers import Marker
from transformer_jax.tokenizers.tokenizer_json import PipelineTokenizer

# Disguises are rare Chinese characters. Python escapes private-use ones where a template prints a dict.
DISGUISES = range(0x20000, 0x2A6D7)

# Made-up conversations, whose texts show what a template writes around the turns.
_QUESTION = {"role": "user", "content": "Sample question"}
_REPLY = {"role": "assistant", "content": "Sample reply"}
_SYSTEM = {"role": "system", "content": "Sample instruction"}
_TOOL = {"role": "tool", "content": "Sample result"}
_SAMPLES = [_SYSTEM, _QUESTION], [_QUESTION, _REPLY, _QUESTION], [_QUESTION, _REPLY, _TOOL, _REPLY, _QUESTION]

_IN_BARS = re.compile("<[|\uff5c].+[|\uff5c]>")  # an added token such as <|file|> is a marker, used or not
# The strings of a message that a template compares with its own, so that no disguise may change them.
_STRUCTURE = frozenset({*ROLES, "role", "content", "type", "text"})


class Conversation(NamedTuple):
    """A whole conversation, for training."""

    tokens: list[int]
    replies: list[tuple[int, int]]  # tokens[start:end] is an assistant's turn: after its header, with its end token


class _Rendering(NamedTuple):
    """A conversation as a text."""

    text: str
    markers: list[Marker]  # those that are tokens
    messages: list[Message]  # what the template was given, which may be disguised
    undisguise: dict[int, int]


class ChatFormat:
    """A tokenizer with its chat template. `chat_format` gives it.

    Attributes:
        end_ids: The tokens that end a reply: the template's end of turn, and the model's own end tokens.
        stop_strings: What ends a reply if the template has no token for that, such as "User:".
    """

    def __init__(self, tokenizer: PipelineTokenizer, source: str) -> None:
        self._template = ChatTemplate(source, tokenizer.special_token_names)
        self._takes_parts = self._template_takes_parts()

        any_markers, reply_markers = self._marker_names(tokenizer, source)
        self._encoder = tokenizer.marker_encoder(any_markers)
        self._edges = sorted({edge for name in any_markers for edge in (name.strip()[0], name.strip()[-1])})
        self._reply_markers = pattern_of(reply_markers)
        self._source = source
        self.end_ids = tokenizer.end_ids
        self.stop_strings: tuple[str, ...] = ()
        self._find_end_of_turn()

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids of the conversation, and then of the start of the assistant's next turn."""
        rendering = self._render(checked_messages(messages), opens_reply=True, now=datetime.datetime.now())
        return self._encoder.encode(rendering.text, rendering.markers)

    def characters(self, messages: list[Message]) -> int:
        """The length of the text that `prompt` would tokenise for these checked messages. It takes far less time."""
        return len(self._template.render(self._as_taken(messages), opens_reply=True, now=datetime.datetime.now()))

    def conversation(self, messages: Sequence[Message]) -> Conversation:
        """The ids of the conversation, and where the assistant's turns are. It is an error if that cannot be told."""
        now = datetime.datetime.now()
        rendering = self._render(checked_messages(messages), opens_reply=False, now=now)
        tokens = self._encoder.encode(rendering.text, rendering.markers)
        marker_positions = self._encoder.positions(tokens)

        replies: list[tuple[int, int]] = []
        for index, message in enumerate(rendering.messages):
            if message["role"] != "assistant":
                continue
            if index == 0:
                raise InputError("message 1 is the assistant's, so there is nothing that it replies to")
            prompt = self._template.render(rendering.messages[:index], opens_reply=True, now=now)
            if not rendering.text.startswith(prompt.translate(rendering.undisguise)):
                raise _cannot_train(f"it writes what comes before message {index + 1} differently once that follows")
            start = self._tokens_before(len(prompt), rendering, tokens, marker_positions)
            if replies and start < replies[-1][1]:
                raise _cannot_train(f"it puts no end token after the reply before message {index + 1}")
            ends = (at + 1 for at in marker_positions if at >= start and tokens[at] in self.end_ids)
            end = next(ends, None)
            is_open_call = message.get("tool_calls") and not self._ends_its_turn(rendering.messages[: index + 1], now)
            if end is None or is_open_call or self.stop_strings:
                raise _cannot_train(f"it puts no end token after message {index + 1}")
            replies.append((start, end))
        return Conversation(tokens, replies)

    def _ends_its_turn(self, messages: list[Message], now: datetime.datetime) -> bool:
        """Whether the last message has an end token of its own. The next one found may be that of a tool's result."""

        def count_ends(messages: list[Message]) -> int:
            markers = self._encoder.find(self._template.render(messages, opens_reply=True, now=now))
            return sum(self._encoder.ids[marker.name] in self.end_ids for marker in markers)

        return count_ends(messages) > count_ends(messages[:-1])

    def _tokens_before(self, offset: int, rendering: _Rendering, tokens: list[int], positions: list[int]) -> int:
        """How many tokens lie wholly before a place in the text. One that reaches across it is not counted."""
        # No token reaches across a marker, so it is enough to encode again from the last one.
        earlier = [marker for marker in rendering.markers if marker.end <= offset]
        if earlier:
            last = earlier[-1]
            first_token = positions[len(earlier) - 1]
            tail = self._encoder.encode(rendering.text[last.start : offset], [Marker(0, len(last.name), last.name)])
            tail = tail[self._encoder.positions(tail)[0] :]
        else:
            first_token = 0
            tail = self._encoder.encode(rendering.text[:offset], [])
        return first_token + common_length(tail, tokens[first_token : first_token + len(tail)])

    def _as_taken(self, messages: list[Message]) -> list[Message]:
        """The messages with their content in the form that the template takes."""
        return messages if self._takes_parts else list(map(with_joined_parts, messages))

    def _render(self, messages: list[Message], opens_reply: bool, now: datetime.datetime) -> _Rendering:
        messages = self._as_taken(messages)
        text = self._template.render(messages, opens_reply, now)
        markers = self._encoder.find(text)

        disguise = self._disguise_for(messages)
        disguised = [self._disguised(message, disguise) for message in messages]
        disguised_text = self._template.render(disguised, opens_reply, now)
        own_markers = self._encoder.find(disguised_text)

        # The plain text comes first, since a template may look at the characters that a disguise hides.
        if [marker.name for marker in markers] == [marker.name for marker in own_markers]:
            return _Rendering(text, markers, messages, {})
        undisguise = {unused: edge for edge, unused in disguise.items()}
        return _Rendering(disguised_text.translate(undisguise), own_markers, disguised, undisguise)

    def _disguise_for(self, messages: list[Message]) -> dict[int, int]:
        """A table for `str.translate`, from each character that begins or ends a marker to one that is not in use."""
        used = set(json.dumps(messages, ensure_ascii=False) + self._source)
        unused = list(itertools.islice((code for code in DISGUISES if chr(code) not in used), len(self._edges)))
        if len(unused) < len(self._edges):
            raise InputError("the conversation holds nearly all of Unicode's CJK Extension B, so it is no text")
        return dict(zip(map(ord, self._edges), unused, strict=True))

    def _disguised(self, message: Message, disguise: dict[int, int]) -> Message:
        def change(text: str) -> str:
            if text in _STRUCTURE:
                return text
            if message["role"] != "assistant":
                return text.translate(disguise)
            kept = [*self._reply_markers.findall(text), ""]
            between = self._reply_markers.split(text)
            return "".join(part.translate(disguise) + marker for part, marker in zip(between, kept, strict=True))

        return map_strings(change, message)

    def _marker_names(self, tokenizer: PipelineTokenizer, source: str) -> tuple[set[str], set[str]]:
        """The added tokens that are markers, and those of them that a model writes within a reply, such as <think>.

        The other added tokens are ordinary vocabulary, such as Gemma's "<table>" and its runs of line breaks.
        """
        added = {name: token_id for name, token_id in tokenizer.added_tokens.items() if name.strip()}
        any_added = pattern_of(added)
        special_ids = tokenizer.special_ids.union(tokenizer.end_ids)

        around_turns = {name for name, token_id in added.items() if token_id in special_ids}
        for messages in _SAMPLES:
            around_turns.update(any_added.findall(self._sample(messages)))
        others = set(filter(_IN_BARS.fullmatch, added))
        others.update(any_added.findall(source))
        others.update(any_added.findall(self._sample([_QUESTION], opens_reply=True)))
        return around_turns | others, others - around_turns

    def _sample(self, messages: list[Message], opens_reply: bool = False) -> str:
        """The text of a made-up conversation, or none if the template refuses it."""
        with contextlib.suppress(InputError):
            return self._template.render(messages, opens_reply, datetime.datetime(2000, 1, 1))
        return ""

    def _template_takes_parts(self) -> bool:
        in_parts = _QUESTION | {"content": [{"type": "text", "text": _QUESTION["content"]}]}
        return self._sample([in_parts]) == self._sample([_QUESTION]) != ""

    def _find_end_of_turn(self) -> None:
        """Looks at what the template writes between a reply and the next question."""
        text = self._sample([_QUESTION, _REPLY, _QUESTION]) or self._sample([_SYSTEM, _QUESTION, _REPLY, _QUESTION])
        after_reply = text.partition(_REPLY["content"])[2]
        between = after_reply.partition(_QUESTION["content"])[0]
        if markers := self._encoder.find(between):
            self.end_ids = tuple(sorted({*self.end_ids, self._encoder.ids[markers[0].name]}))
        elif between.strip():
            self.stop_strings = (between.rstrip(),)


_formats: weakref.WeakKeyDictionary[Tokenizer, ChatFormat] = weakref.WeakKeyDictionary()
_formats_lock = threading.Lock()  # each thread that tokenises a corpus would otherwise compile a copy of the vocabulary


def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """The chat format of a tokenizer, made once. It is an error if it has no chat template."""
    if not isinstance(tokenizer, PipelineTokenizer) or not tokenizer.chat_template:
        raise InputError(
            "this model has no chat template, so it does not know what a conversation looks like. Use a model "
            "that was tuned for chat (often named -Instruct or -it), or continue plain text with `generate`"
        )
    with _formats_lock:
        if tokenizer not in _formats:
            _formats[tokenizer] = ChatFormat(tokenizer, tokenizer.chat_template)
        return _formats[tokenizer]


def _cannot_train(reason: str) -> InputError:
    return InputError(f"the model's chat template does not show where the assistant's turns are: {reason}")
