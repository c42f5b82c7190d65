"""Gentle updates to the model in train.init_from, which brings its own shape, tokenizer, dropout and decoding."""

from ml_collections import ConfigDict

from transformer_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.max_length = 256
    config.optimizer.update(name="adamw", schedule="trapezoid", learning_rate=1e-4, warmup=0.05)
    config.optimizer.update(beta2=0.999, epsilon=1e-8, weight_decay=0.01, clip=1.0)
    config.train.update(batch_tokens=2048, label_smoothing=0.0, log_every=10, eval_every=500, checkpoint_every=500)
    config.train.update(min_steps=200, patience=10)  # chrF on a few dozen sentences often stalls for five
    return config
