"""Llama 2's 7 B shape and optimizer, sharded over all the devices. It fits 64 H100s and a TPU v5e-256."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("llama")
    config.model.update(width=4096, heads=32, kv_heads=32, ff_width=11_008, decoder_layers=32)
    config.model.update(vocab_size=32_000, max_length=4096, tie_embeddings=False, remat="full")
    config.optimizer.update(learning_rate=3e-4, epsilon=1e-5)
    config.train.update(batch_tokens=1024 * 4096, accumulate=4, log_every=10)
    config.mesh.update(data=1, fsdp=-1)
    return config
