"""The text models of Gemma 2 (Gemma Team, 2024) and Gemma 3 (2025).

Both are Llama with scaled embeddings, a norm after each sublayer too, and a window in some layers. Gemma 2 has soft
caps. Gemma 3 has QK-norm, and a RoPE base of their own for the windowed layers.
"""

import json
import re
from typing import ClassVar

import numpy as np

from transformer_jax.field_types import Positive, accepts, describe
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import rope_keys, window_keys
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.llama import LlamaLike


class GemmaLike(LlamaLike):
    """What both generations share. Their norms multiply by 1 + weight."""

    fixed_fields: ClassVar = LlamaLike.fixed_fields | {"scale_embeddings": True, "output_norm": True}
    config_keys: ClassVar = {name: key for name, key in LlamaLike.config_keys.items() if name != "hidden_act"} | {
        "hidden_size": Key("width", 2304),
        "num_hidden_layers": Key("decoder_layers", 26),
        "num_attention_heads": Key("heads", 8),
        "num_key_value_heads": Key("kv_heads", 4),
        "head_dim": Key("head_dim", 256),
        "intermediate_size": Key("ff_width", 9216),
        "hidden_activation": Key("activation", "gelu_pytorch_tanh"),
        "tie_word_embeddings": Key("tie_embeddings", True),
    }
    derived_from = window_keys.KEYS
    nullable_keys: ClassVar[tuple[str, ...]] = ("sliding_window", "final_logit_softcapping", "attn_logit_softcapping")
    required_values: ClassVar = LlamaLike.required_values | {
        "attention_bias": False,
        "use_bidirectional_attention": False,
    }

    layer_names: ClassVar = {
        **LlamaLike.layer_names,
        "attention_output_norm": "post_attention_layernorm",
        "feed_forward_norm": "pre_feedforward_layernorm",
        "feed_forward_output_norm": "post_feedforward_layernorm",
    }

    def default_window_pattern(self, config_json: Json) -> str:
        return "wf"

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        window = config_json.get("sliding_window", 4096)
        windows = window_keys.read(
            config_json, window, self.default_window_pattern(config_json), fields["decoder_layers"]
        )
        divisor = config_json.get("query_pre_attn_scalar", 256)  # the scores are divided by its root
        if not accepts(Positive, divisor):
            raise ValueError(f"query_pre_attn_scalar must be {describe(Positive)}, not {json.dumps(divisor)}")
        scale = None if divisor == fields["head_dim"] else divisor**-0.5
        return super().derived_fields(config_json, fields) | windows | {"attention_scale": scale}

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        """transformers takes only a whole number for the divisor, and only floats for the caps."""
        divisor = max(round(config.attention_scale**-2), 1) if config.attention_scale else config.head_size
        keys = super().derived_keys(config, config_json) | window_keys.write(config)
        keys |= {key: float(cap) for key, cap in config_json.items() if key.endswith("_softcapping") and cap}
        if config.activation == "gelu_tanh":
            keys["hidden_activation"] = "gelu_pytorch_tanh"  # the name for it in Gemma's own files
        return keys | {"query_pre_attn_scalar": divisor}

    def import_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        return weight + 1 if path.endswith("/scale") else weight

    def export_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        return weight - 1 if path.endswith("/scale") else weight


class Gemma2(GemmaLike):
    name = "Gemma 2"
    model_type = "gemma2"
    architectures = ("Gemma2ForCausalLM", "Gemma2Model")

    config_keys: ClassVar = GemmaLike.config_keys | {
        "vocab_size": Key("vocab_size", 256_000),
        "max_position_embeddings": Key("max_length", 8192),
        "attn_logit_softcapping": Key("attention_soft_cap", 50.0),
        "final_logit_softcapping": Key("logit_soft_cap", 30.0),
    }


class Gemma3(GemmaLike):
    """`attn_logit_softcapping` is refused: transformers has the key for this family, and does not apply it."""

    name = "Gemma 3"
    model_type = "gemma3_text"
    architectures: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3TextModel")

    fixed_fields: ClassVar = GemmaLike.fixed_fields | {"qk_norm": True}
    config_keys: ClassVar = GemmaLike.config_keys | {
        "vocab_size": Key("vocab_size", 262_208),
        "max_position_embeddings": Key("max_length", 131_072),
        "final_logit_softcapping": Key("logit_soft_cap", None),
    }
    nullable_keys = ("sliding_window",)
    tokens_without_rows = ("<image_soft_token>",)  # all sizes share a tokenizer, and the smallest read no images

    def default_window_pattern(self, config_json: Json) -> str:
        return "w" * (config_json.get("sliding_window_pattern", 6) - 1) + "f"

    def rope_fields(self, config_json: Json, max_length: int) -> Json:
        """Version 5 has parameters for each type of layer. Version 4's `rope_scaling` is for the full layers."""
        by_type = config_json.get("rope_parameters", {})
        if unknown := by_type.keys() - {"full_attention", "sliding_attention"}:
            raise ValueError(f"{min(unknown)} in rope_parameters is not supported: it has a part for each layer type")

        full = {"rope_theta": config_json.get("rope_theta", 1_000_000.0)} | (by_type.get("full_attention") or {})
        key = "rope_parameters"
        if scaling := config_json.get("rope_scaling"):
            if "type" in scaling and "rope_type" not in scaling:
                raise ValueError("rope_scaling must say rope_type and not type, which transformers ignores in Gemma 3")
            full |= scaling
            key = "rope_scaling"

        windowed = {"rope_theta": config_json.get("rope_local_base_freq", 10_000.0)}
        windowed |= by_type.get("sliding_attention") or {}
        windowed_fields = rope_keys.read_parameters("rope_parameters", windowed, max_length)
        if windowed_fields["rope_scaling"] != "none":
            raise ValueError("RoPE scaling for sliding_attention in rope_parameters is not supported")
        return rope_keys.read_parameters(key, full, max_length) | {"window_rope_base": windowed_fields["rope_base"]}

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        windowed_base = float(config.window_rope_base or config.rope_base)
        return super().derived_keys(config, config_json) | {"rope_local_base_freq": windowed_base}


class Gemma3WithImages(Gemma3):
    """The text model in a multimodal folder. It is exported as a `Gemma3`, without the image encoder."""

    model_type = "gemma3"
    architectures = ("Gemma3ForConditionalGeneration", "Gemma3Model")
    exports = False

    # Only the class for text alone applies this cap.
    config_keys: ClassVar = {name: key for name, key in Gemma3.config_keys.items() if name != "final_logit_softcapping"}
    ignored_tensors = (*Gemma3.ignored_tensors, r"^model\.(vision_tower|multi_modal_projector)\.")

    def normalize_config(self, config_json: Json) -> Json:
        """The outer config says only how the weights are stored."""
        outer_keys = ("tie_word_embeddings", "quantization_config", "auto_map")
        outer = {key: config_json[key] for key in outer_keys if key in config_json}
        return self.without_idle_nulls(config_json.get("text_config", {})) | {"tie_word_embeddings": True} | outer

    def current_tensor_name(self, name: str) -> str:
        name = name.replace("model.language_model.lm_head.", "lm_head.")
        return re.sub(r"^model\.language_model\.(model\.)?", "model.", name)

    def module_name(self, name: str) -> str:
        return re.sub(r"^model\.", "model.language_model.", name)
