"""The tokenizer that a run trains on its corpus: byte-pair encoding, as in section 5.1 of the paper."""

import dataclasses
import io
import logging
import os
import re
from collections.abc import Sequence

import sentencepiece

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import SPACE_MARK, Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.languages import language_tags

log = logging.getLogger(__name__)

MASK = "<mask>"
LANGUAGE_TAG = re.compile(r">>[a-z]{2,3}([_-][A-Za-z]+)*<<")  # starts a source, to pick the target language


class SentencePieceTokenizer(Tokenizer):
    """A lossless byte-pair encoding: nothing is normalised, spaces are kept, and unseen characters become bytes."""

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

    @classmethod
    def train(
        cls, lines: Sequence[str], vocab_size: int, sentences: bool, mask: bool = False
    ) -> "SentencePieceTokenizer":
        """Learns a vocabulary from sample text.

        Args:
            lines: The sample.
            vocab_size: The most tokens to learn. A small corpus may support fewer.
            sentences: True for a translator. Its sources are cleaned, a text's first word counts as following a
                space, and a language tag such as >>de<< is one token, as Marian's are.
            mask: Whether to reserve a mask token, for a masked language model.
        """
        control_symbols = []
        if mask:
            control_symbols = [MASK]
        elif sentences:
            control_symbols = sorted({tag[0] for tag in map(LANGUAGE_TAG.match, lines) if tag})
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
                max_sentence_length=max(16, 4 * max(map(len, lines))),  # in bytes, so that no line is left out
                eos_id=0,
                unk_id=1,
                bos_id=-1,
                control_symbols=control_symbols,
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
            if SPACE_MARK in text:
                encoded[index] = self._encode_with_space_marks(text)
        return encoded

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

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self.processor.decode([int(i) for i in ids if i not in self.special_ids]) for ids in sequences]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.processor.id_to_piece(int(i)) for i in ids]

    def files(self) -> dict[str, bytes]:
        return {self.FILE: self.model} | (self.conventions.files() if self.conventions else {})

    def for_new_run(self) -> "SentencePieceTokenizer":
        conventions = dataclasses.replace(self.conventions or Conventions(), clean_sources=True)
        return SentencePieceTokenizer(self.model, conventions)
