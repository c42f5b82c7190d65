"""RoBERTa (Liu et al., 2019) and XLM-R (Conneau et al., 2020): BERT with positions that start after the padding's."""

from collections.abc import Mapping
from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.bert import Bert
from transformer_jax.storage.huggingface.families.encoder import WithClassifier, WithoutHead
from transformer_jax.storage.huggingface.families.family import Json, Key
from transformer_jax.tokenizers.base import Tokenizer


class Roberta(Bert):
    name = "RoBERTa"
    model_type = "roberta"
    architectures = ("RobertaForMaskedLM",)

    config_keys: ClassVar[Mapping[str, Key]] = {**Bert.config_keys, "vocab_size": Key("vocab_size", 50265)}

    prefix = "roberta."
    head_names: ClassVar[Mapping[str, str]] = {
        "head/transform": "lm_head.dense",
        "head/norm": "lm_head.layer_norm",
        "head/bias": "lm_head.bias",
    }
    duplicate_tensors: ClassVar[Mapping[str, str]] = {
        "lm_head.decoder.weight": "embedding/tokens",
        "lm_head.decoder.bias": "head/bias",
    }

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        if "head/transform" in self.head_names and fields["activation"] != "gelu":
            raise ValueError(
                f"hidden_act={config_json['hidden_act']!r} is not supported with the masked-language head, "
                "which has GELU whatever the layers have"
            )
        first_position = config_json.get("pad_token_id", 1) + 1
        return {"first_position": first_position, "max_length": fields["max_length"] - first_position}

    def required_changes(self, config: ModelConfig) -> Json:
        changes = super().required_changes(config)
        if "head/transform" in self.head_names and config.activation != "gelu":
            changes["activation"] = "gelu"
        if not config.first_position:
            changes["first_position"] = 2
        return changes

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        return {
            "pad_token_id": config.first_position - 1,
            "max_position_embeddings": config.first_position + config.max_length,
        }

    def takes_tokenizer(self, tokenizer: Tokenizer) -> bool:
        """transformers gives no position to the token `first_position - 1`, which only its own tokenizer pads with."""
        return False


class RobertaClassifier(WithClassifier, Roberta):
    name = "a RoBERTa classifier"
    architectures = ("RobertaForSequenceClassification",)
    head_names: ClassVar[Mapping[str, str]] = {
        "head/pooler": "classifier.dense",
        "head/classes": "classifier.out_proj.weight",
        "head/bias": "classifier.out_proj.bias",
    }


class HeadlessRoberta(WithoutHead, Roberta):
    name = "a headless RoBERTa"
    architectures = ("RobertaModel",)


class XlmRoberta(Roberta):
    name = "XLM-R"
    model_type = "xlm-roberta"
    architectures = ("XLMRobertaForMaskedLM",)
    config_keys = Bert.config_keys


class XlmRobertaClassifier(WithClassifier, XlmRoberta):
    name = "an XLM-R classifier"
    architectures = ("XLMRobertaForSequenceClassification",)
    head_names = RobertaClassifier.head_names


class HeadlessXlmRoberta(WithoutHead, XlmRoberta):
    name = "a headless XLM-R"
    architectures = ("XLMRobertaModel",)


FAMILIES = (
    Roberta(),
    RobertaClassifier(),
    HeadlessRoberta(),
    XlmRoberta(),
    XlmRobertaClassifier(),
    HeadlessXlmRoberta(),
)
