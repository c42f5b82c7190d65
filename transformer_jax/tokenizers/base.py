"""The interface of every tokenizer."""

import abc
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from transformer_jax.tokenizers.conventions import Conventions, clean
from transformer_jax.tokenizers.languages import Languages

SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space


class Tokenizer(abc.ABC):
    """A tokenizer turns text into token ids and back.

    `encode` adds no special token, and reads none out of the text except a language tag. The `as_...` methods add
    the special tokens that the model expects around a text.
    """

    vocab_size: int
    end_id: int  # ends a sentence or document: EOS, or BERT's [SEP]
    start_id: int  # starts a document: BOS or BERT's [CLS], or else `end_id`
    mask_id: int | None
    special_ids: frozenset[int]  # all that stand for no text: these three, padding, the unknown token
    unknown_id: int | None = None  # what `encode` gives for a character that it lacks; if None, it is left out
    knows_every_character: bool = True
    conventions: Conventions | None = None  # formats 1 and 2 stored none
    languages: Languages | None = None  # those that a multilingual translator has tokens for

    prompts_need_start: bool = True
    documents_need_start: bool = True
    sources_need_start: bool = False  # and so do a translator's targets
    sources_need_end: bool = True
    pair_separator: tuple[int, ...] | None = None  # between the two texts of an encoder's pair; if None, `end_id`
    second_text_type: int = 0  # the token type of such a pair's second text
    cuts_start: bool = False  # whether an encoder's text that is too long loses its start, and not its end

    # Text and ids.

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text."""

    def encode_arrays(self, texts: Sequence[str]) -> list[Int[np.ndarray, " tokens"]]:
        """`encode`, as arrays. A library that gives those itself saves a list, which can cost as much as tokenising."""
        return [np.array(ids, np.int32) for ids in self.encode(texts)]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of a translator's targets. A few tokenizers cut the two languages differently."""
        return self.encode(texts)

    def encode_with_special_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text, in which a special token such as `</s>` is read as that token."""
        encoded = []
        for text in texts:
            ids, *later_parts = self.encode(self.special_pattern.split(text))
            for name, part in zip(self.special_pattern.findall(text), later_parts, strict=True):
                ids += [self.special_names[name], *part]
            encoded.append(ids)
        return encoded

    @property
    def special_names(self) -> dict[str, int]:
        """The id of each special token, by its spelling."""
        ids = sorted(self.special_ids)
        return dict(zip(self.pieces(ids), ids, strict=True))

    @functools.cached_property
    def symbols(self) -> dict[str, int]:
        """The id of each text that was reserved as a single token, such as a corpus's tag."""
        return {}

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return pattern_of(self.special_names)

    @abc.abstractmethod
    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """The text of each sequence of ids, without special tokens."""

    @abc.abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The subword piece that each id stands for, as the vocabulary spells it."""

    def clean_source(self, text: str) -> str:
        """A translator's source, spelt as it was in training."""
        if self.conventions and self.conventions.clean_sources:
            return clean(text)
        return text

    @property
    def keeps_placeholders(self) -> bool:
        return bool(self.conventions and self.conventions.keeps_placeholders)

    def lacks(self, character: str, targets: bool = False) -> bool:
        """Whether that character, standing alone, is lost in encoding."""
        return False

    # The special tokens around a text.

    def as_source(self, ids: list[int]) -> list[int]:
        return self._framed(ids, start=self.sources_need_start, end=self.sources_need_end)

    def as_target(self, ids: list[int]) -> list[int]:
        return self._framed(ids, start=self.sources_need_start, end=True)

    def as_document(self, ids: list[int]) -> list[int]:
        return self._framed(ids, start=self.documents_need_start, end=True)

    def as_prompt(self, ids: list[int]) -> list[int]:
        """An empty prompt always gets the start token, as the model needs something to continue."""
        return self._framed(ids, start=self.prompts_need_start or not ids, end=False)

    def _framed(self, ids: list[int], start: bool, end: bool) -> list[int]:
        before = [self.start_id] if start else []
        after = [self.end_id] if end else []
        return before + ids + after

    # What decoding needs to know.

    @property
    def generation(self) -> dict[str, Any]:
        """An imported model's decoding settings, as in its generation_config.json."""
        return self.conventions.generation if self.conventions else {}

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end an output. Only `end_id` is taught in training."""
        return (self.end_id,)

    @property
    def suppressed_ids(self) -> frozenset[int]:
        """The tokens that the model's decoding settings keep out of any output."""
        bad_words = {word[0] for word in self.generation.get("bad_words_ids", ()) if len(word) == 1}
        bad_words -= set(self.end_ids)  # as in transformers, an end token is never a bad word
        suppressed = bad_words.union(self.generation.get("suppress_tokens", ()))
        return frozenset(token for token in suppressed if token < self.vocab_size)

    @property
    def banned_ids(self) -> frozenset[int]:
        """The tokens that a translation never holds."""
        never_taught = self.special_ids - set(self.as_target([]))
        return (never_taught | self.suppressed_ids) - set(self.end_ids)

    # Storage.

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """All that a model folder must hold to restore this tokenizer, by file name."""

    def with_conventions(self, **changes: Any) -> "Tokenizer":
        """The same tokenizer, with other values for some conventions that do not bear on how it cuts a text."""
        changed = copy.copy(self)
        changed.conventions = dataclasses.replace(self.conventions or Conventions(), **changes)
        return changed

    def for_new_run(self) -> "Tokenizer":
        """The same vocabulary, with the text handling that a run begun today gets."""
        return self


def pattern_of(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the names. Of two that start together it takes the longer, as a tokenizer does."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens two sequences start with alike."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
