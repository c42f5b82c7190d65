"""From a request's new tokens, as they come, to its text."""

from collections.abc import Sequence
from typing import NamedTuple

from transformer_jax.engine import Update
from transformer_jax.inference import stop_strings
from transformer_jax.inference.outputs import Output
from transformer_jax.tokenizers.base import Tokenizer

PARTIAL_CHARACTER = "\ufffd"  # what a character decodes to while it waits for its other bytes
TAIL_LENGTHS = range(8, 12)  # in tokens. A character has at most four bytes, so one of these starts with a whole one.
# Each update decodes the text again, so its start is set aside after every so many tokens.
SET_ASIDE_EVERY = 256
OPEN_TOKENS = 16  # the newest are not set aside, as later ones may still change their text


class Ending(NamedTuple):
    """What ends a text, besides its length."""

    end_ids: tuple[int, ...]
    stop_strings: tuple[str, ...] = ()
    is_reply: bool = False  # whether it is a turn of a conversation, and so a text of its own


class Continuation:
    """The text of a request's new tokens, as far as no later token can take it back."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], ending: Ending) -> None:
        self.output = Output("", None)
        self.token_count = 0  # of those taken in, with any end token
        self._tokenizer = tokenizer
        self._ending = ending
        self._text_set_aside = ""
        self._tokens: list[int] = []  # those after that text
        self._shown = 0  # characters
        self._context = () if ending.is_reply else _tail(tokenizer, prompt)  # what comes just before `_tokens`
        # Outside a chat, an end token other than the usual one may be text, such as a full stop.
        self._hidden_ids = ending.end_ids if ending.is_reply else (tokenizer.end_id,)

    def add(self, update: Update) -> None:
        """Takes in new tokens. An end token ends the text, even if the engine does not know it for one."""
        finish_reason = update.finish_reason
        for token in update.tokens:
            self.token_count += 1
            if token not in self._hidden_ids:
                self._tokens.append(token)
            if token in self._ending.end_ids:
                finish_reason = "end_token"
                break
            if self.token_count % SET_ASIDE_EVERY == 0:
                self._set_start_aside()

        text = self._text_set_aside + self._decoded(self._context, self._tokens)
        if not finish_reason:
            text = text.rstrip(PARTIAL_CHARACTER)
        if (stop := stop_strings.find(text, self._ending.stop_strings)) is not None:
            self.output = Output(text[:stop], "stop_string")
        elif finish_reason:
            self.output = Output(text, finish_reason)
        # Under byte fallback, a partial character also hides the whole ones before it that were spelt in bytes.
        elif (settled := stop_strings.settled_length(text, self._ending.stop_strings)) > len(self.output.text):
            self.output = Output(text[:settled], None)

    def take_new_text(self) -> str:
        """What has been added to the text since the last call."""
        new = self.output.text[self._shown :]
        self._shown += len(new)
        return new

    def _set_start_aside(self) -> None:
        """Keeps only the text of all but the newest tokens, unless the cut would fall within a character."""
        open_tokens = self._tokens[-OPEN_TOKENS:]
        context = _tail(self._tokenizer, [*self._context, *self._tokens[:-OPEN_TOKENS]])
        text = self._decoded(self._context, self._tokens)
        open_text = self._decoded(context, open_tokens)
        if text.endswith(open_text) and PARTIAL_CHARACTER not in open_text:
            self._text_set_aside += text.removesuffix(open_text)
            self._context = context
            self._tokens = open_tokens

    def _decoded(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """The text of tokens that follow a context. Without that, some tokenizers would drop their first space."""
        before, whole = self._tokenizer.decode([context, [*context, *tokens]])
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode([tokens])[0]


def _tail(tokenizer: Tokenizer, prompt: Sequence[int]) -> Sequence[int]:
    """A short end of the prompt that is a text by itself, so that a long prompt is not decoded for each new token."""
    for length in TAIL_LENGTHS:
        [text] = tokenizer.decode([prompt[-length:]])
        if text.strip() and PARTIAL_CHARACTER not in text:
            return prompt[-length:]
    return prompt
