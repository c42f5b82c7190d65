"""What every tokenizer offers, and the SentencePiece one that we train."""

import abc
import dataclasses
import io
import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import sentencepiece

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.conventions import Conventions, clean

log = logging.getLogger(__name__)

SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space
MASK = "<mask>"
LANGUAGE_TAG = re.compile(r">>[a-z]{2,3}([_-][A-Za-z]+)*<<")  # starts a source, to pick the target language


class Tokenizer(abc.ABC):
    """Text to ids and back. `encode` adds no special token, and reads none but a language tag out of the text."""

    vocab_size: int
    end_id: int  # ends a sentence or document: EOS, or BERT's [SEP]
    start_id: int  # starts a document: BOS or BERT's [CLS], or else `end_id`
    mask_id: int | None
    special_ids: frozenset[int]  # all that stand for no text: these three, padding, the unknown token
    unknown_id: int | None = None  # what `encode` gives for a character that it lacks; with none, it leaves it out
    knows_every_character: bool = True
    conventions: Conventions | None = None  # formats 1 and 2 stored none

    prompts_need_start: bool = True
    documents_need_start: bool = True
    sources_need_start: bool = False  # and so do a translator's targets
    sources_need_end: bool = True

    @property
    def generation(self) -> dict[str, Any]:
        """An imported model's decoding settings, as in its generation_config.json."""
        return self.conventions.generation if self.conventions else {}

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Any of these ends an output. Only `end_id` is taught in training."""
        return (self.end_id,)

    @property
    def suppressed_ids(self) -> frozenset[int]:
        """The tokens that the model's own settings keep out of any output. An end token is never a bad word."""
        words = {word[0] for word in self.generation.get("bad_words_ids", ()) if len(word) == 1} - {*self.end_ids}
        return frozenset(i for i in {*self.generation.get("suppress_tokens", ()), *words} if i < self.vocab_size)

    @property
    def banned_ids(self) -> frozenset[int]:
        """The tokens that a translation never holds."""
        return (self.special_ids - {*self.as_target([])} | self.suppressed_ids) - {*self.end_ids}

    def for_new_run(self) -> "Tokenizer":
        """The same vocabulary, with the text handling that a run begun today gets."""
        return self

    def clean_source(self, text: str) -> str:
        """A translator's source, spelt as it was in training."""
        return clean(text) if self.conventions and self.conventions.clean_sources else text

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def lacks(self, character: str, targets: bool = False) -> bool:
        """Whether that character, standing alone, is lost in encoding."""
        return False

    def as_source(self, ids: list[int]) -> list[int]:
        return [self.start_id] * self.sources_need_start + ids + [self.end_id] * self.sources_need_end

    def as_target(self, ids: list[int]) -> list[int]:
        return [self.start_id] * self.sources_need_start + ids + [self.end_id]

    def as_document(self, ids: list[int]) -> list[int]:
        return [self.start_id] * self.documents_need_start + ids + [self.end_id]

    def as_prompt(self, ids: list[int]) -> list[int]:
        return [self.start_id, *ids] if self.prompts_need_start or not ids else ids

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """For the few tokenizers that cut the two languages differently."""
        return self.encode(texts)

    @abc.abstractmethod
    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """The texts, without special tokens."""

    @abc.abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The name of each token."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """All that a model folder must hold to restore it, by file name."""


class SentencePieceTokenizer(Tokenizer):
    """Lossless byte-pair encoding: no normalisation, spaces kept, and bytes for unseen characters."""

    FILE = "sentencepiece.model"

    def __init__(self, model: bytes, conventions: Conventions | None = None) -> None:
        self.model = model
        self.conventions = conventions
        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.load_from_serialized_proto(model)
        self.vocab_size = self.processor.vocab_size()
        self.start_id = self.end_id = self.processor.eos_id()
        self.unknown_id = self.processor.unk_id()
        mask_id = self.processor.piece_to_id(MASK)
        self.mask_id = None if mask_id == self.unknown_id else mask_id
        controls = {self.processor.id_to_piece(i): i for i in range(self.vocab_size) if self.processor.is_control(i)}
        self.language_tags = {name: i for name, i in controls.items() if LANGUAGE_TAG.fullmatch(name)}
        self.special_ids = frozenset({self.processor.unk_id(), *controls.values()})

    @classmethod
    def train(
        cls, lines: Sequence[str], vocab_size: int, sentences: bool, mask: bool = False
    ) -> "SentencePieceTokenizer":
        """Learns at most `vocab_size` pieces.

        `sentences` is for a translator: its sources are cleaned, and a text's first word counts as after a space.
        A language tag such as >>de<< is then one token, as Marian's are.
        """
        tags = sorted({found[0] for found in map(LANGUAGE_TAG.match, lines) if found}) if sentences else []
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=sentences,
                byte_fallback=True,
                character_coverage=0.9999,
                max_sentence_length=max(16, 4 * max(map(len, lines))),
                eos_id=0,
                unk_id=1,
                bos_id=-1,
                control_symbols=[MASK] if mask else tags,
                num_threads=os.cpu_count(),
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                message = f"model.vocab_size={vocab_size} is too small: this corpus needs at least {needed[1]}"
                raise InputError(message) from None
            raise InputError(f"no tokenizer can be trained on this corpus: {error}") from None
        tokenizer = cls(model.getvalue(), Conventions(clean_sources=sentences))
        if tokenizer.vocab_size < vocab_size:
            log.info(
                f"The corpus supports {tokenizer.vocab_size:,} of the {vocab_size:,} pieces: the model uses those."
            )
        return tokenizer

    def for_new_run(self) -> "SentencePieceTokenizer":
        conventions = dataclasses.replace(self.conventions or Conventions(), clean_sources=True)
        return SentencePieceTokenizer(self.model, conventions)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not self.language_tags:
            return self.encode_targets(texts)
        parts = list(map(self._split_off_tag, texts))
        encoded = self.encode_targets([rest for _, rest in parts])
        return [tag + ids for (tag, _), ids in zip(parts, encoded, strict=True)]

    def _split_off_tag(self, text: str) -> tuple[list[int], str]:
        if (found := LANGUAGE_TAG.match(text)) and found[0] in self.language_tags:
            return [self.language_tags[found[0]]], text[found.end() :].lstrip()
        return [], text

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.processor.encode(list(texts))
        return [self._with_marks(text) if SPACE_MARK in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def _with_marks(self, text: str) -> list[int]:
        """SentencePiece would give a literal space mark back as a space, so it goes as bytes."""
        nul, *mark = (self.processor.piece_to_id(f"<0x{byte:02X}>") for byte in f"\0{SPACE_MARK}".encode())
        first, *rest = text.split(SPACE_MARK)
        ids = self.processor.encode(first)
        # A NUL in front, which is always a token of its own, keeps a part from being read as the start of a text.
        for part in self.processor.encode([f"\0{part}" for part in rest]):
            ids += mark + part[part.index(nul) + 1 :]
        return ids

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self.processor.decode([int(i) for i in ids if i not in self.special_ids]) for ids in sequences]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.processor.id_to_piece(int(i)) for i in ids]

    def files(self) -> dict[str, bytes]:
        return {self.FILE: self.model} | (self.conventions.files() if self.conventions else {})
