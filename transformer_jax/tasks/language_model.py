"""Language modelling: a decoder predicts each next token, of a document or of the answer to a prompt.

          a document                 a prompt and its answer
input     START A   dog .            START 2+2 =  4
label     A     dog .   END          2+2   =   4  END
weight    1     1   1   1            0     0   1  1
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from transformer_jax.data import packing
from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.example_format import DOCUMENTS_OR_PROMPTS
from transformer_jax.data.packed import PackedCorpus, PackedRows
from transformer_jax.data.prepared import PreparedCorpus
from transformer_jax.data.store import Lengths, input_sizes
from transformer_jax.tasks.continuations import encode_continuations
from transformer_jax.tasks.likelihood import Likelihood
from transformer_jax.tasks.samples import document_sample
from transformer_jax.tasks.task import Prompt, Task
from transformer_jax.tasks.texts import Where, encode_within
from transformer_jax.tasks.tokenizing import Encoded
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.borrowed import Framing
from transformer_jax.tokenizers.trained import SentencePieceTokenizer
from transformer_jax.tokenizers.vocabulary import VocabularyPlan

MOSTLY_SCORED = 0.9  # from this share of the tokens on, skipping the others saves too little to pay for sorting them


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModel(Task):
    """The task of a decoder, on documents or on pairs of a prompt and an answer."""

    kind = "decoder"
    example_format = DOCUMENTS_OR_PROMPTS
    framing = Framing(needs_start=False, needs_end=False)

    @classmethod
    def train_tokenizer(cls, corpus: Corpus, plan: VocabularyPlan) -> Tokenizer:
        return SentencePieceTokenizer.train(document_sample(corpus), plan, sentences=False)

    def frame(self, ids: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        if len(ids) == 2:
            prompt, answer = ids
            return self.tokenizer.as_prompt(prompt), [*answer, self.tokenizer.end_id]
        document = self.tokenizer.as_document(ids[0])
        return document[:1], document[1:]

    def prompts(self, texts: Sequence[str], where: Where, new_tokens: int = 0) -> list[Prompt]:
        room = self.max_length - self.tokenizer.prompts_need_start - new_tokens
        encoded = encode_within(self.tokenizer, texts, room, where)
        return [Prompt(self.tokenizer.as_prompt(ids), None, self.tokenizer.end_ids) for ids in encoded]

    def _encode_to_score(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally]) -> list[Encoded]:
        """No end token is added. A single text continues an empty context, and may have any length."""
        if len(examples[0].texts) == 2:
            return encode_continuations(self.tokenizer, examples, self.max_length, tallies)
        texts = [example.texts[0] for example in examples]
        all_ids = self.tokenizer.encode(texts)
        tallies[0].add(texts, lambda index: examples[index].where, all_ids)
        start = self.tokenizer.as_prompt([])
        return [Encoded(start, ids, len(text.encode())) for text, ids in zip(texts, all_ids, strict=True)]

    def row_shape(self, lengths: Lengths, paired: bool, window: int) -> packing.RowShape:
        if not paired:
            return packing.RowShape(window, is_window=True)
        sizes = input_sizes(lengths)
        return packing.RowShape(*packing.row_lengths(sizes, np.zeros_like(sizes)))

    def pack(self, lengths: Lengths, paired: bool, shape: packing.RowShape, training: bool) -> packing.Packing:
        sizes = input_sizes(lengths)
        if paired:
            return packing.pack_whole(sizes, np.zeros_like(sizes), shape.length, 0)
        pack_documents = packing.pack_running if training else packing.pack_windows
        return pack_documents(sizes, shape.length, overhead=0)

    def batch(self, rows: PackedRows) -> Batch:
        tokens = rows.tokens()
        if self._starts_every_window:
            tokens = rows.with_first(tokens, self.tokenizer.start_id)
        inputs = self.inputs([tokens], [rows.segment_ids])
        return Batch(inputs, rows.tokens(shift=1), rows.is_scored(shift=1).astype(np.float32))

    @property
    def _starts_every_window(self) -> bool:
        """Whether the model was pretrained with a start token at the head of every row, even within a document."""
        conventions = self.tokenizer.conventions
        return bool(conventions and conventions.start_every_window and self.tokenizer.documents_need_start)

    def for_data(self, data: PackedCorpus | PreparedCorpus) -> Self:
        """Prompts and a user's turns need no logits."""
        return dataclasses.replace(self, skip_unscored=data.scored_share < MOSTLY_SCORED)

    def validation_metrics(self, likelihood: Likelihood) -> dict[str, float]:
        return super().validation_metrics(likelihood) | {"bits_per_byte": likelihood.bits_per_byte}
