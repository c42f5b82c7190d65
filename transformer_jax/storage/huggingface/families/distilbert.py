"""DistilBERT (Sanh et al., 2019): BERT without token types, and with ReLU in its classifier."""

from collections.abc import Mapping
from typing import ClassVar

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.bert import Bert
from transformer_jax.storage.huggingface.families.encoder import EncoderFamily, WithClassifier, WithoutHead
from transformer_jax.storage.huggingface.families.family import Key, in_every_layer


class DistilBert(EncoderFamily):
    name = "DistilBERT"
    model_type = "distilbert"
    architectures = ("DistilBertForMaskedLM",)

    # With any head it has the classifier's activation, so that one which is fine-tuned from it is a DistilBERT too.
    fixed_fields: ClassVar = {**Bert.fixed_fields, "norm_epsilon": 1e-12, "classifier_activation": "relu"}
    config_keys: ClassVar = {
        "vocab_size": Key("vocab_size", 30522),
        "max_position_embeddings": Key("max_length", 512),
        "dim": Key("width", 768),
        "n_layers": Key("encoder_layers", 6),
        "n_heads": Key("heads", 12),
        "hidden_dim": Key("ff_width", 3072),
        "activation": Key("activation", "gelu"),
        "dropout": Key("dropout", 0.1),
        "attention_dropout": Key("attention_dropout", 0.1),
    }
    key_aliases: ClassVar = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    required_values: ClassVar = {"tie_word_embeddings": True}
    kept_keys = ("seq_classif_dropout", "sinusoidal_pos_embds")  # sinusoids are only the first values of a stored table

    prefix = "distilbert."
    layer_names: ClassVar = {
        "attention/query": "attention.q_lin",
        "attention/key": "attention.k_lin",
        "attention/value": "attention.v_lin",
        "attention/out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "feed_forward/up": "ffn.lin1",
        "feed_forward/down": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    }
    head_names: ClassVar[Mapping[str, str]] = {
        "head/transform": "vocab_transform",
        "head/norm": "vocab_layer_norm",
        "head/bias": "vocab_projector.bias",
    }
    duplicate_tensors: ClassVar[Mapping[str, str]] = {"vocab_projector.weight": "embedding/tokens"}
    ignored_tensors: ClassVar[tuple[str, ...]] = (r"\.position_ids$",)

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return {
            "embedding/tokens": f"{self.prefix}embeddings.word_embeddings.weight",
            "embedding/positions": f"{self.prefix}embeddings.position_embeddings.weight",
            "embedding/norm": f"{self.prefix}embeddings.LayerNorm",
            **in_every_layer("encoder", f"{self.prefix}transformer.layer", self.layer_names),
            **self.head_names,
        }


class DistilBertClassifier(WithClassifier, DistilBert):
    name = "a DistilBERT classifier"
    architectures = ("DistilBertForSequenceClassification",)
    head_names: ClassVar[Mapping[str, str]] = {
        "head/pooler": "pre_classifier",
        "head/classes": "classifier.weight",
        "head/bias": "classifier.bias",
    }


class HeadlessDistilBert(WithoutHead, DistilBert):
    name = "a headless DistilBERT"
    architectures = ("DistilBertModel",)


FAMILIES = (DistilBert(), DistilBertClassifier(), HeadlessDistilBert())
