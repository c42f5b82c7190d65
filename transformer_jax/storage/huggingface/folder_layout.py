"""The files of a Hugging Face folder, other than the tokenizer's."""

import json
from typing import Any

from etils import epath

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
CHAT_TEMPLATES = "additional_chat_templates/*.jinja"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# The keys that our exports add to config.json, for the settings that transformers has no words for.
DECODE_KEY = "transformer_jax_decode"
TEXT_KEY = "transformer_jax_text"
COLUMNS_KEY = "transformer_jax_columns"
PREFIXES_KEY = "transformer_jax_prefixes"


def is_adapter(folder: epath.Path) -> bool:
    """Whether it holds a PEFT adapter, and no whole model beside it."""
    return (folder / ADAPTER_CONFIG).exists() and not any((folder / name).exists() for name in (WEIGHTS, WEIGHTS_INDEX))


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, ensure_ascii=False, indent=2) + "\n").encode()
