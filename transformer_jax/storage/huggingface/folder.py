"""Loading and saving a whole Hugging Face folder."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data import pretrained_tokenizers
from transformer_jax.data.tokenizer import SentencePieceTokenizer, Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig
from transformer_jax.models.config import ZERO_VECTOR
from transformer_jax.storage.huggingface import configs, marian, tensors, tokenizer_files
from transformer_jax.storage.huggingface.families import MARIAN, Family
from transformer_jax.storage.saved import SavedModel

DECODE_KEY = "transformer_jax_decode"  # in config.json: our beam search settings, which transformers has no words for


def load(folder: Path) -> SavedModel:
    """The model with float32 NumPy parameters. Whatever we cannot compute exactly raises InputError."""
    folder = Path(folder)
    family, config = configs.read(folder / configs.FILE)
    try:
        decode = DecodeConfig(**pretrained_tokenizers.read_json(folder / configs.FILE).get(DECODE_KEY, {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"{folder / configs.FILE}: {DECODE_KEY}: {error}") from None
    tokenizer = pretrained_tokenizers.load(epath.Path(folder))
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"{folder}: the tokenizer has {tokenizer.vocab_size} pieces, but the model only {config.vocab_size} rows"
        )
    config, params = tensors.read(family, config, folder)
    if family is MARIAN:
        config, params = marian.imported(config, params)
        if config.start_token == ZERO_VECTOR:  # one of our own exports
            tokenizer = SentencePieceTokenizer((folder / "source.spm").read_bytes())
    return SavedModel(config, params, tokenizer, decode)


def save(saved: SavedModel, folder: Path) -> None:
    """Fills an empty folder. If no family can express the model, it raises InputError and writes nothing."""
    folder, config, params = Path(folder), exported_config(saved.config), jax.tree.map(np.asarray, saved.params)
    family = configs.choose(config)
    if family is MARIAN:
        params = marian.exported_params(saved.config, params)
    elif saved.config.scale_embeddings:
        params = _fold_embedding_scale(saved.config, params)

    token_ids = _token_ids(config, saved.tokenizer)
    theirs = configs.write(family, config) | token_ids | {DECODE_KEY: dataclasses.asdict(saved.decode)}
    files = _tokenizer_files(family, saved) | {configs.FILE: tokenizer_files.to_json(theirs)}
    if config.kind != "encoder":
        files["generation_config.json"] = tokenizer_files.to_json(token_ids | _search(family, config, saved))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    safetensors.numpy.save_file(tensors.named(family, config, params), folder / tensors.FILE, {"format": "pt"})
    shutil.copymode(folder / configs.FILE, folder / tensors.FILE)  # safetensors makes it private to its owner


def exported_config(config: ModelConfig) -> ModelConfig:
    """The same model, without the settings that export can express in the weights instead."""
    if config.kind == "encoder-decoder" and config.positions == "sinusoidal":
        return marian.exported_config(config)
    return dataclasses.replace(config, scale_embeddings=False) if config.kind == "decoder" else config


def _fold_embedding_scale(config: ModelConfig, params: PyTree) -> PyTree:
    """GPT-2 and Llama do not scale their embeddings, so the table grows, and what a tied head reads shrinks."""
    scale, embedding, decoder = np.float32(config.width**0.5), params["embedding"], params["decoder"]
    if config.tie_embeddings:
        decoder = decoder | {"final_norm": {name: x / scale for name, x in decoder["final_norm"].items()}}
    return params | {"embedding": embedding | {"tokens": embedding["tokens"] * scale}, "decoder": decoder}


def _tokenizer_files(family: Family, saved: SavedModel) -> dict[str, bytes]:
    if isinstance(saved.tokenizer, SentencePieceTokenizer):
        convert = tokenizer_files.for_marian if family is MARIAN else tokenizer_files.as_pipeline
        return convert(saved.tokenizer, saved.config)
    if family is MARIAN and saved.config.start_token == ZERO_VECTOR:
        raise InputError("Marian cannot have start_token=-1 with a pretrained tokenizer, which has no room for <pad>")
    return saved.tokenizer.files()


def _token_ids(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, int]:
    if config.kind == "encoder-decoder":
        start = config.start_token
        return {"decoder_start_token_id": start, "pad_token_id": start, "eos_token_id": tokenizer.end_id}
    return {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}


def _search(family: Family, config: ModelConfig, saved: SavedModel) -> dict[str, Any]:
    """What makes `generate` in transformers translate as we do."""
    if family is not MARIAN:
        return {}
    added_pad = range(saved.config.vocab_size, config.vocab_size)
    never = {*saved.tokenizer.special_ids, *added_pad} - {saved.tokenizer.end_id}
    return {"num_beams": saved.decode.beams, "max_length": config.max_length, "suppress_tokens": sorted(never)}
