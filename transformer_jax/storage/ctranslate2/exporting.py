"""Writing a translator as a folder that `ctranslate2.Translator` opens."""

import importlib.util
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage import native
from transformer_jax.storage.ctranslate2.cleaning import source_model
from transformer_jax.storage.ctranslate2.limits import check_supported
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.pretrained import PretrainedTokenizer
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

WEIGHTS = "model.bin"
SOURCE_MODEL = "source.spm"
LEAST_POSITIONS = 1024  # CTranslate2 takes sources of this length by default


class AddedTokens(NamedTuple):
    """The special tokens that an export adds by itself. Its caller gives the others."""

    source_start: bool
    source_end: bool
    decoder_start: bool


def added_tokens(tokenizer: Tokenizer) -> AddedTokens:
    """A token cannot be added where the caller names a language in its place, or outside it."""
    languages = tokenizer.languages
    return AddedTokens(
        source_start=tokenizer.sources_need_start and not languages,
        source_end=tokenizer.sources_need_end and not (languages and languages.source_place == "after"),
        decoder_start=not (languages and languages.target_place == "decoder_start"),
    )


def token_names(tokenizer: Tokenizer, rows: int) -> list[str]:
    """What CTranslate2 calls each row of the embedding: its piece, or a made-up name if it is no token."""
    if isinstance(tokenizer, PretrainedTokenizer):
        names = tokenizer.spellings
    else:
        names = dict(enumerate(tokenizer.pieces(range(tokenizer.vocab_size))))
    return [names.get(row, f"<unused row {row}>") for row in range(rows)]


def is_export(folder: epath.Path) -> bool:
    """Whether `save` wrote this folder."""
    has_files = all((folder / name).exists() for name in (WEIGHTS, native.DESCRIPTION))
    return has_files and not (folder / native.WEIGHTS).exists()


def require_library() -> None:
    if not importlib.util.find_spec("ctranslate2"):
        raise InputError("CTranslate2 is not installed: pip install ctranslate2")


def save(saved: SavedModel, folder: epath.Path) -> None:
    """Fills an empty folder. Beside CTranslate2's files it gets our tokenizer and description, for the text's sake."""
    check_supported(saved.config)
    require_library()
    spec = _spec(saved)
    if files.is_local(folder):
        spec.save(str(folder))
    else:
        with tempfile.TemporaryDirectory() as staging:
            spec.save(staging)
            for path in Path(staging).iterdir():
                with path.open("rb") as file, files.replacing(folder / path.name) as upload:
                    shutil.copyfileobj(file, upload)
    if isinstance(saved.tokenizer, SentencePieceTokenizer):
        files.write(folder / SOURCE_MODEL, source_model(saved.tokenizer))
    native.save_without_weights(saved, folder)


def _spec(saved: SavedModel) -> Any:
    from transformer_jax.storage.ctranslate2.spec import transformer

    config = saved.config
    tokenizer = saved.tokenizer
    banned_ids = tokenizer.banned_ids | set(range(tokenizer.vocab_size, config.vocab_size))
    positions = max(LEAST_POSITIONS, config.max_length)
    spec = transformer(config, saved.params, banned_ids, positions)

    names = token_names(tokenizer, config.vocab_size)
    spec.register_source_vocabulary(names)
    spec.register_target_vocabulary(names)
    added = added_tokens(tokenizer)
    spec.config.add_source_bos = added.source_start
    spec.config.add_source_eos = added.source_end
    spec.config.bos_token = names[tokenizer.start_id]
    spec.config.eos_token = names[tokenizer.end_id]
    # It would give an unknown token that is not in the vocabulary a row past the embedding's last.
    spec.config.unk_token = names[tokenizer.end_id if tokenizer.unknown_id is None else tokenizer.unknown_id]
    # Where the decoder starts from a zero vector, any token will do.
    start = tokenizer.end_id if spec.decoder.start_from_zero_embedding else config.start_token
    spec.config.decoder_start_token = names[start] if added.decoder_start else None

    spec.validate()
    spec.optimize()
    return spec
