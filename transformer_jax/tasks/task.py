"""`Task`: what every task must say, and what all of them share."""

import abc
import dataclasses
import logging
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import Int, PyTree

from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.example import Examples
from transformer_jax.data.example_format import ExampleFormat
from transformer_jax.data.packed import PackedCorpus, PackedRows, Tokens
from transformer_jax.data.packing import Packing, RowShape
from transformer_jax.data.prepared import PreparedCorpus
from transformer_jax.data.store import Lengths, Summary, TokenStore
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.errors import InputError
from transformer_jax.evaluation.bleu import Scorer
from transformer_jax.kernels.dropout import Seeds
from transformer_jax.tasks.likelihood import Likelihood, likelihood
from transformer_jax.tasks.loss import BatchLoss, batch_loss
from transformer_jax.tasks.preparing import held_out_sample, prepare_corpora
from transformer_jax.tasks.texts import MAX_TOKEN_CHARACTERS, Where
from transformer_jax.tasks.tokenizing import Encoded, Tokenizing, holds_pairs, report_unknown
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.borrowed import Framing, borrow
from transformer_jax.tokenizers.placeholders import Protected
from transformer_jax.tokenizers.vocabulary import VocabularyPlan

log = logging.getLogger(__name__)

FRAME_TOKENS = 2  # framing adds at most a start and an end token to a text


