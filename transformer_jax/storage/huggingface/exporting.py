"""Writing a model as a Hugging Face folder."""

import dataclasses

from etils import epath

from transformer_jax import files
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import generation_settings, sentence_files
from transformer_jax.storage.huggingface.config_json import from_model_config
from transformer_jax.storage.huggingface.families.family import Family, Json
from transformer_jax.storage.huggingface.family_choice import choose_family
from transformer_jax.storage.huggingface.folder_layout import (
    CHAT_TEMPLATES,
    COLUMNS_KEY,
    CONFIG,
    DECODE_KEY,
    GENERATION_CONFIG,
    PREFIXES_KEY,
    TEXT_KEY,
    json_bytes,
)
from transformer_jax.storage.huggingface.safetensors_files import write_weight_files
from transformer_jax.storage.huggingface.tensor_views import export_tensors
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.trained import SentencePieceTokenizer
from transformer_jax.weights.lazy import LazyArray

_TEXT_CONVENTIONS = ("clean_sources", "start_every_window", "source_language", "target_language", "keeps_placeholders")


def check_exportable(config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Refuses a model that `save` would, without its weights."""
    family = choose_family(config, tokenizer)
    generation_settings.special_token_ids(family, family.exported_config(config), tokenizer, kept={})
    if not isinstance(tokenizer, SentencePieceTokenizer):  # ours takes a while to convert, and is never refused
        family.tokenizer_files(tokenizer, config)


def save(saved: SavedModel, folder: epath.PathLike) -> None:
    """Fills an empty folder. If no family can express the model, it raises InputError and writes nothing."""
    folder = files.absolute(folder)
    family = choose_family(saved.config, saved.tokenizer)
    conventions = saved.tokenizer.conventions or Conventions()

    contents = family.tokenizer_files(saved.tokenizer, saved.config)
    tensors = export_tensors(family, saved.config, saved.params)
    contents[CONFIG] = json_bytes(_config_json(family, saved, conventions) | {"dtype": _dtype_name(tensors)})
    if family.generates:
        config = family.exported_config(saved.config)
        generation = generation_settings.for_export(family, config, saved.tokenizer, saved.decode)
        contents[GENERATION_CONFIG] = json_bytes(generation)
    for name, content in contents.items():
        files.write(folder / name, content)

    write_weight_files(folder, tensors)

    sentence_files.write(conventions.sentence_files, folder)
    for name, template in conventions.chat_templates.items():
        path = (folder / CHAT_TEMPLATES).with_name(name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(template.encode())


def _dtype_name(tensors: dict[str, LazyArray]) -> str:
    """The type that transformers loads all tensors in by default, which must round none of them."""
    names = {tensor.dtype.name for tensor in tensors.values()}
    return names.pop() if len(names) == 1 else "float32"


def _config_json(family: Family, saved: SavedModel, conventions: Conventions) -> Json:
    """The architecture, what was kept from an import, the special tokens, and our own settings."""
    config = family.exported_config(saved.config)
    kept = conventions.generation | conventions.config
    return {
        **from_model_config(family, config),
        **conventions.config,
        "model_type": family.model_type,
        **generation_settings.special_token_ids(family, config, saved.tokenizer, kept),
        DECODE_KEY: dataclasses.asdict(saved.decode),
        TEXT_KEY: {name: getattr(conventions, name) for name in _TEXT_CONVENTIONS},
        COLUMNS_KEY: saved.columns,
        **({PREFIXES_KEY: saved.prefixes} if saved.prefixes else {}),
    }
