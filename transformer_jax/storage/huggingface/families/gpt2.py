"""GPT-2 (Radford et al., 2019): a Pre-LN decoder with learned positions."""

from typing import ClassVar

import numpy as np

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.decoder import DecoderFamily
from transformer_jax.storage.huggingface.families.family import Json, Key, in_every_layer


class GPT2(DecoderFamily):
    name = "GPT-2"
    model_type = "gpt2"
    architectures = ("GPT2LMHeadModel", "GPT2Model")

    fixed_fields: ClassVar = {"positions": "learned", "pre_norm": True, "scale_embeddings": False}
    config_keys: ClassVar = {
        "vocab_size": Key("vocab_size", 50257),
        "n_positions": Key("max_length", 1024),
        "n_embd": Key("width", 768),
        "n_layer": Key("decoder_layers", 12),
        "n_head": Key("heads", 12),
        "n_inner": Key("ff_width", lambda fields: 4 * fields["width"]),
        "activation_function": Key("activation", "gelu_new"),
        "layer_norm_epsilon": Key("norm_epsilon", 1e-5),
        "resid_pdrop": Key("dropout", 0.1),
        "embd_pdrop": Key("dropout", 0.1),
        "attn_pdrop": Key("attention_dropout", 0.1),
        "tie_word_embeddings": Key("tie_embeddings", True),
    }
    key_aliases: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    required_values: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    kept_keys = ("embd_pdrop",)

    prefix = "transformer."
    layer_names: ClassVar = {
        "attention/query": "attn.c_attn",
        "attention/key": "attn.c_attn",
        "attention/value": "attn.c_attn",
        "attention/out": "attn.c_proj",
        "attention_norm": "ln_1",
        "feed_forward/up": "mlp.c_fc",
        "feed_forward/down": "mlp.c_proj",
        "feed_forward_norm": "ln_2",
    }
    ignored_tensors = (r"\.attn\.(masked_)?bias$",)  # the causal mask

    def kept_config(self, config_json: Json) -> Json:
        if config_json.get("embd_pdrop") == config_json.get("resid_pdrop"):
            return {}  # so that it goes on following `dropout`, which fine-tuning may change
        return super().kept_config(config_json)

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return {
            "embedding/tokens": f"{self.prefix}wte.weight",
            "embedding/positions": f"{self.prefix}wpe.weight",
            **in_every_layer("decoder", f"{self.prefix}h", self.layer_names),
            "decoder/final_norm": f"{self.prefix}ln_f",
            "head/unembedding": "lm_head.weight",
        }

    def tensor_view(self, path: str, weight: np.ndarray) -> np.ndarray:
        return weight  # its Conv1D is [in, out], as our kernels are
