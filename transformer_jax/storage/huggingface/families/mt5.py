"""mT5 (Xue et al., 2020): T5 v1.1 for 101 languages. It never scales the decoder's output, even if its head is tied."""

import dataclasses
from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.t5 import T5


class MT5(T5):
    name = "mT5"
    model_type = "mt5"
    architectures = ("MT5ForConditionalGeneration", "T5ForConditionalGeneration")  # its first folders name T5's class

    config_keys: ClassVar = T5.config_keys | {
        "vocab_size": Key("vocab_size", 250112),
        "n_positions": Key("max_length", 1024),  # the length that it was pretrained on
        "num_layers": Key("encoder_layers", 8),
        "num_heads": Key("heads", 6),
        "d_ff": Key("ff_width", 1024),
    }

    def normalize_config(self, config_json: Json) -> Json:
        return super().normalize_config({"feed_forward_proj": "gated-gelu"} | config_json)

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        return super().derived_fields(config_json, fields) | {"head": "linear"}

    def exported_config(self, config: ModelConfig) -> ModelConfig:
        """T5's `export_weight` moves a scale into the final norm."""
        return dataclasses.replace(config, head="linear") if config.head == "scaled" else config
