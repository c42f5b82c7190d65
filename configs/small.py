"""The best quality on a small corpus: Pre-LN, RMSNorm, RoPE and SwiGLU, trained with Muon and R-Drop."""

from ml_collections import ConfigDict

from transformer_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.update(width=256, heads=4, ff_width=512, encoder_layers=4, decoder_layers=4, vocab_size=8000)
    config.model.update(pre_norm=True, norm="rms", positions="rope", activation="silu", gated=True)
    config.model.update(use_bias=False, zero_outputs=True, dropout=0.2, dtype="fastest")
    config.data.max_length = 256
    config.optimizer.update(name="muon", schedule="linear", learning_rate=0.01, warmup=0.05)
    config.optimizer.update(embedding_rate=0.5, weight_decay=0.2, clip=1.0)
    config.train.update(epochs=30, batch_tokens=8192, rdrop=5.0, embedding_init="corpus")
    config.train.update(log_every=50, eval_every=500, checkpoint_every=250)
    config.decode.update(beams=5, alpha=1.4, lookahead=10)
    return config
