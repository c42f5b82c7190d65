"""A Llama of GPT-2's size: RoPE, RMSNorm, SwiGLU and grouped queries."""

from ml_collections import ConfigDict

from transformer_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("gpt2")
    config.model.update(kv_heads=4, ff_width=2560, vocab_size=49_152, use_bias=False)
    config.model.update(norm="rms", positions="rope", activation="silu", gated=True)
    return config
