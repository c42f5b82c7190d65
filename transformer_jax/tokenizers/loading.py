"""Restoring the tokenizer that a folder holds."""

from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.reading import read_bytes, read_json
from transformer_jax.tokenizers import word_piece
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import FILE, IMPORTED, Conventions
from transformer_jax.tokenizers.marian import MarianTokenizer
from transformer_jax.tokenizers.pretrained import (
    ADDED_WORDS,
    FAIRSEQ_MODEL,
    MARIAN_FILES,
    OPTIONAL_FILES,
    PIPELINE,
    T5_MODEL,
    VOCABULARY,
    WORD_PIECES,
)
from transformer_jax.tokenizers.sentencepiece_files import SentencePieceFileTokenizer
from transformer_jax.tokenizers.tokenizer_json import PipelineTokenizer
from transformer_jax.tokenizers.trained import SentencePieceTokenizer


def load_tokenizer(folder: epath.Path) -> Tokenizer:
    """The tokenizer of a run folder or a native export, restored from its `files()`."""
    conventions = _read_conventions(folder / FILE)
    if (folder / SentencePieceTokenizer.FILE).exists():
        return read_sentencepiece(folder / SentencePieceTokenizer.FILE, conventions)
    return load_pretrained_tokenizer(folder, conventions)


def load_pretrained_tokenizer(folder: epath.Path, conventions: Conventions | None = IMPORTED) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, or of any folder that holds its `files()`."""
    if (folder / MARIAN_FILES[0]).exists():
        return MarianTokenizer(_read_files(folder, *MARIAN_FILES), folder, conventions)
    if (folder / PIPELINE).exists():
        return PipelineTokenizer(_read_files(folder, PIPELINE), folder, conventions)
    if (folder / WORD_PIECES).exists():
        files = word_piece.with_pipeline(
            _read_files(folder, WORD_PIECES), folder, conventions.config if conventions else {}
        )
        return PipelineTokenizer(files, folder, conventions)
    if (folder / T5_MODEL).exists() or (folder / FAIRSEQ_MODEL).exists():
        names = [name for name in (T5_MODEL, FAIRSEQ_MODEL, VOCABULARY, ADDED_WORDS) if (folder / name).exists()]
        return SentencePieceFileTokenizer(_read_files(folder, *names), folder, conventions)
    raise InputError(
        f"{folder} has no tokenizer: it needs {PIPELINE}, which transformers writes with save_pretrained, "
        f"or Marian's {', '.join(MARIAN_FILES)}"
    )


def read_sentencepiece(path: epath.Path, conventions: Conventions | None) -> SentencePieceTokenizer:
    try:
        return SentencePieceTokenizer(read_bytes(path), conventions)
    except RuntimeError:
        raise InputError(f"{path} is damaged: it is no SentencePiece model") from None


def _read_conventions(path: epath.Path) -> Conventions | None:
    if not path.exists():
        return None
    stored = read_json(path)
    try:
        return Conventions(**stored)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read_files(folder: epath.Path, *required: str) -> dict[str, bytes]:
    present = [name for name in OPTIONAL_FILES if (folder / name).exists()]
    return {name: read_bytes(folder / name) for name in (*required, *present)}
