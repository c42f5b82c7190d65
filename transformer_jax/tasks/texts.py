"""Tokenising what a user gives a model, within the model's limit."""

from collections.abc import Callable, Sequence

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import Tokenizer

Where = Callable[[int], str]  # names the text at an index, for messages

MAX_TOKEN_CHARACTERS = 64  # a text with more characters than this per allowed token is too long without tokenising it


def line_number(index: int) -> str:
    return f"line {index + 1}"


def encode_within(
    tokenizer: Tokenizer, texts: Sequence[str], limit: int, where: Where, special_tokens: bool = False
) -> list[list[int]]:
    """The tokens of each text. A text of more than `limit` tokens is refused."""
    most_characters = (limit + 1) * MAX_TOKEN_CHARACTERS
    encode = tokenizer.encode_with_special_tokens if special_tokens else tokenizer.encode
    encoded = encode([text[:most_characters] for text in texts])
    for index, (text, ids) in enumerate(zip(texts, encoded, strict=True)):
        if len(text) > most_characters:
            size = f"{len(text):,} characters"
        elif len(ids) > limit:
            size = f"{len(ids):,} tokens"
        else:
            continue
        raise InputError(f"{where(index)}: {size}, but the model has room for {limit:,} tokens; split it")
    return encoded
