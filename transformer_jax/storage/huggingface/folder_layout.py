"""The files of a Hugging Face folder, other than the tokenizer's."""

import json
from typing import Any

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
WEIGHT_SHARDS = "model-*.safetensors"
CHAT_TEMPLATES = "additional_chat_templates/*.jinja"

# The keys that our exports add to config.json, for the settings that transformers has no words for.
DECODE_KEY = "transformer_jax_decode"
TEXT_KEY = "transformer_jax_text"


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, ensure_ascii=False, indent=2) + "\n").encode()
