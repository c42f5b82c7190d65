"""What an encoder gives for a text: hidden states, and tokens for its masks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from transformer_jax.errors import InputError
from transformer_jax.inference.checks import require_finite
from transformer_jax.inference.shapes import Where, bucket, encode_within, padded
from transformer_jax.models import EncoderOnly, ModelConfig
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer

BATCH_TOKENS = 4096
MASK_TEXT = "[MASK]"


def masked_ids(config: ModelConfig, tokenizer: Tokenizer, texts: Sequence[str], where: Where) -> list[list[int]]:
    """Each text between the start and end tokens, with the mask token for each `[MASK]`."""
    room = config.max_length - 2
    sequences = []
    for index, text in enumerate(texts):
        # The space before a word is part of its token.
        parts = text.replace(f" {MASK_TEXT}", MASK_TEXT).split(MASK_TEXT)
        ids, *rest = encode_within(tokenizer, parts, room, lambda _, index=index: where(index))  # type: ignore[misc]
        for part in rest:
            if tokenizer.mask_id is None:
                raise InputError(f"{where(index)}: this model's tokenizer has no token for {MASK_TEXT}")
            ids += [tokenizer.mask_id, *part]
        if len(ids) > room:
            raise InputError(f"{where(index)}: {len(ids):,} tokens, but the model has room for {room:,} tokens")
        sequences.append([tokenizer.start_id, *ids, tokenizer.end_id])
    unknown.warn(tokenizer, [text.replace(MASK_TEXT, " ") for text in texts], where)
    return sequences


@functools.partial(jax.jit, static_argnums=0)
def _hidden(config: ModelConfig, variables: PyTree, tokens: Array, lengths: Array) -> Any:
    segment_ids = (np.arange(tokens.shape[1]) < lengths[:, None]).astype(np.int32)
    return EncoderOnly(config).apply(variables, tokens, segment_ids, method="hidden")


def hidden_states(config: ModelConfig, variables: PyTree, sequences: Sequence[list[int]]) -> Iterator[np.ndarray]:
    """`[tokens, width]` for each sequence."""
    width = bucket(max(map(len, sequences), default=1), config.max_length)
    rows = 1 if len(sequences) == 1 else max(1, BATCH_TOKENS // width)
    for start in range(0, len(sequences), rows):
        group = sequences[start : start + rows]
        states = np.asarray(_hidden(config, variables, *padded(group, rows, width)), np.float32)
        for row, ids in zip(states, group, strict=False):
            require_finite(row[: len(ids)])
            yield row[: len(ids)]


def fill_masks(
    config: ModelConfig, variables: PyTree, tokenizer: Tokenizer, texts: Sequence[str], where: Where
) -> list[str]:
    """The tokens go into the text as it was given: decoding it anew would lose its case, accents and spacing."""
    sequences = masked_ids(config, tokenizer, texts, where)
    filled = []
    for text, ids, states in zip(texts, sequences, hidden_states(config, variables, sequences), strict=True):
        logits = np.array(
            EncoderOnly(config).apply(variables, states[np.equal(ids, tokenizer.mask_id)], method="logits")
        )
        require_finite(logits)
        logits[:, list(tokenizer.special_ids)] = -np.inf
        text, *rest = text.split(MASK_TEXT)
        for token, after in zip(logits[:, : tokenizer.vocab_size].argmax(-1).tolist(), rest, strict=True):
            text += _as_written_after(text, tokenizer, token) + after
        filled.append(text)
    return filled


def _as_written_after(text: str, tokenizer: Tokenizer, token: int) -> str:
    """A token that starts a word keeps its space only where it would run into the word before, as after a mask."""
    once, twice = tokenizer.decode([[token], [token, token]])
    piece = twice.removeprefix(once)  # as within a text, with its space and without WordPiece's ##
    ends_in_word = text[-1:].lower() != text[-1:].upper()  # the scripts that have case part their words by spaces
    return piece if ends_in_word and piece.lstrip()[:1].isalnum() else piece.lstrip(" ") or piece
