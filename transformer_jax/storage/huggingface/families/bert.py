"""BERT (Devlin et al., 2019): a Post-LN encoder with learned positions."""

from collections.abc import Mapping
from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.encoder import EncoderFamily, WithClassifier, WithoutHead
from transformer_jax.storage.huggingface.families.family import Json, Key, in_every_layer


class Bert(EncoderFamily):
    name = "BERT"
    model_type = "bert"
    architectures: ClassVar[tuple[str, ...]] = ("BertForMaskedLM", "BertForPreTraining")

    fixed_fields: ClassVar = {
        "positions": "learned",
        "scale_embeddings": False,
        "embedding_norm": True,
        "head": "transform",
        "output_bias": True,
    }
    config_keys: ClassVar[Mapping[str, Key]] = {
        "vocab_size": Key("vocab_size", 30522),
        "max_position_embeddings": Key("max_length", 512),
        "type_vocab_size": Key("token_types", 2),
        "hidden_size": Key("width", 768),
        "num_hidden_layers": Key("encoder_layers", 12),
        "num_attention_heads": Key("heads", 12),
        "intermediate_size": Key("ff_width", 3072),
        "hidden_act": Key("activation", "gelu"),
        "layer_norm_eps": Key("norm_epsilon", 1e-12),
        "hidden_dropout_prob": Key("dropout", 0.1),
        "attention_probs_dropout_prob": Key("attention_dropout", 0.1),
    }
    required_values: ClassVar = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    }
    kept_keys = ("classifier_dropout",)

    prefix = "bert."
    layer_names: ClassVar = {
        "attention/query": "attention.self.query",
        "attention/key": "attention.self.key",
        "attention/value": "attention.self.value",
        "attention/out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward/up": "intermediate.dense",
        "feed_forward/down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    }
    head_names: ClassVar[Mapping[str, str]] = {
        "head/transform": "cls.predictions.transform.dense",
        "head/norm": "cls.predictions.transform.LayerNorm",
        "head/bias": "cls.predictions.bias",
    }
    duplicate_tensors: ClassVar[Mapping[str, str]] = {
        "cls.predictions.decoder.weight": "embedding/tokens",
        "cls.predictions.decoder.bias": "head/bias",
    }
    ignored_tensors: ClassVar[tuple[str, ...]] = (r"pooler\.", r"seq_relationship\.", r"\.position_ids$")

    def required_changes(self, config: ModelConfig) -> Json:
        """transformers always looks up a token's type."""
        return {} if config.token_types else {"token_types": 1}

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return {
            "embedding/tokens": f"{self.prefix}embeddings.word_embeddings.weight",
            "embedding/positions": f"{self.prefix}embeddings.position_embeddings.weight",
            "embedding/types": f"{self.prefix}embeddings.token_type_embeddings.weight",
            "embedding/norm": f"{self.prefix}embeddings.LayerNorm",
            **in_every_layer("encoder", f"{self.prefix}encoder.layer", self.layer_names),
            **self.head_names,
        }

    def current_tensor_name(self, name: str) -> str:
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class BertClassifier(WithClassifier, Bert):
    name = "a BERT classifier"
    architectures = ("BertForSequenceClassification",)
    head_names: ClassVar[Mapping[str, str]] = {
        "head/pooler": "bert.pooler.dense",
        "head/classes": "classifier.weight",
        "head/bias": "classifier.bias",
    }
    ignored_tensors = (r"\.position_ids$",)


class HeadlessBert(WithoutHead, Bert):
    name = "a headless BERT"
    architectures = ("BertModel",)


FAMILIES = (Bert(), BertClassifier(), HeadlessBert())
