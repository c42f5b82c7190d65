"""BERT-base's shape, trained as a masked language model."""

from ml_collections import ConfigDict

from transformer_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.update(kind="encoder", width=768, heads=12, ff_width=3072, encoder_layers=12, vocab_size=30_522)
    config.model.update(positions="learned", max_length=512, token_types=2, scale_embeddings=False, embedding_norm=True)
    config.model.update(
        activation="gelu", norm_epsilon=1e-12, attention_dropout=0.1, head="transform", output_bias=True
    )
    config.optimizer.update(name="adamw", schedule="trapezoid", learning_rate=1e-4, warmup=0.01)
    config.optimizer.update(beta2=0.999, epsilon=1e-6, weight_decay=0.01, clip=1.0)
    config.train.update(batch_tokens=64 * 512, label_smoothing=0.0)
    return config
