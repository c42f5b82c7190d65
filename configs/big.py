"""The paper's big model. For English-French it used model.dropout=0.1."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("base")
    config.model.update(width=1024, heads=16, ff_width=4096, dropout=0.3)
    config.train.update(steps=300_000, checkpoint_every=600, average=20)
    return config
