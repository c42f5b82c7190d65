"""Learns a generated English-to-German grammar in under a minute, with no network."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("tiny")
    config.model.update(width=64, ff_width=128, encoder_layers=2, decoder_layers=2, vocab_size=1000, dropout=0.0)
    config.data.update(train="demo:train", val="demo:val")
    config.model.dtype = "auto"
    config.optimizer.update(schedule="trapezoid", learning_rate=0.01, embedding_rate=1.0)
    config.train.update(steps=300, batch_tokens=1024, embedding_init="random", eval_every=150, checkpoint_every=150)
    config.decode.update(beams=4, alpha=0.6, lookahead=10)
    return config
