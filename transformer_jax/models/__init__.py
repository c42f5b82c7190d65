"""`ModelConfig` and the three models."""

from transformer_jax.models.model_config import ModelConfig
from transformer_jax.models.transformer import (
    DecoderOnly,
    EncoderDecoder,
    EncoderOnly,
    Transformer,
    build,
    initial_params,
    is_builtin,
    param_shapes,
)

__all__ = [
    "DecoderOnly",
    "EncoderDecoder",
    "EncoderOnly",
    "ModelConfig",
    "Transformer",
    "build",
    "initial_params",
    "is_builtin",
    "param_shapes",
]
