"""`ModelConfig` and the three models."""

from transformer_jax.models.factory import ModuleFactory, build, build_with, initial_params, is_builtin, param_shapes
from transformer_jax.models.model_config import ModelConfig
from transformer_jax.models.transformer import DecoderOnly, EncoderDecoder, EncoderOnly, Transformer

__all__ = [
    "DecoderOnly",
    "EncoderDecoder",
    "EncoderOnly",
    "ModelConfig",
    "ModuleFactory",
    "Transformer",
    "build",
    "build_with",
    "initial_params",
    "is_builtin",
    "param_shapes",
]
