"""T5 (Raffel et al., 2020), with T5 v1.1 and Flan-T5: an encoder-decoder with RMSNorm and relative positions."""

import dataclasses
from typing import ClassVar

import numpy as np

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.encoder_decoder import EncoderDecoderFamily
from transformer_jax.storage.huggingface.families.family import Json, Key, in_every_layer
from transformer_jax.tokenizers.base import Tokenizer


class T5(EncoderDecoderFamily):
    name = "T5"
    model_type = "t5"
    architectures = ("T5ForConditionalGeneration", "T5WithLMHeadModel")

    fixed_fields: ClassVar = {
        "positions": "relative",
        "norm": "rms",
        "pre_norm": True,
        "use_bias": False,
        "attention_scale": 1.0,
        "scale_embeddings": False,
    }
    config_keys: ClassVar = {
        "vocab_size": Key("vocab_size", 32128),
        "n_positions": Key("max_length", 512),
        "d_model": Key("width", 512),
        "num_layers": Key("encoder_layers", 6),
        "num_decoder_layers": Key("decoder_layers", lambda fields: fields["encoder_layers"]),
        "num_heads": Key("heads", 8),
        "d_kv": Key("head_dim", 64),
        "d_ff": Key("ff_width", 2048),
        "dense_act_fn": Key("activation", "relu"),
        "is_gated_act": Key("gated", False),
        "layer_norm_epsilon": Key("norm_epsilon", 1e-6),
        "relative_attention_num_buckets": Key("relative_buckets", 32),
        "relative_attention_max_distance": Key("relative_max_distance", 128),
        "decoder_start_token_id": Key("start_token", 0),
        "dropout_rate": Key("dropout", 0.1),
        "tie_word_embeddings": Key("tie_embeddings", True),
    }
    key_aliases: ClassVar = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }
    kept_keys = ("classifier_dropout",)
    heads_must_divide_width = False

    duplicate_tensors: ClassVar = {
        "encoder.embed_tokens.weight": "embedding/tokens",
        "decoder.embed_tokens.weight": "embedding/tokens",
    }
    ignored_tensors = (r"EncDecAttention\.relative_attention_bias\.",)

    def normalize_config(self, config_json: Json) -> Json:
        """`feed_forward_proj`, such as "gated-gelu", gives the defaults of the two keys that we read."""
        feed_forward = config_json.get("feed_forward_proj", "relu")
        activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
        return {"dense_act_fn": activation, "is_gated_act": feed_forward.startswith("gated-")} | config_json

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        scales_output = config_json.get("scale_decoder_outputs", fields["tie_embeddings"])
        return {
            "head": "scaled" if scales_output else "linear",
            "attention_dropout": fields["dropout"],  # it has one rate for all
        }

    def exported_config(self, config: ModelConfig) -> ModelConfig:
        """Version 4 of transformers scales before a tied head and no other, so the final norm makes up the rest."""
        if config.head not in ("linear", "scaled"):
            return config
        return dataclasses.replace(config, head="scaled" if config.tie_embeddings else "linear")

    def export_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        if path != "decoder/final_norm/scale" or self.exported_config(config).head == config.head:
            return weight
        scale = np.float32(config.width**-0.5)
        return weight * scale if config.head == "scaled" else weight / scale

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        activation = config_json["dense_act_fn"]
        if not config.gated:
            return {"feed_forward_proj": activation}
        return {"feed_forward_proj": "gated-gelu" if activation == "gelu_new" else f"gated-{activation}"}

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return {
            "embedding/tokens": "shared.weight",
            **_stack_names("encoder", feed_forward="layer.1", gated=config.gated),
            **_stack_names("decoder", feed_forward="layer.2", gated=config.gated),
            "head/unembedding": "lm_head.weight",
        }

    def banned_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The sentinels stay possible, as T5 fills in blanks with them."""
        banned = super().banned_tokens(tokenizer)
        return frozenset(token for token in banned if not tokenizer.pieces([token])[0].startswith("<extra_id_"))


def _stack_names(stack: str, feed_forward: str, gated: bool) -> dict[str, str]:
    """T5 numbers the sublayers of a block, so its `feed_forward` is the second or the third."""
    layer_names = {
        "attention/query": "layer.0.SelfAttention.q",
        "attention/key": "layer.0.SelfAttention.k",
        "attention/value": "layer.0.SelfAttention.v",
        "attention/out": "layer.0.SelfAttention.o",
        "attention_norm": "layer.0.layer_norm",
        "cross_attention/query": "layer.1.EncDecAttention.q",
        "cross_attention/key": "layer.1.EncDecAttention.k",
        "cross_attention/value": "layer.1.EncDecAttention.v",
        "cross_attention/out": "layer.1.EncDecAttention.o",
        "cross_attention_norm": "layer.1.layer_norm",
        "feed_forward/gate": f"{feed_forward}.DenseReluDense.wi_0",
        "feed_forward/up": f"{feed_forward}.DenseReluDense.{'wi_1' if gated else 'wi'}",
        "feed_forward/down": f"{feed_forward}.DenseReluDense.wo",
        "feed_forward_norm": f"{feed_forward}.layer_norm",
    }
    return {
        **in_every_layer(stack, f"{stack}.block", layer_names),
        f"{stack}/relative_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        f"{stack}/final_norm": f"{stack}.final_layer_norm",
    }
