"""A model in memory, as every format loads and saves it."""

import dataclasses

from jaxtyping import PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models import ModelConfig
from transformer_jax.tokenizers.base import Tokenizer


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A model's settings, weights and tokenizer, on the host."""

    config: ModelConfig
    params: PyTree  # float32, with the layers stacked
    tokenizer: Tokenizer
    decode: DecodeConfig = dataclasses.field(default_factory=DecodeConfig)
    columns: str = ""  # the `data.columns` that it was trained on
    module_name: str | None = None  # of the user's own module, if it was trained with one; for messages only
