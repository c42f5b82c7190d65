"""Loading a Hugging Face folder."""

import dataclasses
import json

from etils import epath

from transformer_jax import files
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig
from transformer_jax.reading import read_bytes, read_json
from transformer_jax.storage.huggingface import generation_settings, sentence_files
from transformer_jax.storage.huggingface.config_json import kept_for_export, parse
from transformer_jax.storage.huggingface.families.family import Family, Json
from transformer_jax.storage.huggingface.folder_layout import (
    CHAT_TEMPLATES,
    COLUMNS_KEY,
    CONFIG,
    DECODE_KEY,
    PREFIXES_KEY,
    TEXT_KEY,
    json_bytes,
)
from transformer_jax.storage.huggingface.tensor_views import import_params
from transformer_jax.storage.huggingface.tokenizer_export import original_files
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import IMPORTED, Conventions
from transformer_jax.tokenizers.loading import load_pretrained_tokenizer
from transformer_jax.tokenizers.pretrained import PIPELINE
from transformer_jax.tokenizers.tokenizer_json import PipelineTokenizer
from transformer_jax.weights import lazy


def load(folder: epath.PathLike) -> SavedModel:
    """`open_folder`, with NumPy parameters."""
    saved = open_folder(folder)
    return dataclasses.replace(saved, params=lazy.in_memory(saved.params))


def open_folder(folder: epath.PathLike) -> SavedModel:
    """The model, with its weights still in their files. Whatever we cannot compute exactly raises InputError."""
    folder = files.absolute(folder)
    config_json = read_json(folder / CONFIG)
    family, config = parse(config_json, folder / CONFIG)
    of_sentences = {} if family.generates else sentence_files.read(folder)
    if config.predicts_tokens and sentence_files.has_pooling(of_sentences) and DECODE_KEY not in config_json:
        # sentence-transformers saves no head, but its older versions leave the base model's class in config.json.
        headless = family.architectures[0].replace("ForMaskedLM", "Model")
        family, config = parse(config_json | {"architectures": [headless]}, folder / CONFIG)

    generation = generation_settings.read(family, folder, config_json)
    chat_templates = _read_chat_templates(folder)
    is_our_export = DECODE_KEY in config_json
    try:
        conventions = dataclasses.replace(
            IMPORTED,
            generation=generation,
            config=kept_for_export(family, config_json),
            chat_templates=chat_templates,
            sentence_files=of_sentences,
            **config_json.get(TEXT_KEY, {}),
        )
        config, decode = family.apply_generation(generation, config, _decode_config(family, config_json), is_our_export)
    except (TypeError, ValueError) as error:
        raise InputError(f"{folder}: its decoding settings cannot be used: {error}") from None

    tokenizer = read_tokenizer(family, config, folder, conventions)
    config, params = import_params(family, config, folder)
    saved = SavedModel(
        config,
        params,
        tokenizer,
        decode,
        columns=str(config_json.get(COLUMNS_KEY) or ""),
        prefixes=config_json.get(PREFIXES_KEY, {}),
    )
    return family.finish_import(saved, folder, is_our_export)


def read_tokenizer(
    family: Family, config: ModelConfig, folder: epath.Path, conventions: Conventions | None
) -> Tokenizer:
    """The tokenizer in a model's or an adapter's folder. One that does not fit the model is refused."""
    tokenizer = load_pretrained_tokenizer(folder, conventions)
    if tokenizer.vocab_size > config.vocab_size:
        tokenizer = _without_added_tokens(tokenizer, family.tokens_without_rows, folder)
    try:
        _check_tokenizer(family, config, tokenizer)
    except ValueError as error:
        raise InputError(f"{folder}: {error}") from None
    return tokenizer


def _read_chat_templates(folder: epath.Path) -> dict[str, str]:
    """The templates other than the default one, by file name."""
    return {path.name: read_bytes(path).decode(errors="replace") for path in sorted(folder.glob(CHAT_TEMPLATES))}


def _decode_config(family: Family, config_json: Json) -> DecodeConfig:
    if DECODE_KEY not in config_json:
        return family.default_decode
    older_exports = {"split_sentences": False}  # they lack this setting, and translated whole lines
    return DecodeConfig(**(older_exports | config_json[DECODE_KEY]))


def _without_added_tokens(tokenizer: Tokenizer, names: tuple[str, ...], folder: epath.Path) -> Tokenizer:
    """The tokenizer without these tokens, which are then ordinary text."""
    if not names or not isinstance(tokenizer, PipelineTokenizer):
        return tokenizer
    original = original_files(tokenizer)
    pipeline = json.loads(original[PIPELINE])
    pipeline["added_tokens"] = [token for token in pipeline["added_tokens"] if token["content"] not in names]
    return PipelineTokenizer(original | {PIPELINE: json_bytes(pipeline)}, folder, tokenizer.conventions)


def _check_tokenizer(family: Family, config: ModelConfig, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size > config.vocab_size:
        raise ValueError(
            f"the tokenizer has {tokenizer.vocab_size} pieces, but the model only {config.vocab_size} rows"
        )
    if "forced_bos_token_id" in tokenizer.generation:
        family.check_forced_token(tokenizer.generation["forced_bos_token_id"], tokenizer)
