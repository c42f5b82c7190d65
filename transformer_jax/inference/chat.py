"""From a conversation to the assistant's reply."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from transformer_jax.decoding.sampling import Sampling
from transformer_jax.engine import Request
from transformer_jax.errors import InputError
from transformer_jax.inference import generate, stop_strings
from transformer_jax.inference.continuation import Ending
from transformer_jax.tasks import Task
from transformer_jax.tasks.texts import MAX_TOKEN_CHARACTERS

if TYPE_CHECKING:
    from transformer_jax.tokenizers.chat import Message

DEFAULT_TOKENS = 512


class ContextFullError(InputError):
    """A conversation leaves the model no room to reply."""


def request_for(
    task: Task,
    messages: Sequence["Message"],
    max_tokens: int | None,
    sampling: Sampling,
    seed: int,
    stop: stop_strings.Stop,
) -> tuple[Request, Ending]:
    """The request for the assistant's next turn, and what ends that turn. Bad input is refused here."""
    from transformer_jax.tokenizers.chat import chat_format, checked_messages  # Jinja is loaded only for a chat

    tokenizer = task.tokenizer
    chat = chat_format(tokenizer)
    sampling = generate.checked_settings(task, max_tokens, sampling, seed)
    if isinstance(messages, list | tuple) and len(messages) >= task.max_length:
        raise _context_full(f"it has {len(messages):,} messages", task)
    messages = checked_messages(messages)
    if messages[-1]["role"] == "assistant":
        raise InputError("the last message is the assistant's own, so there is nothing to reply to")

    characters = chat.characters(messages)  # so that a huge text is refused before it is tokenised
    if characters > task.max_length * MAX_TOKEN_CHARACTERS:
        raise _context_full(f"it has {characters:,} characters", task)
    tokens = chat.prompt(messages)
    if len(tokens) >= task.max_length:
        raise _context_full(f"it has {len(tokens):,} tokens", task)

    request = Request(
        tokens=tokens,
        max_tokens=int(max_tokens or tokenizer.generation.get("max_new_tokens") or DEFAULT_TOKENS),
        sampling=sampling,
        seed=generate.request_seed(tokens, int(seed), collections.Counter()),
    )
    ending = Ending(chat.end_ids, stop_strings.checked(stop) + chat.stop_strings, is_reply=True)
    return request, ending


def _context_full(size: str, task: Task) -> ContextFullError:
    return ContextFullError(
        f"the conversation is too long: {size}, and the model's context holds {task.max_length:,} tokens with the "
        "reply. Shorten it or start a new one"
    )
