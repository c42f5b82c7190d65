"""What every tokenizer offers, and the SentencePiece one that we train."""

import abc
import io
import logging
import os
import re
from collections.abc import Sequence

import sentencepiece

from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space
MASK = "<mask>"


class Tokenizer(abc.ABC):
    """Text to ids and back. `encode` adds no special token, and never reads one out of the text."""

    vocab_size: int
    end_id: int  # ends a sentence or document: EOS, or BERT's [SEP]
    start_id: int  # starts a document: BOS or BERT's [CLS], or else `end_id`
    mask_id: int | None
    special_ids: frozenset[int]  # all that stand for no text: these three, padding, the unknown token
    prompts_need_start: bool = True

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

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

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = self.processor.vocab_size()
        self.start_id = self.end_id = self.processor.eos_id()
        mask_id, unknown_id = self.processor.piece_to_id(MASK), self.processor.unk_id()
        self.mask_id = None if mask_id == unknown_id else mask_id
        self.special_ids = frozenset({self.end_id, unknown_id, mask_id})

    @classmethod
    def train(
        cls, lines: Sequence[str], vocab_size: int, sentences: bool, mask: bool = False
    ) -> "SentencePieceTokenizer":
        """Learns at most `vocab_size` pieces. `sentences` treats a text's first word as if a space came before it."""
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
                control_symbols=[MASK] if mask else [],
                num_threads=os.cpu_count(),
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                message = f"model.vocab_size={vocab_size} is too small: this corpus needs at least {needed[1]}"
                raise InputError(message) from None
            raise InputError(f"no tokenizer can be trained on this corpus: {error}") from None
        tokenizer = cls(model.getvalue())
        if tokenizer.vocab_size < vocab_size:
            log.info(
                f"The corpus supports {tokenizer.vocab_size:,} of the {vocab_size:,} pieces: the model uses those."
            )
        return tokenizer

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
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
        return {self.FILE: self.model}
