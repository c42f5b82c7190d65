"""Most of `small`'s quality in a quarter of its epochs."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("small")
    config.model.dropout = 0.1
    config.optimizer.learning_rate = 0.008
    config.train.update(epochs=8, batch_tokens=4096, rdrop=3.0, eval_every=2000, checkpoint_every=1000)
    return config
