"""A recipe that compiles in a moment."""

from transformer_jax.config import default_config


def get_config():
    config = default_config()
    config.model.update(width=16, heads=2, ff_width=32, encoder_layers=1, decoder_layers=1, vocab_size=700)
    config.model.update(max_length=64, use_bias=False, norm="rms", pre_norm=True)
    config.optimizer.update(learning_rate=0.01, warmup=2)
    config.train.update(steps=6, batch_tokens=512, log_every=1, checkpoint_every=2)
    config.decode.update(beams=2, extra_length=8)
    return config
