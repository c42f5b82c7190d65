"""The SentencePiece tokenizer. The one that a run trains is a byte-pair encoding, as in section 5.1 of the paper."""

import dataclasses
import functools
import io
import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import SPACE_MARK, Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.languages import language_tags
from transformer_jax.tokenizers.vocabulary import CHARACTER_COVERAGE, VocabularyPlan

log = logging.getLogger(__name__)

MASK = "<mask>"
LANGUAGE_TAG = re.compile(r">>[a-z]{2,3}([_-][A-Za-z]+)*<<")  # starts a source, to pick the target language
OWN_PIECES = re.compile(r"</s>|<unk>|<mask>|<0x[0-9A-F]{2}>")  # the names that a new vocabulary uses itself
GIVES_ARRAYS = sentencepiece.__version__ != "0.2.1"  # the oldest that we support gives only lists


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model. One from `train` is lossless: nothing is normalised, and new characters are bytes."""

    FILE = "sentencepiece.model"

    def __init__(self, model: bytes, conventions: Conventions | None = None) -> None:
        self.model = model
        self.conventions = conventions
        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.load_from_serialized_proto(model)
        self.vocab_size = self.processor.vocab_size()
        self.end_id = self.processor.eos_id()
        self.start_id = self.end_id
        self.unknown_id = self.processor.unk_id()
        mask_id = self.processor.piece_to_id(MASK)
        self.mask_id = None if mask_id == self.unknown_id else mask_id
        controls = {self.processor.id_to_piece(i): i for i in range(self.vocab_size) if self.processor.is_control(i)}
        self.language_tags = {name: i for name, i in controls.items() if LANGUAGE_TAG.fullmatch(name)}
        self.languages = language_tags(self.language_tags, are_optional=True)  # its corpus may have had plain sources
        self.special_ids = frozenset({self.processor.unk_id(), *controls.values()})
        if self.mask_id is not None:
            self.special_ids |= {self.mask_id}
        self.knows_every_character = self.processor.is_byte(self._byte_id(0))

    @functools.cached_property
    def proto(self) -> Any:
        """The model's settings and pieces, as SentencePiece stores them."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(self.model)

    @property
    def model_type(self) -> str:
        """SentencePiece's algorithm: "bpe", "unigram", "word" or "char"."""
        spec = self.proto.trainer_spec
        return spec.ModelType.Name(spec.model_type).lower()

    @functools.cached_property
    def symbols(self) -> dict[str, int]:
        pieces = enumerate(self.proto.pieces)
        return {piece.piece: i for i, piece in pieces if piece.type == piece.USER_DEFINED and i not in self.special_ids}

    @functools.cached_property
    def text_pieces(self) -> dict[str, int]:
        """The id of each piece that merges make or use: all but the special tokens, the symbols and the bytes."""
        return {piece.piece: i for i, piece in enumerate(self.proto.pieces) if piece.type == piece.NORMAL}

    @classmethod
    def train(
        cls, lines: Sequence[str], plan: VocabularyPlan | int, sentences: bool, mask: bool = False
    ) -> "SentencePieceTokenizer":
        """Learns a vocabulary from sample text.

        Args:
            lines: The sample.
            plan: Its size and symbols, or only the size.
            sentences: True for a translator. Its sources are cleaned, a text's first word counts as following a
                space, and a language tag such as >>de<< is one token, as Marian's are.
            mask: Whether to reserve a mask token, for a masked language model.
        """
        if isinstance(plan, int):
            plan = VocabularyPlan(plan)
        for symbol in filter(OWN_PIECES.fullmatch, plan.symbols):
            raise InputError(f"{symbol} cannot be a symbol or a tag, as the tokenizer has a special token of that name")
        vocab_size = plan.size_for(lines)
        if vocab_size > plan.size:
            log.info(f"This text has a large alphabet, so the vocabulary grows from {plan.size:,} to {vocab_size:,}.")

        control_symbols = []
        if mask:
            control_symbols = [MASK]
        elif sentences:
            tags = [*map(LANGUAGE_TAG.match, lines), *map(LANGUAGE_TAG.fullmatch, plan.symbols)]
            control_symbols = sorted({tag[0] for tag in tags if tag})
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
                allow_whitespace_only_pieces=True,  # for the indentation of code
                add_dummy_prefix=sentences,
                byte_fallback=True,
                character_coverage=CHARACTER_COVERAGE,
                max_sentence_length=max(16, 4 * max(map(len, lines))),  # in bytes, so that no line is left out
                eos_id=0,
                unk_id=1,
                bos_id=-1,
                control_symbols=control_symbols,
                user_defined_symbols=[symbol for symbol in plan.symbols if symbol not in control_symbols],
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

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not self.language_tags:
            return self._encode_plain(texts)
        parts = [self._split_off_tag(text) for text in texts]
        encoded = self._encode_plain([rest for _, rest in parts])
        return [tag + ids for (tag, _), ids in zip(parts, encoded, strict=True)]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.language_tags or not GIVES_ARRAYS:
            return super().encode_arrays(texts)
        encoded = self.processor.encode(list(texts), return_type="numpy")
        for index, text in enumerate(texts):
            if SPACE_MARK in text:
                [encoded[index]] = super().encode_arrays([text])
        return encoded

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode_plain(texts)  # in a target, a language tag is text

    def _split_off_tag(self, text: str) -> tuple[list[int], str]:
        """The id of the text's language tag, in a list that is empty if it has none, and the rest of the text."""
        tag = LANGUAGE_TAG.match(text)
        if tag and tag[0] in self.language_tags:
            return [self.language_tags[tag[0]]], text[tag.end() :].lstrip()
        return [], text

    def _encode_plain(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.processor.encode(list(texts))
        for index, text in enumerate(texts):
            if SPACE_MARK in text and self._is_lossless:
                encoded[index] = self._encode_with_space_marks(text)
        return encoded

    @functools.cached_property
    def _is_lossless(self) -> bool:
        spec = self.proto.normalizer_spec
        return self.knows_every_character and not (spec.precompiled_charsmap or spec.remove_extra_whitespaces)

    def _encode_with_space_marks(self, text: str) -> list[int]:
        """Encodes each literal space mark as bytes, since SentencePiece would give it back as a space."""
        mark_ids = [self._byte_id(byte) for byte in SPACE_MARK.encode()]
        nul_id = self._byte_id(0)
        first_part, *later_parts = text.split(SPACE_MARK)
        ids = self.processor.encode(first_part)
        # A NUL in front, which is always a token by itself, keeps a part from being read as the start of a text.
        for part_ids in self.processor.encode([f"\0{part}" for part in later_parts]):
            ids += mark_ids + part_ids[part_ids.index(nul_id) + 1 :]
        return ids

    def _byte_id(self, byte: int) -> int:
        return self.processor.piece_to_id(f"<0x{byte:02X}>")

    def lacks(self, character: str, targets: bool = False) -> bool:
        return self.unknown_id in self.processor.encode(character)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self.processor.decode([int(i) for i in ids if i not in self.special_ids]) for ids in sequences]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.processor.id_to_piece(int(i)) for i in ids]

    def files(self) -> dict[str, bytes]:
        return {self.FILE: self.model} | (self.conventions.files() if self.conventions else {})

    def for_new_run(self) -> "SentencePieceTokenizer":
        conventions = dataclasses.replace(self.conventions or Conventions(), clean_sources=True)
        return SentencePieceTokenizer(self.model, conventions)
