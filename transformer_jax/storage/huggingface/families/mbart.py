"""mBART (Liu et al., 2020) and mBART-50: BART with Pre-LN, and with a token for each language."""

import dataclasses
from typing import ClassVar

from etils import epath

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.storage.huggingface.families.bart import BartLayout
from transformer_jax.storage.huggingface.families.family import Json
from transformer_jax.storage.saved import SavedModel


class MBart(BartLayout):
    name = "mBART"
    model_type = "mbart"
    architectures = ("MBartForConditionalGeneration", "MBartModel")

    fixed_fields: ClassVar = BartLayout.fixed_fields | {"pre_norm": True}
    default_decode = DecodeConfig(split_sentences=True)

    def normalize_config(self, config_json: Json) -> Json:
        """With no start token, transformers starts the decoder from `bos_token_id`."""
        return {"decoder_start_token_id": config_json.get("bos_token_id", 0)} | config_json

    def kept_config(self, config_json: Json) -> Json:
        """The tokenizer's class says where the language tokens go. mBART-50 may name it only in config.json."""
        return super().kept_config(config_json) | {
            "tokenizer_class": config_json.get("tokenizer_class") or "MBartTokenizer"
        }

    def finish_import(self, saved: SavedModel, folder: epath.Path, is_our_export: bool) -> SavedModel:
        """A model without languages, such as BARThez, is no translator, and reads whole documents."""
        if is_our_export or saved.tokenizer.languages:
            return saved
        return dataclasses.replace(saved, decode=dataclasses.replace(saved.decode, split_sentences=False))
