"""Llama (Touvron et al., 2023): a decoder with RMSNorm, rotary positions and a gated feed-forward layer."""

import json
from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.decoder import DecoderFamily
from transformer_jax.storage.huggingface.families.family import Json, Key, in_every_layer


class Llama(DecoderFamily):
    name = "Llama"
    model_type = "llama"
    architectures = ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel")

    fixed_fields: ClassVar = {
        "positions": "rope",
        "norm": "rms",
        "pre_norm": True,
        "gated": True,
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
        "rope_theta": Key("rope_base", 10_000.0),
        "attention_bias": Key("use_bias", False),
        "mlp_bias": Key("use_bias", False),
        "attention_dropout": Key("attention_dropout", 0.0),
        "tie_word_embeddings": Key("tie_embeddings", False),
    }
    required_values: ClassVar = {"rope_interleaved": False, "partial_rotary_factor": 1.0}

    prefix = "model."
    layer_names: ClassVar = {
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/out": "self_attn.o_proj",
        "attention_norm": "input_layernorm",
        "feed_forward/gate": "mlp.gate_proj",
        "feed_forward/up": "mlp.up_proj",
        "feed_forward/down": "mlp.down_proj",
        "feed_forward_norm": "post_attention_layernorm",
    }
    ignored_tensors = (r"\.rotary_emb\.inv_freq$",)

    def normalize_config(self, config_json: Json) -> Json:
        """Version 5 of transformers nests `rope_theta` in `rope_parameters`, which version 4 called `rope_scaling`."""
        for key in ("rope_parameters", "rope_scaling"):
            _refuse_rope_scaling(key, config_json.get(key, {}))
        rope = config_json.get("rope_scaling") or config_json.get("rope_parameters", {})
        return config_json | rope

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return {
            "embedding/tokens": f"{self.prefix}embed_tokens.weight",
            **in_every_layer("decoder", f"{self.prefix}layers", self.layer_names),
            "decoder/final_norm": f"{self.prefix}norm",
            "head/unembedding": "lm_head.weight",
        }


def _refuse_rope_scaling(key: str, rope: Json) -> None:
    rope_type = rope.get("rope_type", rope.get("type"))
    if rope_type not in (None, "default"):
        raise ValueError(f"RoPE scaling ({key} of type {rope_type!r}) is not supported")
    if rope_type is None and rope.keys() - {"rope_theta", "partial_rotary_factor"}:
        raise ValueError(f"RoPE scaling ({key}={json.dumps(rope)}, which names no type) is not supported")
