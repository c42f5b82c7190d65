"""What the families of decoder-only language models share."""

import dataclasses

import numpy as np

from transformer_jax.models import ModelConfig
from transformer_jax.storage.huggingface.families.family import Family, Json


class DecoderFamily(Family):
    kind = "decoder"
    unused_fields = ("start_token", "encoder_layers")
    is_causal = True
    marks_text_start = True
    marks_text_end = False

    def exported_config(self, config: ModelConfig) -> ModelConfig:
        if self._folds_embedding_scale(config):
            return dataclasses.replace(config, scale_embeddings=False)
        return config

    def export_weight(self, config: ModelConfig, path: str, weight: np.ndarray) -> np.ndarray:
        if not self._folds_embedding_scale(config):
            return weight
        scale = np.float32(config.width**0.5)
        if path == "embedding/tokens":
            return weight * scale
        if config.tie_embeddings and path.startswith("decoder/final_norm/"):
            return weight / scale  # the head reads the grown table too, so its input shrinks
        return weight

    def _folds_embedding_scale(self, config: ModelConfig) -> bool:
        """A family that never scales its embeddings gets a table with the scale multiplied in."""
        return config.scale_embeddings and self.fixed_fields.get("scale_embeddings") is False

    def unapplied_generation(self, generation: Json) -> Json:
        return {"num_beams": 1}
