"""The tokenizer of a run folder or a native export."""

from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.tokenizers import conventions
from transformer_jax.tokenizers import pretrained as pretrained_tokenizers
from transformer_jax.tokenizers.base import SentencePieceTokenizer, Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.pretrained import read_bytes, read_json


def load(folder: epath.Path) -> Tokenizer:
    """Restores a tokenizer from its `files()`."""
    stored = None
    if (path := folder / conventions.FILE).exists():
        record = read_json(path)
        try:
            stored = Conventions(**record)
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
    if (path := folder / SentencePieceTokenizer.FILE).exists():
        return read_sentencepiece(path, stored)
    return pretrained_tokenizers.load(folder, stored)


def read_sentencepiece(path: epath.Path, stored: Conventions | None) -> SentencePieceTokenizer:
    try:
        return SentencePieceTokenizer(read_bytes(path), stored)
    except RuntimeError:
        raise InputError(f"{path} is damaged: it is no SentencePiece model") from None
