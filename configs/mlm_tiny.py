"""A masked language model that trains in minutes on a laptop."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("lm_tiny")
    config.model.update(kind="encoder", encoder_layers=3, dropout=0.0)
    config.train.mask_rate = 0.25
    return config
