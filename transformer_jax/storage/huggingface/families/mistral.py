"""Mistral (Jiang et al., 2023): Llama with a sliding window in every layer. Ministral chooses the layers."""

from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import window_keys
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.llama import LlamaLike


class Mistral(LlamaLike):
    name = "Mistral"
    model_type = "mistral"
    architectures: ClassVar[tuple[str, ...]] = ("MistralForCausalLM", "MistralModel")

    config_keys: ClassVar = LlamaLike.config_keys | {
        "max_position_embeddings": Key("max_length", 131_072),
        "num_key_value_heads": Key("kv_heads", 8),
        "intermediate_size": Key("ff_width", 14336),
    }
    derived_from = window_keys.KEYS  # transformers opens a Mistral that has `layer_types` as a Ministral
    nullable_keys = (*LlamaLike.nullable_keys, "sliding_window")
    heads_must_divide_width = False

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        window = config_json.get("sliding_window", 4096)
        windows = window_keys.read(config_json, window, "f" if window is None else "w", fields["decoder_layers"])
        return super().derived_fields(config_json, fields) | windows

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        return super().derived_keys(config, config_json) | {"sliding_window": config.window}


class Ministral(Mistral):
    name = "Ministral"
    model_type = "ministral"
    architectures = ("MinistralForCausalLM", "MinistralModel", *Mistral.architectures)

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        return super().derived_keys(config, config_json) | window_keys.write(config)
