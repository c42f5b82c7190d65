"""The paper's base model on WMT14 English-German. The model and the optimizer are the defaults."""

from ml_collections import ConfigDict

from transformer_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.train = "tfds:wmt14_translate/de-en:train"
    config.data.val = "tfds:wmt14_translate/de-en:validation"  # newstest2013
    config.data.update(columns="en,de", max_length=256)
    config.train.update(steps=100_000, checkpoint_every=1500, average=5)  # ten minutes apart, at the paper's pace
    return config
