"""Masked language modelling, as in BERT (Devlin et al., 2019): an encoder restores the tokens that were hidden.

input     START A MASK barks END
label     START A dog  barks END
weight    0     0 1    0     0
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np

from transformer_jax.data import packing
from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.example_format import DOCUMENTS_ONLY
from transformer_jax.data.packed import PackedRows
from transformer_jax.data.store import Lengths
from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import Seeds, fold
from transformer_jax.tasks.likelihood import Likelihood
from transformer_jax.tasks.samples import document_sample
from transformer_jax.tasks.task import FRAME_TOKENS, Prompt, Task
from transformer_jax.tasks.texts import Where, encode_within
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.borrowed import Framing
from transformer_jax.tokenizers.trained import SentencePieceTokenizer
from transformer_jax.tokenizers.vocabulary import VocabularyPlan

MASK_TEXT = "[MASK]"  # how a user writes the mask token of any model
NO_MASK = "a masked language model needs a tokenizer with a mask token"

MASK_RATE = 0.15  # the share of the tokens that are scored
MASKED_SHARE = 0.8  # of those, this share becomes the mask token
CHANGED_SHARE = 0.9  # and up to this share a random token. The rest stay as they are
DRAW_BITS = 24  # of a random number, as many as a float32 holds exactly


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedLanguageModel(Task):
    """The task of an encoder, on documents."""

    kind = "encoder"
    example_format = DOCUMENTS_ONLY
    framing = Framing(needs_start=True, needs_end=True)

    mask_rate: float = MASK_RATE

    @classmethod
    def train_tokenizer(cls, corpus: Corpus, plan: VocabularyPlan) -> Tokenizer:
        return SentencePieceTokenizer.train(document_sample(corpus), plan, sentences=False, mask=True)

    @classmethod
    def borrow_tokenizer(cls, tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
        if tokenizer.mask_id is None:
            raise InputError(NO_MASK)
        return super().borrow_tokenizer(tokenizer, corpus)

    def frame(self, ids: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        return [self.tokenizer.start_id], [*ids[0], self.tokenizer.end_id]

    def prompts(self, texts: Sequence[str], where: Where, new_tokens: int = 0) -> list[Prompt]:
        """Each mask in a text becomes the mask token."""
        prompts = []
        for index, text in enumerate(texts):
            context, target = self.frame([self._encode_with_masks(text, where(index))])
            prompts.append(Prompt(context + target, None, ()))
        return prompts

    def split_at_masks(self, text: str) -> list[str]:
        """The parts of a text around its masks, which are written `[MASK]` or as the model's vocabulary spells one."""
        if self.tokenizer.mask_id is not None:
            [own_spelling] = self.tokenizer.pieces([self.tokenizer.mask_id])
            text = text.replace(own_spelling, MASK_TEXT)
        return text.split(MASK_TEXT)

    def _encode_with_masks(self, text: str, place: str) -> list[int]:
        room = self.max_length - FRAME_TOKENS
        *before_masks, last = self.split_at_masks(text)
        parts = [*(part.removesuffix(" ") for part in before_masks), last]  # a word's token has the space before it
        ids, *later_parts = encode_within(self.tokenizer, parts, room, lambda _: place)
        for part in later_parts:
            if self.tokenizer.mask_id is None:
                raise InputError(f"{place}: this model's tokenizer has no token for {MASK_TEXT}")
            ids += [self.tokenizer.mask_id, *part]
        if len(ids) > room:
            raise InputError(f"{place}: {len(ids):,} tokens, but the model has room for {room:,} tokens")
        return ids

    def warn_unknown(self, texts: Sequence[str], where: Where) -> None:
        super().warn_unknown([" ".join(self.split_at_masks(text)) for text in texts], where)

    def check_tokenizer(self) -> None:
        super().check_tokenizer()
        if self.tokenizer.mask_id is None:
            raise InputError(NO_MASK)

    def row_shape(self, lengths: Lengths, paired: bool, window: int) -> packing.RowShape:
        return packing.RowShape(window, is_window=True)

    def pack(self, lengths: Lengths, paired: bool, shape: packing.RowShape, training: bool) -> packing.Packing:
        text_lengths = lengths.sum(axis=1, dtype=np.int32) - FRAME_TOKENS
        pack_documents = packing.pack_running if training else packing.pack_windows
        return pack_documents(text_lengths, shape.length, overhead=FRAME_TOKENS)

    def batch(self, rows: PackedRows) -> Batch:
        """Nothing is masked yet: the weights mark the tokens from which `augment` picks."""
        # Each segment stands between START and END, which take the places of the tokens on either side of it.
        tokens = rows.with_first(rows.tokens(), self.tokenizer.start_id)
        tokens = rows.with_last(tokens, self.tokenizer.end_id)
        is_text = (rows.segment_ids != 0) & ~np.isin(tokens, list(self.tokenizer.special_ids))
        return Batch(self.inputs([tokens], [rows.segment_ids]), tokens, is_text.astype(np.float32))

    def augment(self, batch: Batch, seeds: Seeds) -> Batch:
        """Picks the tokens to score, and hides most of them. It draws from the rows' seeds, so any mesh agrees."""
        assert self.tokenizer.mask_id is not None  # `check_tokenizer` has seen to it
        token_seeds = fold(seeds[:, None], jnp.arange(batch.labels.shape[1]))
        pick_draw, change_draw, token_draw = (fold(token_seeds, draw) >> (32 - DRAW_BITS) for draw in range(3))
        draws = 2**DRAW_BITS

        is_scored = (pick_draw < self.mask_rate * draws) & (batch.weights > 0)
        is_masked = change_draw < MASKED_SHARE * draws
        random_token = (token_draw % self.tokenizer.vocab_size).astype(jnp.int32)
        replacement = jnp.where(is_masked, self.tokenizer.mask_id, random_token)
        is_changed = is_scored & (change_draw < CHANGED_SHARE * draws)
        tokens = jnp.where(is_changed, replacement, batch.inputs["tokens"])
        return Batch(batch.inputs | {"tokens": tokens}, batch.labels, is_scored * batch.weights)

    def for_evaluation(self) -> Self:
        return dataclasses.replace(super().for_evaluation(), mask_rate=MASK_RATE)

    def metrics(self, likelihood: Likelihood) -> dict[str, float]:
        """There are no bits per byte, as a masked model gives a text as a whole no probability."""
        return {"perplexity": likelihood.perplexity}
