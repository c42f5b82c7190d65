"""A translator that trains in minutes on a laptop."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("small")
    config.model.update(width=128, ff_width=192, encoder_layers=3, decoder_layers=3, vocab_size=6000, dropout=0.07)
    config.data.max_length = 128
    config.optimizer.update(learning_rate=0.011, embedding_rate=0.35, weight_decay=0.1)
    config.train.update(epochs=7, batch_tokens=2048, rdrop=0.0, eval_every=1000)
    config.decode.lookahead = 3
    return config
