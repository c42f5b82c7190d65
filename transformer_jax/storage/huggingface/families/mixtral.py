"""Mixtral (Jiang et al., 2024): Mistral with a mixture of experts in every layer."""

from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import rope_keys
from transformer_jax.storage.huggingface.families.experts import ExpertsLike
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.mistral import Mistral


class Mixtral(ExpertsLike):
    name = "Mixtral"
    model_type = "mixtral"
    architectures = ("MixtralForCausalLM", "MixtralModel")

    fixed_fields: ClassVar = ExpertsLike.fixed_fields | {"normalize_gates": True}
    config_keys: ClassVar = Mistral.config_keys | {
        "rms_norm_eps": Key("norm_epsilon", 1e-5),
        "num_local_experts": Key("experts", 8),
        "num_experts_per_tok": Key("experts_per_token", 2),
    }
    key_aliases: ClassVar = {"num_experts": "num_local_experts"}
    derived_from = ("sliding_window",)
    kept_keys = ("router_jitter_noise",)  # it acts only in training

    mixture_name = "block_sparse_moe"
    projection_names: ClassVar = {"gate": "w1", "up": "w3", "down": "w2"}

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        return super().derived_fields(config_json, fields) | {"window": config_json.get("sliding_window")}

    def rope_fields(self, config_json: Json, max_length: int) -> Json:
        return rope_keys.read(config_json, default_base=1_000_000.0, max_length=max_length)

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        return super().derived_keys(config, config_json) | {"sliding_window": config.window}

    def current_tensor_name(self, name: str) -> str:
        return name.replace(".mlp.", f".{self.mixture_name}.")  # as transformers 5 calls it in memory
