"""Classification: an encoder reads a text or a pair of texts, and gives its label at the first token.

input     START     Great film END
label     positive  -     -    -
weight    1         0     0    0

In the token store, an example's context is its first text, and its target is any second text and then the label.
"""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.data import packing
from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.example_format import LABELLED_TEXTS
from transformer_jax.data.labels import find_label, listed
from transformer_jax.data.packed import PackedCorpus, PackedRows, Tokens
from transformer_jax.data.store import Lengths, Summary, input_sizes
from transformer_jax.errors import InputError
from transformer_jax.tasks import encoder_inputs
from transformer_jax.tasks.accuracy import count_predictions
from transformer_jax.tasks.samples import document_sample
from transformer_jax.tasks.task import FRAME_TOKENS, Prompt, Task
from transformer_jax.tasks.texts import Where, encode_within
from transformer_jax.tasks.tokenizing import Encoded
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.borrowed import Framing
from transformer_jax.tokenizers.trained import SentencePieceTokenizer
from transformer_jax.tokenizers.vocabulary import VocabularyPlan

log = logging.getLogger(__name__)

SHORTEST_LIMIT = 6  # room for a pair's special tokens, and a token of each text


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(Task):
    """The task of an encoder with a classifier's head, on texts that have one label each."""

    kind = "encoder"
    example_format = LABELLED_TEXTS
    framing = Framing(needs_start=True, needs_end=True)
    limits_documents = True

    labels: tuple[str, ...]  # in the order of the logits
    problem_type: str = "single_label"
    token_types: int = 0  # how many the model has

    @classmethod
    def train_tokenizer(cls, corpus: Corpus, plan: VocabularyPlan) -> Tokenizer:
        return SentencePieceTokenizer.train(document_sample(corpus), plan, sentences=False, mask=True)

    @classmethod
    def synthetic_batch(cls, vocab_size: int, sentence_ids: Tokens) -> Batch:
        batch = super().synthetic_batch(vocab_size, sentence_ids)
        return batch._replace(labels=np.zeros_like(batch.labels))

    def frame(self, ids: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        framed = encoder_inputs.frame(self.tokenizer, ids, self.max_length)
        return framed.first, framed.second

    def prompts(self, texts: Sequence[str], where: Where, new_tokens: int = 0) -> list[Prompt]:
        """These are for results with a row for each token, so a text that is too long is refused, and not cut."""
        encoded = encode_within(self.tokenizer, texts, self.max_length - FRAME_TOKENS, where)
        return [
            Prompt(encoder_inputs.frame(self.tokenizer, [ids], self.max_length).tokens, None, ()) for ids in encoded
        ]

    def check_tokenizer(self) -> None:
        super().check_tokenizer()
        if self.problem_type != "single_label" or len(self.labels) < 2:
            raise InputError(
                "this model gives scores, and does not choose one of several labels, so it has no accuracy to train or "
                "evaluate. To fine-tune it as a classifier, name the column of labels with data.label"
            )

    def encode(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally] = ()) -> list[Encoded]:
        """A text that is too long is cut, as it is for `Model.classify`."""
        if self.max_length < SHORTEST_LIMIT:
            raise InputError(f"data.max_length={self.max_length} leaves a classifier no room for its text")
        texts = [example.texts for example in examples]
        for tally, side in zip(tallies, zip(*texts, strict=True), strict=False):
            tally.add(side, lambda index: examples[index].where)
        inputs = encoder_inputs.encoder_inputs(self.tokenizer, texts, self.max_length)
        return [
            Encoded(
                context=framed.first,
                target=[*framed.second, self._label_index(example)],
                text_bytes=len(example.label.encode()),
                is_empty=not "".join(example.texts).strip(),
                is_cut=framed.is_cut,
            )
            for example, framed in zip(examples, inputs, strict=True)
        ]

    def _label_index(self, example: Example) -> int:
        index = find_label(example.label, self.labels)
        if index is None:
            raise InputError(
                f"{example.where}: the label {example.label!r:.40} is not one that the model is trained on: "
                f"{listed(self.labels)}"
            )
        return index

    def row_shape(self, lengths: Lengths, paired: bool, window: int) -> packing.RowShape:
        return packing.RowShape(packing.tight_row_length(input_sizes(lengths)))

    def pack(self, lengths: Lengths, paired: bool, shape: packing.RowShape, training: bool) -> packing.Packing:
        sizes = input_sizes(lengths)
        return packing.pack_whole(sizes, np.zeros_like(sizes), shape.length, 0)

    def batch(self, rows: PackedRows) -> Batch:
        inputs = self.inputs([rows.tokens()], [rows.segment_ids])
        if self.token_types > 1:
            is_second_text = rows.is_scored()
            inputs["token_types"] = is_second_text.astype(np.int32) * self.tokenizer.second_text_type
        zeros = np.zeros_like(rows.segment_ids)
        labels = rows.with_first(zeros, rows.final_tokens())
        return Batch(inputs, labels, rows.with_first(zeros, 1).astype(np.float32))

    @property
    def output_size(self) -> int:
        return len(self.labels)

    @property
    def cache_key(self) -> object:
        return "classification", self.labels

    def describe(self, summary: Summary) -> str:
        unit = "pairs" if summary.paired else "texts"
        text_tokens = summary.tokens - summary.examples
        return f"{summary.examples:,} {unit} with {len(self.labels):,} labels, {text_tokens:,} tokens"

    def describe_losses(self, summary: Summary, max_length: int) -> str:
        losses = []
        if summary.empty:
            losses.append(f"Dropped {summary.empty:,} empty text(s).")
        if summary.cut:
            losses.append(f"Cut {summary.cut:,} text(s) to {max_length} tokens.")
        return " ".join(losses)

    def _is_usable(self, example: Example, max_length: int) -> bool:
        """An empty text is not, nor one whose label is so rare that training was left none."""
        if find_label(example.label, self.labels) is None:
            log.warning(f"{example.where} is left out: it was held out with every other {example.label!r:.40}.")
            return False
        return bool("".join(example.texts).strip())

    def scores(self, module: nn.Module, params: PyTree, data: PackedCorpus, rows: int, mesh: Mesh) -> dict[str, float]:
        counts = count_predictions(module, params, data, rows, mesh)
        return {"loss": counts.loss, "accuracy": counts.accuracy, "f1": counts.macro_f1}

    def validation_scores(
        self, module: nn.Module, params: PyTree, data: PackedCorpus, rows: int, mesh: Mesh
    ) -> dict[str, float]:
        return self.scores(module, params, data, rows, mesh)

    def best_metric(self, has_outputs: bool) -> str:
        """A classifier's loss rises as it grows sure of itself, and its accuracy hides the rare labels."""
        return "f1"
