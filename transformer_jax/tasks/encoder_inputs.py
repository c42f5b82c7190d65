"""How an encoder is given one text or a pair of texts, in training and at inference alike.

            BERT                          RoBERTa
tokens      [CLS] a b [SEP] c [SEP]       <s> a b </s> </s> c </s>
types       0     0 0 0     1 1           0   0 0 0    0    0 0
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from transformer_jax.tasks.texts import MAX_TOKEN_CHARACTERS
from transformer_jax.tokenizers.base import Tokenizer

TextOrIds = TypeVar("TextOrIds", str, list[int])


class EncoderInput(NamedTuple):
    """A framed text or pair, in two parts whose token types may differ."""

    first: list[int]  # of type 0: the start token, the first text and what ends it
    second: list[int]  # of the tokenizer's `second_text_type`: the second text and the end token, or nothing
    is_cut: bool = False  # whether text was left out to make it fit

    @property
    def tokens(self) -> list[int]:
        return self.first + self.second


def encoder_inputs(tokenizer: Tokenizer, examples: Sequence[Sequence[str]], max_length: int) -> list[EncoderInput]:
    """Tokenises and frames examples of one or two texts each. One that is too long is cut."""
    most_characters = max_length * MAX_TOKEN_CHARACTERS  # so that a whole book is not tokenised for its first page
    encoded = iter(tokenizer.encode([_cut(tokenizer, text, most_characters) for texts in examples for text in texts]))
    inputs = []
    for texts in examples:
        framed = frame(tokenizer, [next(encoded) for _ in texts], max_length)
        inputs.append(framed._replace(is_cut=framed.is_cut or max(map(len, texts)) > most_characters))
    return inputs


def frame(tokenizer: Tokenizer, ids: Sequence[list[int]], max_length: int) -> EncoderInput:
    """The tokens of one or two texts with the special tokens around them, at most `max_length` in all."""
    start = [tokenizer.start_id]
    end = [tokenizer.end_id]
    if len(ids) == 1:
        room = max_length - len(start + end)
        return EncoderInput(start + _cut(tokenizer, ids[0], room) + end, [], is_cut=len(ids[0]) > room)

    first, second = ids
    separator = end if tokenizer.pair_separator is None else list(tokenizer.pair_separator)
    room = max_length - len(start + separator + end)
    first_length, second_length = _share_room(len(first), len(second), room)
    is_cut = len(first) + len(second) > room
    first = _cut(tokenizer, first, first_length)
    second = _cut(tokenizer, second, second_length)
    return EncoderInput(start + first + separator, second + end, is_cut)


def _cut(tokenizer: Tokenizer, text: TextOrIds, length: int) -> TextOrIds:
    """The first `length` characters or tokens, or the last if the tokenizer says so."""
    return text[max(len(text) - length, 0) :] if tokenizer.cuts_start else text[:length]


def _share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text may keep. The longer loses its tokens first, as in transformers' `longest_first`."""
    for_shorter = min(first, second, room // 2)
    for_longer = room - for_shorter
    return (for_longer, for_shorter) if first > second else (for_shorter, for_longer)
