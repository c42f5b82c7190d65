"""From what a user gives `generate`, texts or token ids, to the ids that the model reads."""

import logging
import numbers
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from transformer_jax.errors import InputError
from transformer_jax.inference.checks import check_is_list, checked_text
from transformer_jax.tasks import Task
from transformer_jax.tasks.texts import Where, encode_within
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

TextOrIds = str | Sequence[int]


def checked_prompts(prompts: Iterable[TextOrIds], where: Where) -> list[TextOrIds]:
    """A list from any iterable of prompts, such as a table's column or an array of ids `[prompts, length]`."""
    if isinstance(prompts, np.ndarray | jax.Array) and prompts.ndim == 2 and np.issubdtype(prompts.dtype, np.integer):
        prompts = prompts.tolist()
    check_is_list(prompts)
    return [checked_prompt(prompt, where(index)) for index, prompt in enumerate(prompts)]


def checked_prompt(prompt: Any, name: str) -> TextOrIds:
    """A plain string, or a list of plain ints."""
    ids = prompt.tolist() if getattr(prompt, "ndim", 0) == 1 else prompt
    if not isinstance(ids, list | tuple):
        if _is_id(prompt):
            raise InputError(f"{name}: {prompt} is not a string, and each prompt's token ids go in a list")
        return checked_text(prompt, name)
    if not ids or not all(map(_is_id, ids)):
        raise InputError(f"{name}: {reprlib.repr(prompt)} is not a string or a list of token ids")
    return list(map(int, ids))


def _is_id(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def encode(
    task: Task, prompts: Sequence[TextOrIds], where: Where, new_tokens: int, special_tokens: bool
) -> list[list[int]]:
    """The ids of each prompt, with room for `new_tokens` after them. A text may get a start token, and ids do not."""
    indices = [index for index, prompt in enumerate(prompts) if isinstance(prompt, str)]
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]

    def where_text(index: int) -> str:
        return where(indices[index])

    if special_tokens:
        encoded = _with_special_tokens(task, texts, where_text, new_tokens)
    else:
        encoded = [list(prompt.tokens) for prompt in task.prompts(texts, where_text, new_tokens)]
    of_texts = iter(encoded)
    return [
        next(of_texts) if isinstance(prompt, str) else _checked_ids(task, prompt, where(index), new_tokens)
        for index, prompt in enumerate(prompts)
    ]


def _with_special_tokens(task: Task, texts: Sequence[str], where: Where, new_tokens: int) -> list[list[int]]:
    tokenizer = task.tokenizer
    encoded = encode_within(tokenizer, texts, task.max_length - new_tokens, where, special_tokens=True)
    framed = [ids if ids[:1] == [tokenizer.start_id] else tokenizer.as_prompt(ids) for ids in encoded]
    return [_checked_ids(task, ids, where(index), new_tokens) for index, ids in enumerate(framed)]


def _checked_ids(task: Task, ids: Sequence[int], name: str, new_tokens: int) -> list[int]:
    vocab_size = task.tokenizer.vocab_size
    room = task.max_length - new_tokens
    if len(ids) > room:
        raise InputError(f"{name}: {len(ids):,} tokens, but the model has room for {room:,} tokens; split it")
    for token_id in ids:
        if not 0 <= token_id < vocab_size:
            raise InputError(f"{name}: {token_id} is no token id of this model, whose last is {vocab_size - 1}")
    return list(ids)


def warn_of_special_tokens(tokenizer: Tokenizer, prompts: Sequence[TextOrIds], where: Where) -> bool:
    """Says so if a prompt spells a special token, which stays text. Returns whether one does."""
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str) and (match := tokenizer.special_pattern.search(prompt)):
            log.warning(
                f"{where(index)}: {match.group()} is read as plain text. To read special tokens, give "
                "--special-tokens (in Python, special_tokens=True). For a conversation, use chat."
            )
            return True
    return False
