"""Hugging Face folders in and out, without torch: GPT-2, Llama, BERT, Marian and T5."""

from transformer_jax.storage.huggingface.folder import load, save
from transformer_jax.storage.huggingface.hub import download

__all__ = ["download", "load", "save"]
