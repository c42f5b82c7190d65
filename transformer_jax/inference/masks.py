"""Filling in the masks of a text."""

import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import Float, PyTree

from transformer_jax.errors import InputError
from transformer_jax.inference import encoder
from transformer_jax.inference.checks import checked_texts, require_finite
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.models.interface import has_output_layer
from transformer_jax.tasks import MaskedLanguageModel
from transformer_jax.tasks.texts import Where
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.weights.padding import unpadded

Logits = Float[np.ndarray, "masks vocab"]


class Candidate(NamedTuple):
    """A token that could stand in a mask's place."""

    text: str  # as it would be written there
    probability: float  # among all the tokens of the vocabulary
    token: int


def fill(model: DeviceModel, task: MaskedLanguageModel, texts: Sequence[str], where: Where) -> list[str]:
    """Each text with its likeliest token for each mask.

    The tokens go into the text as it was given: decoding it anew would lose its case, accents and spacing.
    """
    filled = list(texts)
    for index, logits in _mask_logits(model, task, texts, where):
        tokens = _of_text(logits, task.tokenizer).argmax(-1).tolist()
        so_far, *later_parts = task.split_at_masks(texts[index])
        for token, part in zip(tokens, later_parts, strict=True):
            so_far += _as_written_after(so_far, task.tokenizer, token) + part
        filled[index] = so_far
    return filled


def candidates(
    model: DeviceModel, task: MaskedLanguageModel, texts: Sequence[str], wanted: int | Sequence[str], where: Where
) -> list[list[list[Candidate]]]:
    """For each mask of each text, its candidates from the likeliest on: as many as `wanted`, or those words."""
    tokenizer = task.tokenizer
    wanted = _checked_wanted(wanted)
    found: list[list[list[Candidate]]] = [[] for _ in texts]
    for index, logits in _mask_logits(model, task, texts, where):
        parts_before = task.split_at_masks(texts[index])[:-1]
        for before, mask_logits in zip(parts_before, logits, strict=True):
            if isinstance(wanted, int):
                tokens = _likeliest(_of_text(mask_logits, tokenizer), wanted)
            else:
                tokens = [_token_after(before, tokenizer, word, where(index)) for word in wanted]
            probabilities = np.exp(mask_logits - np.logaddexp.reduce(mask_logits, dtype=np.float64))
            of_mask = [
                Candidate(_as_written_after(before, tokenizer, token), float(probabilities[token]), token)
                for token in tokens
            ]
            found[index].append(sorted(of_mask, key=lambda candidate: -candidate.probability))
    return found


def _checked_wanted(wanted: int | Sequence[str]) -> int | list[str]:
    if not isinstance(wanted, numbers.Number):
        return checked_texts(wanted, lambda index: f"candidate {index + 1}")  # type: ignore[arg-type]
    if isinstance(wanted, bool) or not isinstance(wanted, numbers.Integral) or wanted < 1:
        raise InputError(f"candidates must be a whole number from 1 or a list of words, not {wanted!r}")
    return int(wanted)


def _mask_logits(
    model: DeviceModel, task: MaskedLanguageModel, texts: Sequence[str], where: Where
) -> Iterator[tuple[int, Logits]]:
    """Each text's index and the logits at its masks. A module that can make only those logits makes no others."""
    module = model.module
    has_head = has_output_layer(module) and hasattr(module, "logits")
    inputs = encoder.whole_inputs(task, texts, where)
    for index, output in encoder.run(model, "hidden" if has_head else "__call__", inputs, task.max_length):
        at_masks = output[np.equal(inputs[index].tokens, task.tokenizer.mask_id)]
        logits = np.asarray(_logits(module, model.variables, at_masks)) if has_head else at_masks
        require_finite(logits)
        yield index, logits


@functools.partial(jax.jit, static_argnums=0)
def _logits(module: nn.Module, variables: PyTree, hidden: Float[np.ndarray, "masks width"]) -> Any:
    return module.apply(unpadded(variables), hidden, method="logits")


def _of_text(logits: Logits, tokenizer: Tokenizer) -> Logits:
    """The logits with none for the tokens that stand for no text."""
    kept = logits[..., : tokenizer.vocab_size].copy()
    kept[..., list(tokenizer.special_ids)] = -np.inf
    return kept


def _likeliest(logits: Float[np.ndarray, " vocab"], count: int) -> list[int]:
    tokens = np.argsort(-logits, kind="stable")[:count]
    return tokens[np.isfinite(logits[tokens])].tolist()


def _token_after(text: str, tokenizer: Tokenizer, word: str, place: str) -> int:
    """The one token that a word is when it follows a text. Many vocabularies make the space before it part of it."""
    without_word, with_word = tokenizer.encode([text.removesuffix(" "), text + word])
    if not with_word or with_word[:-1] != without_word or with_word[-1] in tokenizer.special_ids:
        raise InputError(f"{place}: the candidate {word!r} is not one token of this model, and a mask stands for one")
    return with_word[-1]


def _as_written_after(text: str, tokenizer: Tokenizer, token: int) -> str:
    """A token that starts a word keeps its space only where it would run into the word before, as after a mask."""
    once, twice = tokenizer.decode([[token], [token, token]])
    written = twice.removeprefix(once)  # as within a text, with its space and without WordPiece's ##
    ends_in_word = text[-1:].lower() != text[-1:].upper()  # the scripts that have case part their words by spaces
    if ends_in_word and written.lstrip()[:1].isalnum():
        return written
    return written.lstrip(" ") or written
