"""GPT-2's shape (124 M parameters), for running text of your own."""

from ml_collections import ConfigDict

from transformer_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.update(kind="decoder", width=768, heads=12, ff_width=3072, decoder_layers=12, vocab_size=50_257)
    config.model.update(pre_norm=True, positions="learned", activation="gelu_tanh", scale_embeddings=False)
    config.model.update(zero_outputs=True, dropout=0.0)
    config.optimizer.update(name="adamw", schedule="cosine", learning_rate=6e-4, warmup=0.02)
    config.optimizer.update(beta2=0.95, epsilon=1e-8, weight_decay=0.1, clip=1.0)
    config.train.update(batch_tokens=32 * 1024, label_smoothing=0.0)
    return config
