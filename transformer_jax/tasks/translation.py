"""Translation: the encoder reads a source, and the decoder predicts its target.

source    A dog . END
input     START Ein  Hund .
label     Ein   Hund .    END
"""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from transformer_jax.data import packing
from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.example_format import TRANSLATION_PAIRS
from transformer_jax.data.packed import PackedRows, Tokens
from transformer_jax.data.store import Lengths
from transformer_jax.evaluation.bleu import Scorer
from transformer_jax.tasks import copying
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tasks.samples import LINE_CHARACTERS, even_sample, text_lines, tokenizer_sample
from transformer_jax.tasks.sentences import SINGLE_SHARE, single_sentence_share
from transformer_jax.tasks.sources import SourceReader, split_prefix
from transformer_jax.tasks.task import FRAME_TOKENS, Prompt, Task, random_tokens
from transformer_jax.tasks.texts import Where, encode_within
from transformer_jax.tasks.tokenizing import Encoded
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.borrowed import Framing
from transformer_jax.tokenizers.conventions import clean
from transformer_jax.tokenizers.direction import Direction, choose_direction
from transformer_jax.tokenizers.placeholders import SLOTS, Protected, is_plain_pair, protect
from transformer_jax.tokenizers.sampling import SubwordSampler
from transformer_jax.tokenizers.trained import SentencePieceTokenizer
from transformer_jax.tokenizers.vocabulary import VocabularyPlan

log = logging.getLogger(__name__)

SAMPLED_SOURCES = 10_000  # at most this many decide whether a corpus is one of single sentences


