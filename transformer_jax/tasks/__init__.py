"""A task is the one place that knows what an example means: how it is read, framed, packed, learned and scored."""

import dataclasses
from typing import Any

from transformer_jax.data.corpus import Corpus
from transformer_jax.models import ModelConfig
from transformer_jax.tasks.classification import Classification
from transformer_jax.tasks.conversations import Conversations
from transformer_jax.tasks.language_model import LanguageModel
from transformer_jax.tasks.loss import BatchLoss
from transformer_jax.tasks.masked_language_model import MASK_RATE, MaskedLanguageModel
from transformer_jax.tasks.task import Prompt, Task
from transformer_jax.tasks.translation import Translation
from transformer_jax.tokenizers.base import Tokenizer

__all__ = [
    "BatchLoss",
    "Classification",
    "Conversations",
    "LanguageModel",
    "MaskedLanguageModel",
    "Prompt",
    "Task",
    "Translation",
    "task_class",
    "task_for",
]

_TASKS: dict[str, type[Task]] = {task.kind: task for task in (Translation, LanguageModel, MaskedLanguageModel)}


def task_class(model: ModelConfig, corpus: Corpus | None = None) -> type[Task]:
    """The class of a model's task, on this corpus if one is given. It has what is needed before a tokenizer exists."""
    if corpus and corpus.holds_conversations:
        return Conversations
    if model.head == "classifier":
        return Classification
    return _TASKS[model.kind]


def task_for(
    model: ModelConfig,
    tokenizer: Tokenizer,
    label_smoothing: float = 0.0,
    rdrop: float = 0.0,
    mask_rate: float = MASK_RATE,
    corpus: Corpus | None = None,
) -> Task:
    """The task of a model with this tokenizer, on this `corpus`. The others are the `train` settings of those names."""
    task = task_class(model, corpus)
    offered = {
        "tokenizer": tokenizer,
        "max_length": model.max_length,
        "vocab_size": model.vocab_size,
        "labels": model.labels or (),
        "problem_type": model.problem_type,
        "token_types": model.token_types,
        "start_token": model.start_token,
        "row_kernels": model.row_kernels,
        "label_smoothing": label_smoothing,
        "rdrop": rdrop,
        "mask_rate": mask_rate,
    }
    settings: dict[str, Any] = {
        field.name: offered[field.name] for field in dataclasses.fields(task) if field.name in offered
    }
    return task(**settings)
