"""Qwen3-MoE (Yang et al., 2025): Qwen3 with a mixture of many small experts in every layer."""

from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.experts import ExpertsLike
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.qwen import Qwen3


class Qwen3Moe(ExpertsLike):
    name = "Qwen3-MoE"
    model_type = "qwen3_moe"
    architectures = ("Qwen3MoeForCausalLM", "Qwen3MoeModel")

    fixed_fields: ClassVar = Qwen3.fixed_fields
    config_keys: ClassVar = {name: key for name, key in Qwen3.config_keys.items() if name != "intermediate_size"} | {
        "hidden_size": Key("width", 2048),
        "num_hidden_layers": Key("decoder_layers", 24),
        "num_key_value_heads": Key("kv_heads", 4),
        "head_dim": Key("head_dim", None),
        "moe_intermediate_size": Key("ff_width", 768),
        "num_experts": Key("experts", 128),
        "num_experts_per_tok": Key("experts_per_token", 8),
        "norm_topk_prob": Key("normalize_gates", False),
    }
    key_aliases: ClassVar = {"num_local_experts": "num_experts"}
    derived_from = ("sliding_window",)
    # The last two would make some layers dense, and the layers of a stack have one shape.
    required_values: ClassVar = Qwen3.required_values | {"mlp_only_layers": [], "decoder_sparse_step": 1}
    kept_keys = ("intermediate_size",)  # that of the dense layers

    mixture_name = "mlp"
    projection_names: ClassVar = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        window = config_json.get("sliding_window", 4096) if config_json.get("use_sliding_window") else None
        return super().derived_fields(config_json, fields) | {"window": window}

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        windows = {"sliding_window": config.window, "use_sliding_window": config.window is not None}
        return super().derived_keys(config, config_json) | windows
