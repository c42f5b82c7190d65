"""M2M-100 (Fan et al., 2020), which is also the family of NLLB-200: the paper's model with Pre-LN.

Its sinusoids are fairseq's. The sines come first, as in Marian. The slowest has the frequency 1 / 10000, which the
paper's stop one step short of. And a text's first position is the one after `pad_token_id`.
"""

from typing import ClassVar

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.bart import FAIRSEQ_KEYS
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.marian import SinesFirstLayout
from transformer_jax.tokenizers.base import Tokenizer

DEFAULT_PAD = 1


class M2M100(SinesFirstLayout):
    name = "M2M-100"
    model_type = "m2m_100"
    architectures = ("M2M100ForConditionalGeneration", "M2M100Model")

    fixed_fields: ClassVar = {"pre_norm": True}
    config_keys: ClassVar = FAIRSEQ_KEYS | {
        "vocab_size": Key("vocab_size", 128112),
        "activation_function": Key("activation", "relu"),
        "scale_embedding": Key("scale_embeddings", True),
        "attention_dropout": Key("attention_dropout", 0.1),
    }
    required_values: ClassVar = {"tie_word_embeddings": True}  # untied, it has a table for each side

    prefix = "model."
    ignored_tensors = (r"\.embed_positions\.(weights|_float_tensor)$",)
    default_decode = DecodeConfig(split_sentences=True)  # its models are trained on single sentences

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        width = fields["width"]
        if not _has_sinusoids(width):
            raise ValueError(f"d_model={width} is not supported: it must be even, and at least 4")
        pad = config_json.get("pad_token_id", DEFAULT_PAD)
        if fields["start_token"] == pad:  # transformers would give it no position
            raise ValueError(f"decoder_start_token_id={pad} is not supported, as it is also the pad_token_id")
        pairs = width // 2
        return {"first_position": pad + 1, "sinusoid_base": 10_000.0 ** (pairs / (pairs - 1))}

    def kept_config(self, config_json: Json) -> Json:
        """The tokenizer's class says which language tokens there are. Its own settings may name another."""
        return super().kept_config(config_json) | {
            "tokenizer_class": config_json.get("tokenizer_class") or "M2M100Tokenizer"
        }

    def required_changes(self, config: ModelConfig) -> Json:
        changes = super().required_changes(config)
        if config.first_position == 0:
            changes["first_position"] = DEFAULT_PAD + 1
        pad = changes.get("first_position", config.first_position) - 1
        if changes.get("start_token", config.start_token) == pad:
            changes["start_token"] = 0 if pad else 1
        if not _has_sinusoids(config.width):
            changes["width"] = 4 * config.width
        return changes

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        return {"pad_token_id": config.first_position - 1}

    def special_token_ids(self, token_ids: Json, config: ModelConfig, tokenizer: Tokenizer) -> Json:
        pad = config.first_position - 1
        if pad not in tokenizer.banned_ids:
            raise InputError(
                f"M2M-100 cannot have first_position={config.first_position} with this tokenizer: "
                f"transformers would take its token {pad} for padding"
            )
        return super().special_token_ids(token_ids, config, tokenizer) | {"pad_token_id": pad}


def _has_sinusoids(width: int) -> bool:
    """Whether fairseq's sinusoids of this width are the paper's with another base."""
    return width >= 4 and width % 2 == 0
