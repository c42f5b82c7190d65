"""Llama 1 to 3 (Touvron et al., 2023): a decoder with RMSNorm, rotary positions and a gated feed-forward layer."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import rope_keys
from transformer_jax.storage.huggingface.families.decoder import DecoderFamily
from transformer_jax.storage.huggingface.families.family import Json, Key, in_every_layer


class LlamaLike(DecoderFamily):
    """What Llama shares with Mistral, Qwen and Gemma: most keys, the rotary positions and the tensors' names."""

    fixed_fields: ClassVar = {
        "positions": "rope",
        "norm": "rms",
        "pre_norm": True,
        "gated": True,
        "use_bias": False,
        "scale_embeddings": False,
        "dropout": 0.0,
    }
    config_keys: ClassVar = {
        "vocab_size": Key("vocab_size", 32000),
        "max_position_embeddings": Key("max_length", 2048),
        "hidden_size": Key("width", 4096),
        "num_hidden_layers": Key("decoder_layers", 32),
        "num_attention_heads": Key("heads", 32),
        "num_key_value_heads": Key("kv_heads", None),
        "head_dim": Key("head_dim", None),
        "intermediate_size": Key("ff_width", 11008),
        "hidden_act": Key("activation", "silu"),
        "rms_norm_eps": Key("norm_epsilon", 1e-6),
        "attention_dropout": Key("attention_dropout", 0.0),
        "tie_word_embeddings": Key("tie_embeddings", False),
    }
    nullable_keys: ClassVar[tuple[str, ...]] = ("num_key_value_heads",)  # null is one for each query head
    required_values: ClassVar = {"rope_interleaved": False, "partial_rotary_factor": 1.0}

    prefix = "model."
    layer_names: ClassVar[Mapping[str, str]] = {
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/out": "self_attn.o_proj",
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "attention_norm": "input_layernorm",
        "feed_forward/gate": "mlp.gate_proj",
        "feed_forward/up": "mlp.up_proj",
        "feed_forward/down": "mlp.down_proj",
        "feed_forward_norm": "post_attention_layernorm",
    }
    ignored_tensors: ClassVar[tuple[str, ...]] = (r"\.rotary_emb\.inv_freq$",)

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        return self.rope_fields(config_json, fields["max_length"])

    def rope_fields(self, config_json: Json, max_length: int) -> Json:
        return rope_keys.read(config_json, default_base=10_000.0, max_length=max_length)

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        return rope_keys.write(config)

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return {
            "embedding/tokens": f"{self.prefix}embed_tokens.weight",
            **in_every_layer("decoder", f"{self.prefix}layers", self.layer_names),
            "decoder/final_norm": f"{self.prefix}norm",
            "head/unembedding": "lm_head.weight",
        }


class Llama(LlamaLike):
    """It has biases on all projections or on none, so a model with `qkv_bias` gets zeros for the others."""

    name = "Llama"
    model_type = "llama"
    architectures = ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel")

    fixed_fields: ClassVar = {field: value for field, value in LlamaLike.fixed_fields.items() if field != "use_bias"}
    config_keys: ClassVar = LlamaLike.config_keys | {
        "attention_bias": Key("use_bias", False),
        "mlp_bias": Key("use_bias", False),
    }

    def exported_config(self, config: ModelConfig) -> ModelConfig:
        config = super().exported_config(config)
        return dataclasses.replace(config, use_bias=config.use_bias or config.qkv_bias, qkv_bias=False)

    def added_weights(self, config: ModelConfig) -> dict[str, np.ndarray]:
        if config.use_bias or not config.qkv_bias:
            return {}
        widths = {
            "attention/out": config.width,
            "feed_forward/gate": config.ff_width,
            "feed_forward/up": config.ff_width,
            "feed_forward/down": config.width,
        }
        return {
            f"decoder/layers/{module}/bias": np.zeros((config.decoder_layers, width), np.float32)
            for module, width in widths.items()
        }