@dataclasses.dataclass(frozen=True, kw_only=True)
class Translation(Task):
    """The task of an encoder-decoder, on pairs of a source and a target."""

    kind = "encoder-decoder"
    example_format = TRANSLATION_PAIRS
    framing = Framing(needs_start=False, needs_end=True)
    translates = True

    start_token: int  # the decoder's first input, unless a language takes its place
    source_language: str = ""  # this and the next: empty for the model's own
    target_language: str = ""
    segmentation: int = 0  # which sampled one training gets; 0: the tokenizer's own

    @classmethod
    def train_tokenizer(cls, corpus: Corpus, plan: VocabularyPlan) -> Tokenizer:
        """Both sides of a pair are taken together, so that the sample favours neither language."""
        pairs = tokenizer_sample(_short_pairs(corpus))
        if _drops_spans(pairs):
            return SentencePieceTokenizer.train(text_lines(pairs, corpus.name), plan, sentences=True)
        lines = text_lines((_protected_pair(*pair) for pair in pairs), corpus.name)
        with_slots = dataclasses.replace(plan, symbols=tuple(dict.fromkeys([*SLOTS, *plan.symbols])))
        return _keeping_placeholders(SentencePieceTokenizer.train(lines, with_slots, sentences=True), pairs)

    @classmethod
    def borrow_tokenizer(cls, tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
        tokenizer = super().borrow_tokenizer(tokenizer, corpus)
        if tokenizer.decode(tokenizer.encode_targets(SLOTS)) != list(SLOTS):  # T5's has no braces
            log.warning("This tokenizer cannot spell {0}, so placeholders and URLs are translated like other text.")
            return tokenizer
        pairs = tokenizer_sample(_short_pairs(corpus))
        return tokenizer if _drops_spans(pairs) else _keeping_placeholders(tokenizer, pairs)

    @classmethod
    def splits_sentences(cls, corpus: Corpus) -> bool:
        sources = even_sample((example.texts[0] for example in corpus.read()), SAMPLED_SOURCES)
        share = single_sentence_share(sources)
        splits = share >= SINGLE_SHARE
        log.info(
            f"{share:.1%} of the sources are single sentences, so the model will translate a line "
            f"{'sentence by sentence' if splits else 'whole'}. decode.split_sentences overrides that."
        )
        return splits

    @classmethod
    def inputs(cls, sequences: Sequence[Tokens], segment_ids: Sequence[Tokens]) -> dict[str, Tokens]:
        return {
            "source": sequences[0],
            "target": sequences[1],
            "source_segment_ids": segment_ids[0],
            "target_segment_ids": segment_ids[1],
        }

    @classmethod
    def synthetic_batch(cls, vocab_size: int, sentence_ids: Tokens) -> Batch:
        source, target, labels = random_tokens(vocab_size, sentence_ids.shape)
        inputs = cls.inputs([source, target], [sentence_ids, sentence_ids])
        return Batch(inputs, labels, np.ones(labels.shape, np.float32))

    @classmethod
    def segment_ids(cls, batch: Batch) -> tuple[Tokens, Tokens]:
        return np.asarray(batch.inputs["source_segment_ids"]), np.asarray(batch.inputs["target_segment_ids"])

    def in_direction(self, source_language: str, target_language: str) -> Self:
        """The task between two languages, each empty for the model's own. An unknown or missing one is refused."""
        choose_direction(self.tokenizer, source_language, target_language)
        return dataclasses.replace(self, source_language=source_language, target_language=target_language)

    @functools.cached_property
    def direction(self) -> Direction:
        return choose_direction(self.tokenizer, self.source_language, self.target_language)

    @property
    def decoder_start(self) -> int:
        """The decoder's first input."""
        language = self.direction.start_token
        return self.start_token if language is None else language

    def clean(self, text: str) -> str:
        return self.tokenizer.clean_source(text)

    def frame(self, ids: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        source, target = ids
        return self._frame_source(source), self.direction.frame_target(self.tokenizer.as_target(target))

    def _frame_source(self, ids: list[int]) -> list[int]:
        return self.direction.frame_source(self.tokenizer.as_source(ids))

    def encode(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally] = ()) -> list[Encoded]:
        if self.direction.languages:
            for example in examples:
                self.direction.check_tag(self.clean(example.texts[0]), example.where)
        if self.tokenizer.keeps_placeholders:
            examples = list(map(self._protect_example, examples))
        return super().encode(examples, tallies)

    def encode_for_training(self, examples: Sequence[Example], tallies: Sequence[unknown.Tally] = ()) -> list[Encoded]:
        taught = list(map(self._with_placeholders, examples)) if self.tokenizer.keeps_placeholders else examples
        encoded = self.encode(taught, tallies)
        for index, example in enumerate(examples):
            if encoded[index].is_too_long and taught[index] != example:  # it may fit without them
                [encoded[index]] = self.encode([example])
        return list(map(self._sampled, encoded)) if self.segmentation else encoded

    def with_segmentation(self, number: int) -> Self:
        return dataclasses.replace(self, segmentation=number)

    @property
    def cache_key(self) -> object:
        return (self.kind, self.segmentation) if self.segmentation else self.kind

    @functools.cached_property
    def _sampler(self) -> SubwordSampler:
        return SubwordSampler(self.tokenizer, self.segmentation)

    def _sampled(self, pair: Encoded) -> Encoded:
        """The pair in this task's segmentation, unless that would no longer fit a row."""
        source = self._sampler.sample(pair.context)
        target = self._sampler.sample(pair.target)
        fits = self.pair_length(len(source), len(target)) <= self.max_length
        return dataclasses.replace(pair, context=source, target=target) if fits else pair

    def _with_placeholders(self, example: Example) -> Example:
        """The example with the made-up placeholders that teach copying, if it is one of those that get any."""
        assert self.tokenizer.conventions
        source, target = example.texts
        prefix, rest = split_prefix(self.tokenizer, source)
        taught = copying.with_placeholders(rest, target, self.tokenizer.conventions.lexicon)
        return example if taught == (rest, target) else example._replace(texts=(prefix + taught[0], taught[1]))

    def _is_usable(self, example: Example, max_length: int) -> bool:
        """Its length counts as `encode` reads it, where a slot may take more tokens than its span or fewer."""
        return super()._is_usable(self._protect_example(example), max_length)

    def _protect_example(self, example: Example) -> Example:
        source, target = example.texts
        if is_plain_pair(self.clean(source), target):
            return example
        source, protected = self._protect(source)
        return example._replace(texts=(source, protected.protect_target(target) if protected else target))

    def _protect(self, source: str) -> tuple[str, Protected | None]:
        """A source as the model reads it, and its placeholders if the model has learned to keep them."""
        source = self.clean(source)
        if not self.tokenizer.keeps_placeholders:
            return source, None
        prefix, rest = split_prefix(self.tokenizer, source)
        protected = protect(rest)
        return prefix + protected.text, protected

    def prompts(self, texts: Sequence[str], where: Where, new_tokens: int = 0) -> list[Prompt]:
        """The output has a row of its own, so `new_tokens` take no room from a source."""
        protected_texts = list(map(self._protect, texts))
        texts = [text for text, _ in protected_texts]
        for index, text in enumerate(texts):
            self.direction.check_tag(text, where(index))
        room = self.max_length - len(self._frame_source([]))
        sources = map(self._frame_source, encode_within(self.tokenizer, texts, room, where))
        forced_token = self.direction.first_output
        if forced_token is None:
            forced_token = self.tokenizer.generation.get("forced_bos_token_id")
        return [
            Prompt(source, self.decoder_start, self.tokenizer.end_ids, forced_token, protected)
            for source, (_, protected) in zip(sources, protected_texts, strict=True)
        ]

    def output_start(self, prompt: Prompt, target_prefix: str) -> list[int]:
        """The tokens of an output that starts with that text, and with whatever the model must write before any."""
        if prompt.protected:
            target_prefix = prompt.protected.protect_target(target_prefix)
        [ids] = self.tokenizer.encode_targets([target_prefix])
        *tokens, _ = self.direction.frame_target(self.tokenizer.as_target(ids))  # without the end token
        if prompt.forced_token is None or tokens[:1] == [prompt.forced_token]:
            return tokens
        return [prompt.forced_token, *tokens]

    def warn_unknown(self, texts: Sequence[str], where: Where) -> None:
        super().warn_unknown([self._protect(text)[0] for text in texts], where)

    def reader(self, prefixes: Prefixes, model_splits: bool | None, split: bool | None) -> SourceReader:
        """What cuts a user's line into the texts for `prompts`."""
        if self.direction.keeps_language:  # no translation, so it may need the whole text
            model_splits = False
        return SourceReader(self.tokenizer, prefixes, model_splits, split)

    def pair_length(self, context: int, target: int) -> int:
        return max(context, target)

    def longest_pair_length(self, first: int, second: int) -> int:
        return max(first, second) + FRAME_TOKENS

    def row_shape(self, lengths: Lengths, paired: bool, window: int) -> packing.RowShape:
        sources, targets = lengths.T
        return packing.RowShape(*packing.row_lengths(targets, sources))

    def pack(self, lengths: Lengths, paired: bool, shape: packing.RowShape, training: bool) -> packing.Packing:
        sources, targets = lengths.T
        return packing.pack_whole(targets, sources, shape.length, shape.source_length)

    def batch(self, rows: PackedRows) -> Batch:
        source, source_segment_ids = rows.sources()
        labels = rows.targets()
        shifted_right = rows.with_first(np.roll(labels, 1, axis=1), self.decoder_start)
        inputs = self.inputs([source, shifted_right], [source_segment_ids, rows.segment_ids])
        return Batch(inputs, labels, (rows.segment_ids != 0).astype(np.float32))

    def output_scorer(self, references: Sequence[str], bleu_tokenizer: str = "auto") -> Scorer:
        return Scorer(references, bleu_tokenizer)

    def best_metric(self, has_outputs: bool) -> str:
        """A translator's loss can rise while its translations improve."""
        return "chrf" if has_outputs else "loss"

    def scorable_pairs(self, reader: SourceReader, pairs: Sequence[Example]) -> list[Example]:
        """All but the paragraphs that the model takes only a sentence at a time: a likelihood needs its pair whole."""
        scorable = []
        left_out = []
        for pair in pairs:
            is_paragraph = len(reader.read(pair.texts[0])) > 1
            if is_paragraph and self.encode(list(reader.whole_sources(iter([pair]))))[0].is_too_long:
                left_out.append(pair)
            else:
                scorable.append(pair)
        if left_out:
            log.warning(
                f"Perplexity leaves out {len(left_out):,} pair(s) of several sentences that the model cannot take in "
                f"one piece, the first in {left_out[0].where}. BLEU and chrF count them."
            )
        return scorable


def _short_pairs(corpus: Corpus) -> Iterator[list[str]]:
    for example in corpus.read():
        yield [text[:LINE_CHARACTERS] for text in example.texts]


def _drops_spans(pairs: Sequence[Sequence[str]]) -> bool:
    drops = copying.drops_spans(even_sample(pairs, copying.LEXICON_PAIRS))
    if drops:
        log.info("Most placeholders and URLs of the sources are not in their targets, so they are read as other text.")
    return drops


def _protected_pair(source: str, target: str) -> list[str]:
    source = clean(source)
    if is_plain_pair(source, target):
        return [source, target]
    protected = protect(source)
    return [protected.text, protected.protect_target(target)]


def _keeping_placeholders(tokenizer: Tokenizer, pairs: Sequence[Sequence[str]]) -> Tokenizer:
    """The tokenizer of a model that will learn to copy placeholders, with the lexicon of these pairs."""
    counted = even_sample(pairs, copying.LEXICON_PAIRS)
    lexicon = copying.learn_lexicon([(split_prefix(tokenizer, source)[1], target) for source, target in counted])
    return tokenizer.with_conventions(keeps_placeholders=True, lexicon=lexicon)
