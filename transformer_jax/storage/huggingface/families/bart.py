"""BART (Lewis et al., 2019): the paper's model with GELU, and with learned positions and an embedding norm per side."""

import json
from typing import ClassVar

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import source_cleaning
from transformer_jax.storage.huggingface.families.family import Key
from transformer_jax.storage.huggingface.families.marian import MarianLayout
from transformer_jax.storage.huggingface.folder_layout import json_bytes
from transformer_jax.tokenizers import pipelines
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.pretrained import PIPELINE, SETTINGS

# The keys of every family that comes from fairseq. Unlike Marian, they have one vocabulary size.
FAIRSEQ_KEYS = {name: key for name, key in MarianLayout.config_keys.items() if name != "decoder_vocab_size"} | {
    "vocab_size": Key("vocab_size", 50265),
    "decoder_start_token_id": Key("start_token", 2),
}
# What BART's tokenizer class gives without being told.
_SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
_PLAIN_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}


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

    kept_keys = (*BartLayout.kept_keys, "vocab_size")  # tells the tokenizer whether its <mask> has a row
    default_decode = DecodeConfig(split_sentences=False)  # its models read whole documents

    def tokenizer_files(self, tokenizer: Tokenizer, config: ModelConfig) -> dict[str, bytes]:
        """BART's own tokenizer class would drop the cleaning of sources, so that needs the one that keeps the file."""
        files = super().tokenizer_files(tokenizer, config)
        if source_cleaning.is_used_by(tokenizer) and PIPELINE in files:
            settings = json.loads(files.get(SETTINGS, "{}"))
            spec = json.loads(files[PIPELINE])
            pipelines.apply_settings(spec, settings)
            special = {token["content"] for token in spec["added_tokens"]}
            defaults = {setting: piece for setting, piece in _SPECIAL_TOKENS.items() if piece in special}
            files[PIPELINE] = json_bytes(spec)
            files[SETTINGS] = json_bytes(defaults | settings | _PLAIN_TOKENIZER)
        return files
