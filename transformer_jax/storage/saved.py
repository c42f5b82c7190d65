"""A model in memory, as every format loads and saves it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models import ModelConfig
from transformer_jax.tokenizers.base import Tokenizer

FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}  # by safetensors' names


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A model's settings, weights and tokenizer, on the host."""

    config: ModelConfig
    params: PyTree  # with the layers stacked. Float32, but a pretrained model's matmul weights are as they were stored
    tokenizer: Tokenizer
    decode: DecodeConfig = dataclasses.field(default_factory=DecodeConfig)
    columns: str = ""  # the `data.columns` that it was trained on
    module_name: str | None = None  # of the user's own module, if it was trained with one; for messages only
