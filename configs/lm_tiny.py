"""A Llama-style language model that trains in minutes on a laptop."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("tiny")
    config.model.update(kind="decoder", decoder_layers=3, ff_width=384, vocab_size=1024, max_length=128, dropout=0.1)
    config.data.max_length = None
    config.train.update(steps=1200, label_smoothing=0.0, eval_every=400)
    return config
