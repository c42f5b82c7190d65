"""What is asked of a model's kind, of the texts that go into it, and of the numbers that come out."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from transformer_jax.arguments import checked_path as checked_path
from transformer_jax.arguments import checked_text as checked_text
from transformer_jax.errors import InputError
from transformer_jax.tasks import Task, Translation
from transformer_jax.tasks.texts import Where

SomeTask = TypeVar("SomeTask", bound=Task)

OVERFLOW = "the model overflows: its results are NaN or infinite, so some of its weights are too large or not finite"


def required(task: Task, task_type: type[SomeTask], action: str) -> SomeTask:
    """A model's task. It is an error if that is not of the type that `action` needs."""
    if not isinstance(task, task_type):
        raise InputError(f"{action} needs a model of the kind {task_type.kind}, and this one's is {task.kind}")
    return task


def in_direction(task: SomeTask, source_language: str, target_language: str) -> SomeTask:
    """The task in the direction that a caller chose. Only a translator has one."""
    source_language = checked_text(source_language, "the source language")
    target_language = checked_text(target_language, "the target language")
    if isinstance(task, Translation):
        return task.in_direction(source_language, target_language)
    if source_language or target_language:
        required(task, Translation, "a source or target language")
    return task


def checked_texts(texts: Iterable[str], where: Where) -> list[str]:
    """A list from any iterable of strings, such as a generator or a table's column."""
    check_is_list(texts)
    return [checked_text(text, where(index)) for index, text in enumerate(texts)]


def check_is_list(texts: Iterable) -> None:
    if isinstance(texts, str):
        raise TypeError("give a list of strings, not one string")
    if isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1 or not isinstance(texts, Iterable):
        # A dict or a whole table would give the names of its columns.
        raise InputError(f"give a list of strings or one column of a table, not a {type(texts).__name__}")


def require_finite(results: np.ndarray | float) -> None:
    if not np.isfinite(results).all():
        raise InputError(OVERFLOW)
