"""What a family says about itself: tables that serve both import and export, and hooks for what a table cannot say.

Two words keep the sides apart. A *field* belongs to our `ModelConfig`, and a *key* to their config.json. A *weight* is
an array in our parameters, named by its path, and a *tensor* is an array in their safetensors files.
"""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from etils import epath

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface import tokenizer_export
from transformer_jax.storage.huggingface.tokenizer_export import ConvertedTokenizer
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

Json = dict[str, Any]


class Key(NamedTuple):
    """A key of config.json that holds one field. Several keys may hold the same field, and must then agree."""

    field: str
    default: Any  # the value for an absent key, or a function from the fields read so far to that value


class FusedTensor(NamedTuple):
    """A stored stack of matrices, `[experts, rows, columns]`, that stands for several tensors of a family's table."""

    shape: list[int]
    parts: Mapping[str, tuple[int, slice]]  # by a tensor's name: its matrix, and its rows of that


class Family(abc.ABC):
    """The models that one class of transformers computes. A family overrides only the hooks that it needs."""

    name: ClassVar[str]  # for messages
    model_type: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]  # the classes of transformers that we read; an export names the first
    kind: ClassVar[str]
    exports: ClassVar[bool] = True  # if not, its models go out as another family

    # ---- config.json

    config_keys: ClassVar[Mapping[str, Key]]
    fixed_fields: ClassVar[Mapping[str, Any]] = {}  # what all its models share, if that is not ModelConfig's default
    derived_from: ClassVar[tuple[str, ...]] = ()  # keys that `derived_fields` reads, and that other families refuse
    nullable_keys: ClassVar[tuple[str, ...]] = ()  # keys whose null is a value. Any other null counts as an absent key
    key_aliases: ClassVar[Mapping[str, str]] = {}  # another name for a key, which overrules it: the key
    required_values: ClassVar[Mapping[str, Any]] = {}  # a key: the only value of it that we implement
    kept_keys: ClassVar[tuple[str, ...]] = ()  # keys that we do not apply, and that an export gives back
    unused_fields: ClassVar[tuple[str, ...]] = ()  # fields that mean nothing in this architecture
    is_causal: ClassVar[bool | None]  # the only value that config.json's `is_causal` may have; None: it may have none
    heads_must_divide_width: ClassVar[bool] = True  # transformers demands it, whatever the size of a head

    def without_idle_nulls(self, config_json: Json) -> Json:
        return {key: value for key, value in config_json.items() if value is not None or key in self.nullable_keys}

    def normalize_config(self, config_json: Json) -> Json:
        """Import: config.json with its nested or older keys spelled as in `config_keys`. ValueError refuses it."""
        return config_json

    def derived_fields(self, config_json: Json, fields: Json) -> Json:
        """Import: the fields that no single key holds, given the `fields` that the tables gave."""
        return {}

    def kept_config(self, config_json: Json) -> Json:
        """Import: those of `kept_keys` that an export should give back."""
        return {key: config_json[key] for key in self.kept_keys if config_json.get(key) is not None}

    def exported_config(self, config: ModelConfig) -> ModelConfig:
        """Export: the same model, without the settings that `export_weight` expresses in the weights instead."""
        return config

    def required_changes(self, config: ModelConfig) -> Json:
        """Export: the fields whose values config.json can hold but transformers cannot run, with ones that it can."""
        return {}

    def derived_keys(self, config: ModelConfig, config_json: Json) -> Json:
        """Export: the keys that hold no single field, given the `config_json` that the tables gave."""
        return {}

    # ---- Tensors. The hooks see one weight of one layer at a time. One that a matmul reads may have 16 bits.

    prefix: ClassVar[str] = ""  # starts the name of each tensor but the head's; files saved without a head lack it
    duplicate_tensors: ClassVar[Mapping[str, str]] = {}  # a second name that some files give a weight: its path
    ignored_tensors: ClassVar[tuple[str, ...]] = ()  # regexes for what we compute, or what the logits do not need
    optional_tensors: ClassVar[tuple[str, ...]] = ()  # those that a file may lack, and that are then zero

    @abc.abstractmethod
    def tensor_names(self, config: ModelConfig) -> dict[str, str]:
        """Their name for each of our modules or bare weights, by path, with `{layer}` for the number of a layer.

        Modules that share a name are joined along their last axis, in this order. A path that the model lacks is
        skipped.
        """

    def current_tensor_name(self, name: str) -> str:
        """Import: the name that transformers gives today to a tensor of an older file."""
        return name

    def fused_tensor(self, config: ModelConfig, name: str) -> FusedTensor | None:
        """Import: what a stored tensor holds, if it joins several of those in `tensor_names`."""
        return None

    def module_name(self, name: str) -> str:
        """Adapters: what transformers calls a module of `tensor_names` once it has loaded a folder of this family."""
        return name

    def tensor_view(self, path: str, weight: np.ndarray) -> np.ndarray:
        """The weight with their axes. It must be a view and no copy, because import writes through it."""
        return weight.T if path.endswith("/kernel") else weight  # torch's Linear is [out, in]

    def import_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        """Import: our values for a weight that holds theirs, in the same shape."""
        return weight

    def export_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        """Export: their values for a weight. `config` is the model's own, from before `exported_config`.

        Of a matrix, this and `import_weight` may only reorder the rows and columns, since LoRA's factors follow them.
        """
        return weight

    def added_weights(self, config: ModelConfig) -> dict[str, np.ndarray]:
        """Export: the weights, by path, that `exported_config(config)` has and the model lacks."""
        return {}

    # ---- Generation settings, as in generation_config.json

    generates: ClassVar[bool] = True  # if not, none are read or written
    default_decode: ClassVar[DecodeConfig] = DecodeConfig()

    def unapplied_generation(self, generation: Json) -> Json:
        """Import: the settings that only other architectures follow here, each with its value that does nothing."""
        return {}

    def apply_generation(
        self, generation: Json, config: ModelConfig, decode: DecodeConfig, is_our_export: bool
    ) -> tuple[ModelConfig, DecodeConfig]:
        """Import: `config` and `decode`, changed as the settings say. ValueError refuses them."""
        return config, decode

    def check_forced_token(self, token: int, tokenizer: Tokenizer) -> None:
        """Import: raises ValueError if no output can start with this `forced_bos_token_id`."""
        if token >= tokenizer.vocab_size:
            raise ValueError(f"forced_bos_token_id={token} is not among the {tokenizer.vocab_size} tokens")

    def special_token_ids(self, token_ids: Json, config: ModelConfig, tokenizer: Tokenizer) -> Json:
        """Export: the model's `token_ids`, such as `eos_token_id`, with the others that transformers needs."""
        return {"bos_token_id": tokenizer.start_id} | token_ids

    def exported_generation(
        self, generation: Json, config: ModelConfig, tokenizer: Tokenizer, decode: DecodeConfig
    ) -> Json:
        """Export: the settings that the model came with, and those that make transformers decode as we do."""
        return generation

    # ---- Tokenizer files

    # Where a text gets the end token in a model that was trained here, which also uses that token to start a text.
    marks_text_start: ClassVar[bool]
    marks_text_end: ClassVar[bool]

    tokens_without_rows: ClassVar[tuple[str, ...]] = ()  # special tokens that a tokenizer may have and its model lack

    def takes_tokenizer(self, tokenizer: Tokenizer) -> bool:
        """Export: whether AutoTokenizer would run this tokenizer as it is, beside this family's config.json."""
        return True

    def tokenizer_files(self, tokenizer: Tokenizer, config: ModelConfig) -> dict[str, bytes]:
        """Export: the tokenizer's files, by name. `config` is the model's own, from before `exported_config`."""
        if isinstance(tokenizer, SentencePieceTokenizer):
            return self.convert_tokenizer(tokenizer, config).files()
        return tokenizer_export.original_files(tokenizer)

    def convert_tokenizer(self, tokenizer: SentencePieceTokenizer, config: ModelConfig) -> ConvertedTokenizer:
        """Export: a tokenizer that was trained here, in the form that AutoTokenizer loads."""
        return ConvertedTokenizer(
            tokenizer, config.max_length, marks_start=self.marks_text_start, marks_end=self.marks_text_end
        )

    # ---- The whole model

    def finish_import(self, saved: SavedModel, folder: epath.Path, is_our_export: bool) -> SavedModel:
        """Import: the last word on the loaded model, such as to undo what our export added."""
        return saved


def in_every_layer(stack: str, their_layers: str, layer_names: Mapping[str, str]) -> dict[str, str]:
    """The entries of `tensor_names` for the layers of our "encoder" or "decoder", from the names within one layer."""
    return {f"{stack}/layers/{path}": f"{their_layers}.{{layer}}.{name}" for path, name in layer_names.items()}