class Prompt(NamedTuple):
    """A prompt is what a model is given at inference, framed as in training."""

    tokens: list[int]  # a translator's source, the text that a language model continues, or an encoder's text
    start_token: int | None  # the decoder's first input, where `tokens` go to an encoder
    end_ids: tuple[int, ...]  # any of these ends the output
    forced_token: int | None = None  # starts a translator's output
    protected: Protected | None = None  # what was taken out of a translator's source, to go back into its output


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """A task says what an example means, for training, validation and inference alike.

    An example goes through `encode`, `pack`, `batch`, `augment` and `loss`. A user's text goes through `prompts`.
    Tasks with the same settings and the same tokenizer object are equal, so one can be a static argument of `jax.jit`.
    """

    kind: ClassVar[str]  # the `model.kind` that has this task
    example_format: ClassVar[ExampleFormat]  # how a corpus's columns are read
    framing: ClassVar[Framing]  # what an export of another model's tokenizer must add to a text
    translates: ClassVar[bool] = False  # whether it searches for an output, which is compared with a reference
    empty_is: ClassVar[str] = "empty"  # what the log calls an example that has nothing to learn from
    limits_documents: ClassVar[bool] = False  # whether `encode` holds a single text to `max_length`, as it does a pair

    tokenizer: Tokenizer
    max_length: int  # of a sequence, in tokens
    vocab_size: int  # the model's, which may be larger than the tokenizer's
    label_smoothing: float = 0.0
    rdrop: float = 0.0
    row_kernels: bool = False  # whether the loss may use a Pallas kernel
    skip_unscored: bool = False  # whether the loss makes no logits for tokens of weight 0. `for_data` decides

    # Before there is a tokenizer.

    @classmethod
    @abc.abstractmethod
    def train_tokenizer(cls, corpus: Corpus, plan: VocabularyPlan) -> Tokenizer:
        """A new tokenizer, trained on an even sample of the corpus."""

    @classmethod
    def borrow_tokenizer(cls, tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
        """Another model's tokenizer, for a new model of this corpus. One that lacks a needed token is refused."""
        return borrow(tokenizer, cls.framing)

    @classmethod
    def splits_sentences(cls, corpus: Corpus) -> bool | None:
        """`decode.split_sentences` for a model trained on this corpus, or None where that setting means nothing."""
        return None

    @classmethod
    def inputs(cls, sequences: Sequence[Tokens], segment_ids: Sequence[Tokens]) -> dict[str, Tokens]:
        """A module's keyword arguments, from the rows of each sequence that it reads and their segment ids."""
        return {"tokens": sequences[0], "segment_ids": segment_ids[0]}

    @classmethod
    def synthetic_batch(cls, vocab_size: int, sentence_ids: Tokens) -> Batch:
        """Full rows of random tokens. A task on sentences has these segment ids, and any other a document to a row."""
        _, tokens, labels = random_tokens(vocab_size, sentence_ids.shape)
        inputs = cls.inputs([tokens], [np.ones(tokens.shape, np.int32)])
        return Batch(inputs, labels, np.ones(labels.shape, np.float32))

    @classmethod
    def segment_ids(cls, batch: Batch) -> tuple[Tokens, Tokens]:
        """The segment ids of a batch's sources and of its targets. With one sequence, the two are the same."""
        ids = np.asarray(batch.inputs["segment_ids"])
        return ids, ids

    # From text to tokens.

    def clean(self, text: str) -> str:
        """A prompt, or an example's first text, spelt as the model reads it."""
        return text

    @abc.abstractmethod
    def frame(self, ids: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """The context and the target of an example, with their special tokens, from the tokens of its texts."""

    @abc.abstractmethod
    def prompts(self, texts: Sequence[str], where: Where, new_tokens: int = 0) -> list[Prompt]:
        """Each text as the model is given it. One that is too long, or leaves no room for `new_tokens`, is refused."""

    def output_texts(self, prompts: Sequence[Prompt], outputs: Sequence[Sequence[int]]) -> list[str]:
        """The text of each output of a decoder, with all that `prompts` took out of the input put back."""
        texts = self.tokenizer.decode(outputs)
        pairs = zip(prompts, texts, strict=True)
        return [prompt.protected.restore(text) if prompt.protected else text for prompt, text in pairs]

    def warn_unknown(self, texts: Sequence[str], where: Where) -> None:
        """Logs one warning if the tokenizer lacks some characters of these prompts."""
        unknown.warn(self.tokenizer, list(map(self.clean, texts)), where)

    def pair_length(self, context: int, target: int) -> int:
        """How many positions of a row a pair with parts of these lengths takes. Its last token is only a label."""
        return context + target - 1

    def longest_pair_length(self, first: int, second: int) -> int:
        """A bound on `pair_length` that holds for any tokenizer, from the lengths of the two texts before framing."""
        return first + second + FRAME_TOKENS

    def encode(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally] = ()) -> list[Encoded]:
        """Tokenises and frames some documents, or some pairs. Each side's unknown characters go to its tally."""
        sides = [[self.clean(example.texts[0]) for example in examples]]
        is_paired = len(examples[0].texts) == 2
        if is_paired:
            sides.append([example.texts[1] for example in examples])

        most_characters = self.max_length * MAX_TOKEN_CHARACTERS if is_paired else None
        encoders = self.tokenizer.encode, self.tokenizer.encode_targets
        ids = []
        for side, texts in enumerate(sides):
            shortened = [text[:most_characters] for text in texts]
            ids.append(encoders[side](shortened))
            if tallies:
                tallies[side].add(shortened, lambda index: examples[index].where, ids[side])
        return list(map(self._encode_pair if is_paired else self._encode_document, *sides, *ids))

    def encode_for_training(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally] = ()) -> list[Encoded]:
        """`encode`, with any noise that only training gets. An example's tokens depend on that example alone."""
        return self.encode(examples, tallies)

    def with_segmentation(self, number: int) -> Self:
        """The task that trains on one sampled segmentation of its texts, counted from 1."""
        raise InputError("data.segmentations is for a translator")

    def _encode_pair(self, first: str, second: str, first_ids: list[int], second_ids: list[int]) -> Encoded:
        context, target = self.frame((first_ids, second_ids))
        is_empty = not (first.strip() and second.strip())
        is_too_long = (
            self.pair_length(len(context), len(target)) > self.max_length
            or max(len(first), len(second)) > self.max_length * MAX_TOKEN_CHARACTERS
        )
        return Encoded(context, target, len(second.encode()), is_empty, is_too_long)

    def _encode_document(self, text: str, ids: list[int]) -> Encoded:
        context, target = self.frame((ids,))
        text_bytes = len(text.encode())
        if context[0] not in self.tokenizer.special_ids:  # with no start token, nothing predicts the first of the text
            text_bytes -= len(self.tokenizer.decode([context])[0].encode())
        return Encoded(context, target, text_bytes, is_empty=not text.strip(), is_too_long=False)

    def scorable(self, examples: Sequence[Example], name: str) -> list[Encoded]:
        """The examples as `Model.score` takes them. One that is too long is refused, and so is text that is unknown."""
        self.check_tokenizer()
        tallies = [unknown.Tally(self.tokenizer), unknown.Tally(self.tokenizer, targets=True)]
        encoded = self._encode_to_score(examples, tallies)
        for example, tokens in zip(examples, encoded, strict=True):
            if tokens.is_too_long:
                raise InputError(self.too_long(example))
        is_paired = len(examples[0].texts) > 1
        if report := report_unknown(name, tallies, ["first texts", "second texts"] if is_paired else ["text"]):
            log.warning(report)
        return encoded

    def too_long(self, example: Example) -> str:
        """The message for an example that is too long to be scored."""
        return f"{example.where}: longer than the {self.max_length:,} tokens that the model takes"

    def _encode_to_score(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally]) -> list[Encoded]:
        """Most tasks score an example as they learn it."""
        return self.encode(examples, tallies)

    # From tokens to batches.

    @abc.abstractmethod
    def row_shape(self, lengths: Lengths, paired: bool, window: int) -> RowShape:
        """The rows that suit examples of these lengths. Documents are cut into segments of at most `window`."""

    @abc.abstractmethod
    def pack(self, lengths: Lengths, paired: bool, shape: RowShape, training: bool) -> Packing:
        """Which examples share a row. `shape` is the `row_shape`, or one that is shared with other corpora."""

    @abc.abstractmethod
    def batch(self, rows: PackedRows) -> Batch:
        """The inputs, labels and weights of some packed rows."""

    def training_data(self, corpus: Corpus, max_length: int, cache: TokenCache) -> PreparedCorpus:
        """The corpus without its empty and overlong examples. It is prepared once into `cache`, and read from there."""
        [data] = prepare_corpora([(self, corpus)], max_length, cache)
        return data

    def tokenizing(self, max_length: int, training: bool = True) -> Tokenizing:
        """How a corpus becomes tokens. Training leaves out the examples that it cannot use, and evaluation none."""
        self.check_tokenizer()
        limited = dataclasses.replace(self, max_length=max_length)
        return Tokenizing(
            encode=limited.encode_for_training if training else limited.encode,
            frame_document=self.frame if training and not self.limits_documents else None,
            tokenizer=self.tokenizer,
            key=self.cache_key,
            pair_roles=self.example_format.pair_roles,
            max_length=max_length,
            limits_documents=self.limits_documents,
            keep_all=not training,
        )

    @property
    def cache_key(self) -> object:
        """What tells this task's tokens from another's in the token cache, for one corpus and tokenizer."""
        return self.kind

    def describe(self, summary: Summary) -> str:
        """What the log says that a corpus holds."""
        unit = "pairs" if summary.paired else "document(s)"
        return f"{summary.examples:,} {unit}, {summary.scored_tokens:,} target tokens"

    def describe_losses(self, summary: Summary, max_length: int) -> str:
        """What the log says of the examples that could not be used whole. It is empty if there are none."""
        if not (summary.empty or summary.too_long):
            return ""
        return (
            f"Dropped {summary.empty:,} {self.empty_is} and {summary.too_long:,} too long (over {max_length} tokens)."
        )

    def evaluation_data(self, corpus: Corpus, window: int | None = None) -> PackedCorpus:
        """Every example exactly once, in memory. Documents are scored in windows of `window` tokens."""
        store = self.tokenizing(self.max_length, training=False).in_memory(corpus)
        return self._for_evaluation(store, corpus.name, window or self.max_length)

    def held_out_data(self, usable: Corpus, window: int, cache: TokenCache) -> PackedCorpus:
        """Like `evaluation_data`, for the `usable_held_out` of a corpus of any size. A large share is sampled."""
        store = held_out_sample(self.tokenizing(self.max_length, training=False), usable, cache)
        return self._for_evaluation(store, usable.name, window)

    def _for_evaluation(self, store: TokenStore, name: str, window: int) -> PackedCorpus:
        if losses := self.describe_losses(store.summary, self.max_length):
            log.warning(f"{name}: {losses}")
        paired = store.summary.paired
        shape = self.row_shape(store.lengths, paired, window)
        return PackedCorpus(store, self.pack(store.lengths, paired, shape, training=False), self.batch)

    def check_tokenizer(self) -> None:
        """Refuses a tokenizer with which the model cannot be trained or scored."""
        if self.tokenizer.vocab_size > self.vocab_size:
            raise InputError(
                f"the tokenizer has {self.tokenizer.vocab_size} tokens, but model.vocab_size is only {self.vocab_size}"
            )

    # On the devices.

    def for_data(self, data: PackedCorpus | PreparedCorpus) -> Self:
        """The task, set to compute the same loss in the way that is fastest on these rows."""
        return self

    @property
    def output_size(self) -> int:
        """How many logits a module must give at each position."""
        return self.tokenizer.vocab_size

    def augment(self, batch: Batch, seeds: Seeds) -> Batch:
        """The batch with the task's own noise, drawn from each row's seed. Most tasks have none."""
        return batch

    def loss(self, module: nn.Module, params: PyTree, batch: Batch, seeds: Seeds | None = None) -> BatchLoss:
        """The loss of any module on a batch, summed with the batch's weights. `seeds` switch dropout on."""
        return batch_loss(
            module,
            params,
            batch,
            seeds,
            vocab=self.output_size,
            smoothing=self.label_smoothing,
            rdrop=self.rdrop,
            row_kernels=self.row_kernels,
            skip_unscored=self.skip_unscored,
        )

    # Evaluation.

    def for_evaluation(self) -> Self:
        """The task without the settings of one run's training, so that the scores of any two runs compare."""
        return dataclasses.replace(self, label_smoothing=0.0, rdrop=0.0, row_kernels=False)

    def usable_held_out(self, held_out: Corpus, max_length: int) -> Corpus:
        """Examples that were held out of the training corpus, without those that training would drop."""

        def usable(examples: Examples) -> Examples:
            return (example for example in examples if self._is_usable(example, max_length))

        view = held_out.view(usable, ("usable", max_length if holds_pairs(held_out) else None))
        return dataclasses.replace(view, fingerprint_values=held_out.fingerprint_values)

    def _is_usable(self, example: Example, max_length: int) -> bool:
        if len(example.texts) == 1:
            return True
        first, second = example.texts
        if not (first.strip() and second.strip()):
            return False
        [first_ids] = self.tokenizer.encode([self.clean(first)])
        [second_ids] = self.tokenizer.encode_targets([second])
        return self.longest_pair_length(len(first_ids), len(second_ids)) <= max_length

    def scores(self, module: nn.Module, params: PyTree, data: PackedCorpus, rows: int, mesh: Mesh) -> dict[str, float]:
        """What `evaluate` reports of a corpus, which it scores in batches of `rows` rows."""
        return self.metrics(likelihood(self, module, params, data, rows, mesh))

    def validation_scores(
        self, module: nn.Module, params: PyTree, data: PackedCorpus, rows: int, mesh: Mesh
    ) -> dict[str, float]:
        """What a training run logs of its validation set."""
        return self.validation_metrics(likelihood(self, module, params, data, rows, mesh))

    def metrics(self, likelihood: Likelihood) -> dict[str, float]:
        """What `evaluate` reports of a corpus's likelihood."""
        return {"perplexity": likelihood.perplexity, "bits_per_byte": likelihood.bits_per_byte}

    def validation_metrics(self, likelihood: Likelihood) -> dict[str, float]:
        """What a training run logs of the validation set's likelihood."""
        return {"loss": likelihood.loss, "tokens": likelihood.tokens}

    def output_scorer(self, references: Sequence[str], bleu_tokenizer: str = "auto") -> Scorer | None:
        """What compares decoded outputs with these references, if the task has such scores."""
        return None

    def best_metric(self, has_outputs: bool) -> str:
        """The score that picks the best checkpoint. `has_outputs` says whether validation decodes any."""
        return "loss"


def random_tokens(vocab_size: int, shape: tuple[int, ...]) -> Int[np.ndarray, "3 rows length"]:
    """The sources, inputs and labels of a synthetic batch. Tokens 0 and 1 are left out, as they are special."""
    return np.random.default_rng(0).integers(2, vocab_size, (3, *shape), np.int32)
