"""The tokenizer of Marian's translation models."""

from collections.abc import Sequence

import sentencepiece
from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import SPACE_MARK
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.languages import TAG, language_tags
from transformer_jax.tokenizers.pretrained import MARIAN_FILES, SETTINGS, PretrainedTokenizer

SOURCE_MODEL, TARGET_MODEL, _ = MARIAN_FILES


class MarianTokenizer(PretrainedTokenizer):
    """A tokenizer with one SentencePiece model to cut each language, and one vocabulary that numbers all pieces."""

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        super().__init__(files, folder, conventions)
        if self._settings.get("separate_vocabs"):
            raise InputError(f"{folder / SETTINGS}: separate_vocabs is not supported")
        self._source = self._sentencepiece(SOURCE_MODEL)
        self._target = self._sentencepiece(TARGET_MODEL)
        ids = self._numbered_pieces()
        self._set_vocabulary(ids, template=None)
        self.unknown_id = ids["<unk>"]
        self.languages = language_tags(ids, are_optional=conventions is None)  # format 2 asked for none

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._source, text) for text in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._target, text) for text in texts]

    def _encode(self, processor: sentencepiece.SentencePieceProcessor, text: str) -> list[int]:
        if tag := TAG.match(text):
            pieces = [tag[0], *processor.encode_as_pieces(text[tag.end() :])]
        else:
            pieces = processor.encode_as_pieces(text)
        return [self._ids.get(piece, self._ids["<unk>"]) for piece in pieces]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = (self._target.decode_pieces(self.pieces(self._text_ids(ids))) for ids in sequences)
        # A piece of the other language comes back as it is, space mark included.
        return [self._clean_up_spaces(text.replace(SPACE_MARK, " ").strip()) for text in texts]
