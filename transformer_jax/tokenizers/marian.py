"""The tokenizer of Marian's translation models."""

import re
from collections.abc import Sequence

import sentencepiece
from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import SPACE_MARK
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.pretrained import MARIAN_FILES, SETTINGS, PretrainedTokenizer

SOURCE_MODEL, TARGET_MODEL, VOCABULARY = MARIAN_FILES
_LANGUAGE_TAG = re.compile(r">>.*?<<")  # such as >>fr<<, which picks a multilingual model's target language


class MarianTokenizer(PretrainedTokenizer):
    """A tokenizer with one SentencePiece model to cut each language, and one vocabulary that numbers all pieces."""

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        super().__init__(files, folder, conventions)
        if self._settings.get("separate_vocabs"):
            raise InputError(f"{folder / SETTINGS}: separate_vocabs is not supported")
        self._source = self._processor(SOURCE_MODEL)
        self._target = self._processor(TARGET_MODEL)
        ids = self._json(VOCABULARY)
        if "<unk>" not in ids or not all(isinstance(i, int) for i in ids.values()):
            raise InputError(f"{folder / VOCABULARY} is damaged: it must number every piece, and <unk>")
        self._set_vocabulary(ids, template=None)
        self.unknown_id = ids["<unk>"]

    def _processor(self, name: str) -> sentencepiece.SentencePieceProcessor:
        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(self._files[name])
        except (RuntimeError, ValueError):
            raise InputError(f"{self._folder / name} is damaged: it is no SentencePiece model") from None
        return processor

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._source, text) for text in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._target, text) for text in texts]

    def _encode(self, processor: sentencepiece.SentencePieceProcessor, text: str) -> list[int]:
        if tag := _LANGUAGE_TAG.match(text):
            pieces = [tag[0], *processor.encode_as_pieces(text[tag.end() :])]
        else:
            pieces = processor.encode_as_pieces(text)
        return [self._ids.get(piece, self._ids["<unk>"]) for piece in pieces]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = (self._target.decode_pieces(self.pieces(self._text_ids(ids))) for ids in sequences)
        # A piece of the other language comes back as it is, space mark included.
        return [self._clean_up_spaces(text.replace(SPACE_MARK, " ").strip()) for text in texts]
