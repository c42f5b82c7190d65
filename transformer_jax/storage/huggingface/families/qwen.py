"""Qwen2 and 2.5 (Yang et al., 2024): Llama with biases on queries, keys and values. Qwen3 has QK-norm instead."""

import json
from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import window_keys
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.llama import LlamaLike
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.pretrained import SETTINGS


class QwenLike(LlamaLike):
    """What both generations share: a window that `use_sliding_window` switches on, by default in the upper layers."""

    config_keys: ClassVar = LlamaLike.config_keys | {
        "vocab_size": Key("vocab_size", 151_936),
        "max_position_embeddings": Key("max_length", 32768),
        "num_key_value_heads": Key("kv_heads", 32),
        "intermediate_size": Key("ff_width", 22016),
    }
    derived_from = window_keys.KEYS
    nullable_keys = (*LlamaLike.nullable_keys, "sliding_window")
    heads_must_divide_width = False

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        depth = fields["decoder_layers"]
        window = config_json.get("sliding_window", 4096) if config_json.get("use_sliding_window") else None
        first_windowed = depth if window is None else config_json.get("max_window_layers", 28)
        pattern = "".join("w" if layer >= first_windowed else "f" for layer in range(depth))
        return super().derived_fields(config_json, fields) | window_keys.read(config_json, window, pattern, depth)

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        windows = window_keys.write(config)
        types = windows["layer_types"]
        has_window = "sliding_attention" in types
        return {
            **super().derived_keys(config, config_json),
            **windows,
            "use_sliding_window": has_window,
            "max_window_layers": types.index("sliding_attention") if has_window else len(types),
        }


class Qwen2(QwenLike):
    name = "Qwen2"
    model_type = "qwen2"
    architectures = ("Qwen2ForCausalLM", "Qwen2Model")

    fixed_fields: ClassVar = QwenLike.fixed_fields | {"qkv_bias": True}

    def takes_tokenizer(self, tokenizer: Tokenizer) -> bool:
        """For this `model_type`, AutoTokenizer keeps only the vocabulary, and splits a text as Qwen does."""
        settings = json.loads(tokenizer.files().get(SETTINGS, "{}"))
        return str(settings.get("tokenizer_class")).startswith("Qwen2Tokenizer")


class Qwen3(QwenLike):
    name = "Qwen3"
    model_type = "qwen3"
    architectures = ("Qwen3ForCausalLM", "Qwen3Model")

    fixed_fields: ClassVar = QwenLike.fixed_fields | {"qk_norm": True}
    config_keys: ClassVar = QwenLike.config_keys | {"head_dim": Key("head_dim", 128)}
    required_values: ClassVar = QwenLike.required_values | {"attention_bias": False}
