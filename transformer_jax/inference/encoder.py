"""What an encoder gives for a text: hidden states, and tokens for its masks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import Float, PyTree

from transformer_jax.engine.planning import bucket
from transformer_jax.errors import InputError
from transformer_jax.inference.checks import require_finite
from transformer_jax.inference.shapes import padded
from transformer_jax.models.interface import has_output_layer
from transformer_jax.tasks import Task
from transformer_jax.tasks.masked_language_model import MASK_TEXT
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers.base import Tokenizer

BATCH_TOKENS = 4096


def hidden_states(
    task: Task, module: nn.Module, variables: PyTree, texts: Sequence[str], where: Where
) -> list[Float[np.ndarray, "tokens width"]]:
    """The last layer's output for each text, with its start and end tokens."""
    if not hasattr(module, "hidden"):
        raise InputError(
            f"{type(module).__name__} gives no hidden states: it needs a method hidden(tokens, segment_ids)"
        )
    return list(_run(task, module, "hidden", variables, _sequences(task, texts, where)))


def fill_masks(task: Task, module: nn.Module, variables: PyTree, texts: Sequence[str], where: Where) -> list[str]:
    """Each text with its likeliest token for each `[MASK]`.

    The tokens go into the text as it was given: decoding it anew would lose its case, accents and spacing.
    """
    tokenizer = task.tokenizer
    filled = []
    for text, logits in zip(texts, _mask_logits(task, module, variables, _sequences(task, texts, where)), strict=True):
        require_finite(logits)
        logits[:, list(tokenizer.special_ids)] = -np.inf
        tokens = logits[:, : tokenizer.vocab_size].argmax(-1).tolist()
        so_far, *later_parts = text.split(MASK_TEXT)
        for token, part in zip(tokens, later_parts, strict=True):
            so_far += _as_written_after(so_far, tokenizer, token) + part
        filled.append(so_far)
    return filled


def _sequences(task: Task, texts: Sequence[str], where: Where) -> list[list[int]]:
    prompts = task.prompts(texts, where)
    task.warn_unknown(texts, where)
    return [prompt.tokens for prompt in prompts]


def _mask_logits(
    task: Task, module: nn.Module, variables: PyTree, sequences: Sequence[list[int]]
) -> Iterator[Float[np.ndarray, "masks vocab"]]:
    """For each sequence, the logits at its masks. A module that can turn hidden states into logits makes only those."""
    has_head = has_output_layer(module) and hasattr(module, "logits")
    outputs = _run(task, module, "hidden" if has_head else "__call__", variables, sequences)
    for ids, output in zip(sequences, outputs, strict=True):
        at_masks = output[np.equal(ids, task.tokenizer.mask_id)]
        yield np.array(module.apply(variables, at_masks, method="logits")) if has_head else at_masks


def _run(
    task: Task, module: nn.Module, method: str, variables: PyTree, sequences: Sequence[list[int]]
) -> Iterator[np.ndarray]:
    """What a method of the module gives for each sequence's tokens, in float32."""
    length = bucket(max(map(len, sequences), default=1), task.max_length)
    rows = 1 if len(sequences) == 1 else max(1, BATCH_TOKENS // length)
    for start in range(0, len(sequences), rows):
        group = sequences[start : start + rows]
        tokens, lengths = padded(group, rows, length)
        segment_ids = (np.arange(length) < lengths[:, None]).astype(np.int32)
        outputs = np.asarray(_apply(module, method, variables, task.inputs([tokens], [segment_ids])), np.float32)
        for row, ids in zip(outputs, group, strict=False):
            require_finite(row[: len(ids)])
            yield row[: len(ids)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(module: nn.Module, method: str, variables: PyTree, inputs: dict[str, Any]) -> Any:
    return module.apply(variables, **inputs, method=method)


def _as_written_after(text: str, tokenizer: Tokenizer, token: int) -> str:
    """A token that starts a word keeps its space only where it would run into the word before, as after a mask."""
    once, twice = tokenizer.decode([[token], [token, token]])
    written = twice.removeprefix(once)  # as within a text, with its space and without WordPiece's ##
    ends_in_word = text[-1:].lower() != text[-1:].upper()  # the scripts that have case part their words by spaces
    if ends_in_word and written.lstrip()[:1].isalnum():
        return written
    return written.lstrip(" ") or written
