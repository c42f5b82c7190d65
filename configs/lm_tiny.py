"""A Llama-style language model that trains in minutes on a laptop."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("tiny")
    config.model.update(kind="decoder", decoder_layers=3, ff_width=384, vocab_size=1024, max_length=128, dropout=0.1)
    config.model.dtype = "auto"
    config.data.max_length = None
    config.optimizer.update(schedule="trapezoid", learning_rate=0.007, embedding_rate=1.0)
    config.train.update(steps=1200, label_smoothing=0.0, embedding_init="random", eval_every=400)
    return config
