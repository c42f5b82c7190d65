"""Marian (Junczys-Dowmunt et al., 2018), the family of OPUS-MT: the paper's model, with two differences.

Its positions have all the sines and then all the cosines, where the paper interleaves them. And its decoder starts from
a `<pad>` token whose embedding is zero, where ours starts from a zero vector that is no token.
"""

import dataclasses
from typing import ClassVar

import numpy as np
from etils import epath

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig
from transformer_jax.models.model_config import ZERO_VECTOR
from transformer_jax.storage.huggingface.families.encoder_decoder import EncoderDecoderFamily
from transformer_jax.storage.huggingface.families.family import Key, in_every_layer
from transformer_jax.storage.huggingface.folder_layout import json_bytes
from transformer_jax.storage.huggingface.tokenizer_export import ConvertedTokenizer
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.loading import read_sentencepiece
from transformer_jax.tokenizers.pretrained import MARIAN_FILES, PIPELINE
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

SOURCE_MODEL, TARGET_MODEL, VOCABULARY = MARIAN_FILES
PAD = "<pad>"
PAD_LOGIT = -1e4  # keeps an added <pad> out of the softmax, and fits in float16


class MarianLayout(EncoderDecoderFamily):
    """The keys and tensor names that Marian has in common with BART's lineage, without Marian's own conversions."""

    fixed_fields: ClassVar = {"output_bias": True}
    config_keys: ClassVar = {
        "vocab_size": Key("vocab_size", 58101),
        "decoder_vocab_size": Key("vocab_size", lambda fields: fields["vocab_size"]),
        "max_position_embeddings": Key("max_length", 1024),
        "d_model": Key("width", 1024),
        "encoder_layers": Key("encoder_layers", 12),
        "decoder_layers": Key("decoder_layers", 12),
        "encoder_attention_heads": Key("heads", 16),
        "decoder_attention_heads": Key("heads", 16),
        "encoder_ffn_dim": Key("ff_width", 4096),
        "decoder_ffn_dim": Key("ff_width", 4096),
        "activation_function": Key("activation", "gelu"),
        "scale_embedding": Key("scale_embeddings", False),
        "decoder_start_token_id": Key("start_token", 58100),
        "dropout": Key("dropout", 0.1),
        "attention_dropout": Key("attention_dropout", 0.0),
    }
    key_aliases: ClassVar = {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }
    kept_keys: ClassVar[tuple[str, ...]] = (
        "activation_dropout",
        "encoder_layerdrop",
        "decoder_layerdrop",
        "classifier_dropout",
    )

    layer_names: ClassVar = {
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/out": "self_attn.out_proj",
        "attention_norm": "self_attn_layer_norm",
        "cross_attention/query": "encoder_attn.q_proj",
        "cross_attention/key": "encoder_attn.k_proj",
        "cross_attention/value": "encoder_attn.v_proj",
        "cross_attention/out": "encoder_attn.out_proj",
        "cross_attention_norm": "encoder_attn_layer_norm",
        "feed_forward/up": "fc1",
        "feed_forward/down": "fc2",
        "feed_forward_norm": "final_layer_norm",
    }
    duplicate_tensors: ClassVar = {
        "model.encoder.embed_tokens.weight": "embedding/tokens",
        "model.decoder.embed_tokens.weight": "embedding/tokens",
        "lm_head.weight": "embedding/tokens",
    }

    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        return {
            "embedding/tokens": "model.shared.weight",
            **in_every_layer("encoder", "model.encoder.layers", self.layer_names),
            **in_every_layer("decoder", "model.decoder.layers", self.layer_names),
            "encoder/final_norm": "model.encoder.layer_norm",
            "decoder/final_norm": "model.decoder.layer_norm",
            "head/bias": "final_logits_bias",
        }

    def tensor_view(self, path: str, weight: np.ndarray) -> np.ndarray:
        if path == "head/bias":
            return weight[np.newaxis]  # theirs is [1, vocab]
        return super().tensor_view(path, weight)


class SinesFirstLayout(MarianLayout):
    """That layout, for sinusoidal positions that have all the sines and then all the cosines."""

    def import_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        interleaved = np.argsort(_sines_first(config.width))
        return _reorder_width(path, weight, interleaved)

    def export_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        return _reorder_width(path, weight, _sines_first(config.width))


