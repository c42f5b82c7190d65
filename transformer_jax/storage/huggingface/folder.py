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
from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig
from transformer_jax.models.model_config import ZERO_VECTOR
from transformer_jax.reading import read_bytes, read_json
from transformer_jax.storage.huggingface import configs, generation, marian, tensors, tokenizer_files
from transformer_jax.storage.huggingface.families import MARIAN, Family
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.conventions import IMPORTED, Conventions
from transformer_jax.tokenizers.loading import load_pretrained_tokenizer, read_sentencepiece
from transformer_jax.tokenizers.pretrained import MARIAN_FILES, PIPELINE

# In the config.json of our exports: the settings that transformers has no words for.
DECODE_KEY = "transformer_jax_decode"
TEXT_KEY = "transformer_jax_text"
CHAT_TEMPLATES = "additional_chat_templates/*.jinja"


def load(folder: Path) -> SavedModel:
    """The model with float32 NumPy parameters. Whatever we cannot compute exactly raises InputError."""
    folder = Path(folder)
    family, config = configs.read(folder / configs.FILE)
    theirs = read_json(folder / configs.FILE)
    settings = generation.read(folder, theirs, config.kind)
    templates = {path.name: read_bytes(path).decode(errors="replace") for path in sorted(folder.glob(CHAT_TEMPLATES))}
    try:
        conventions = dataclasses.replace(
            IMPORTED,
            generation=settings,
            config=configs.kept(theirs),
            chat_templates=templates,
            **theirs.get(TEXT_KEY, {}),
        )
        decode = _decode(family, theirs)
        if config.kind == "encoder-decoder":
            decode = generation.beam_search(settings, decode)
            config = dataclasses.replace(config, start_token=settings.get("decoder_start_token_id", config.start_token))
    except (TypeError, ValueError) as error:
        raise InputError(f"{folder}: its decoding settings cannot be used: {error}") from None
    tokenizer = load_pretrained_tokenizer(epath.Path(folder), conventions)
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"{folder}: the tokenizer has {tokenizer.vocab_size} pieces, but the model only {config.vocab_size} rows"
        )
    generation.check_forced_token(folder, tokenizer, config.kind)
    saved = SavedModel(*tensors.read(family, config, folder), tokenizer, decode)
    return _from_marian(saved, folder, DECODE_KEY in theirs) if family is MARIAN else saved


def _decode(family: Family, theirs: dict[str, Any]) -> DecodeConfig:
    if DECODE_KEY in theirs:
        return DecodeConfig(**{"split_sentences": False} | theirs[DECODE_KEY])
    # Marian models are trained on single sentences. What T5 does depends on its prefix.
    return DecodeConfig(split_sentences=True if family is MARIAN else None)


def _from_marian(saved: SavedModel, folder: Path, exported: bool) -> SavedModel:
    """Undoes our export, which gives a model with our own tokenizer back as it was."""
    config, params, tokenizer = saved.config, marian.imported_params(saved.config, saved.params), saved.tokenizer
    if (target := epath.Path(folder) / MARIAN_FILES[1]).exists():
        config, params = marian.without_added_pad(config, params)
        if config.start_token == ZERO_VECTOR or (exported and (folder / PIPELINE).exists()):
            cleans = bool(tokenizer.conventions and tokenizer.conventions.clean_sources)
            tokenizer = read_sentencepiece(target, Conventions(clean_sources=cleans))
    return dataclasses.replace(saved, config=config, params=params, tokenizer=tokenizer)


def save(saved: SavedModel, folder: Path) -> None:
    """Fills an empty folder. If no family can express the model, it raises InputError and writes nothing."""
    folder, config, params = Path(folder), exported_config(saved.config), jax.tree.map(np.asarray, saved.params)
    family = configs.choose(config)
    if family is MARIAN:
        params = marian.exported_params(saved.config, params)
    elif saved.config.scale_embeddings:
        params = _fold_embedding_scale(saved.config, params)

    tokenizer = saved.tokenizer
    conventions = tokenizer.conventions or Conventions()
    theirs = configs.write(family, config) | conventions.config
    theirs |= generation.token_ids(config, tokenizer, tokenizer.generation | conventions.config)
    theirs[DECODE_KEY] = dataclasses.asdict(saved.decode)
    theirs[TEXT_KEY] = {name: getattr(conventions, name) for name in ("clean_sources", "start_every_window")}
    files = tokenizer_files.exported(tokenizer, saved.config, family is MARIAN)
    files[configs.FILE] = tokenizer_files.to_json(theirs)
    if config.kind != "encoder":
        files[generation.FILE] = tokenizer_files.to_json(generation.write(config, tokenizer, saved.decode))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    safetensors.numpy.save_file(tensors.named(family, config, params), folder / tensors.FILE, {"format": "pt"})
    shutil.copymode(folder / configs.FILE, folder / tensors.FILE)  # safetensors makes it private to its owner
    for name, template in conventions.chat_templates.items():
        path = (folder / CHAT_TEMPLATES).with_name(name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(template.encode())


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
