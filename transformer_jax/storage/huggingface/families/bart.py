"""BART (Lewis et al., 2019): the paper's model with GELU, and with learned positions and an embedding norm per side."""

from typing import ClassVar

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.storage.huggingface.families.marian import MarianLayout

# The keys of every family that comes from fairseq. Unlike Marian, they have one vocabulary size.
FAIRSEQ_KEYS = {name: key for name, key in MarianLayout.config_keys.items() if name != "decoder_vocab_size"} | {
    "vocab_size": Key("vocab_size", 50265),
    "decoder_start_token_id": Key("start_token", 2),
}


class BartLayout(MarianLayout):
    """The keys and tensor names that BART and mBART have in common."""

    fixed_fields: ClassVar = {
        "positions": "learned",
        "first_position": 2,
        "separate_positions": True,
        "embedding_norm": True,
        "output_bias": True,
    }
    config_keys: ClassVar = FAIRSEQ_KEYS
    required_values: ClassVar = {"tie_word_embeddings": True}  # untied, it has a table for each side

    prefix = "model."
    ignored_tensors = (r"coder\.version$",)
    optional_tensors = ("final_logits_bias",)

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return super().tensor_names(config) | {
            "embedding/positions": "model.encoder.embed_positions.weight",
            "embedding/norm": "model.encoder.layernorm_embedding",
            "target_embedding/positions": "model.decoder.embed_positions.weight",
            "target_embedding/norm": "model.decoder.layernorm_embedding",
        }


class Bart(BartLayout):
    name = "BART"
    model_type = "bart"
    architectures = ("BartForConditionalGeneration", "BartModel")

    default_decode = DecodeConfig(split_sentences=False)  # its models read whole documents

    def unapplied_generation(self, generation: Json) -> Json:
        return super().unapplied_generation(generation) | {"length_penalty": 1}

    def alpha(self, generation: Json, decode: DecodeConfig) -> float:
        """A summariser's `length_penalty` is tuned together with its minimum length, so it does not stand for ours."""
        return decode.alpha
