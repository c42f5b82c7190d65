"""Import and export of Hugging Face folders, without torch. All that is particular to a family is in `families/`."""

from transformer_jax.storage.huggingface.exporting import save
from transformer_jax.storage.huggingface.hub import download
from transformer_jax.storage.huggingface.importing import load

__all__ = ["download", "load", "save"]