class Marian(SinesFirstLayout):
    name = "Marian"
    model_type = "marian"
    architectures = ("MarianMTModel",)

    required_values: ClassVar = {
        "share_encoder_decoder_embeddings": True,
        "tie_word_embeddings": True,
        "static_position_embeddings": True,
        "normalize_before": False,
        "normalize_embedding": False,
        "add_final_layer_norm": False,
    }
    ignored_tensors = (r"\.embed_positions\.weight$",)
    default_decode = DecodeConfig(split_sentences=True)  # its models are trained on single sentences

    def exported_config(self, config: ModelConfig) -> ModelConfig:
        config = dataclasses.replace(config, output_bias=True)
        if not _needs_pad(config):
            return config
        return dataclasses.replace(config, vocab_size=config.vocab_size + 1, start_token=config.vocab_size)

    def added_weights(self, config: ModelConfig) -> dict[str, np.ndarray]:
        return {} if config.output_bias else {"head/bias": np.zeros(config.vocab_size, np.float32)}

    def export_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        if _needs_pad(config) and path == "embedding/tokens":
            weight = np.pad(weight, ((0, 1), (0, 0)))
        if _needs_pad(config) and path == "head/bias":
            weight = np.pad(weight, (0, 1), constant_values=PAD_LOGIT)
        return super().export_weight(config, path, weight)

    def tokenizer_files(self, tokenizer: Tokenizer, config: ModelConfig) -> dict[str, bytes]:
        if _needs_pad(config) and not isinstance(tokenizer, SentencePieceTokenizer):
            raise InputError(
                "Marian cannot have start_token=-1 with a pretrained tokenizer, which has no room for <pad>"
            )
        return super().tokenizer_files(tokenizer, config)

    def convert_tokenizer(self, tokenizer: SentencePieceTokenizer, config: ModelConfig) -> ConvertedTokenizer:
        """Adds Marian's own files. AutoTokenizer still gets ours, as Marian's reads any leading >>text<< as a tag."""
        converted = super().convert_tokenizer(tokenizer, config)
        if _needs_pad(config):
            converted.add_pad_token(PAD, config.vocab_size)
        converted.extra_files = {
            SOURCE_MODEL: tokenizer.model,
            TARGET_MODEL: tokenizer.model,
            VOCABULARY: json_bytes(converted.vocabulary),
        }
        return converted

    def finish_import(self, saved: SavedModel, folder: epath.Path, is_our_export: bool) -> SavedModel:
        """Gives a model that was trained here back as it was: without the added `<pad>`, and with our tokenizer."""
        target_model = folder / TARGET_MODEL
        if not target_model.exists():
            return saved
        if _has_added_pad(saved):
            saved = _without_pad(saved)
        has_converted_tokenizer = is_our_export and (folder / PIPELINE).exists()
        if saved.config.start_token == ZERO_VECTOR or has_converted_tokenizer:
            imported = saved.tokenizer.conventions or Conventions()
            conventions = Conventions(
                clean_sources=imported.clean_sources,
                target_language=imported.target_language,
                keeps_placeholders=imported.keeps_placeholders,
            )
            saved = dataclasses.replace(saved, tokenizer=read_sentencepiece(target_model, conventions))
        return saved


def _needs_pad(config: ModelConfig) -> bool:
    return config.start_token == ZERO_VECTOR


def _has_added_pad(saved: SavedModel) -> bool:
    """Whether our export added the last row. Any other `<pad>` row has to stay, since it is part of the softmax."""
    starts_from_last_row = saved.config.start_token == saved.config.vocab_size - 1
    embedding = saved.params["embedding"]["tokens"][-1]
    bias = saved.params["head"]["bias"][-1]
    return starts_from_last_row and bias == PAD_LOGIT and not embedding.any()


def _without_pad(saved: SavedModel) -> SavedModel:
    """The model without its last row, and without its output bias if all that is left of it is zero."""
    params = saved.params | {"embedding": {"tokens": saved.params["embedding"]["tokens"][:-1]}}
    bias = params.pop("head")["bias"][:-1]
    has_bias = bool(bias.any())
    if has_bias:
        params["head"] = {"bias": bias}
    config = dataclasses.replace(saved.config, vocab_size=len(bias), start_token=ZERO_VECTOR, output_bias=has_bias)
    return dataclasses.replace(saved, config=config, params=params)


def _sines_first(width: int) -> np.ndarray:
    """The paper's dimensions in Marian's order: the even ones, which are sines, and then the odd ones."""
    return np.concatenate([np.arange(0, width, 2), np.arange(1, width, 2)])


def _reorder_width(path: str, weight: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Reorders the residual stream in one weight. Done to all that read or write it, this leaves the logits alone."""
    module, leaf = path.split("/")[-2:]
    if module == "head":  # only a bias for each token
        return weight
    if module in ("query", "key", "value", "up"):  # these read the stream, and their outputs lie outside it
        return weight.take(order, axis=-2) if leaf == "kernel" else weight
    return weight.take(order, axis=-1)
