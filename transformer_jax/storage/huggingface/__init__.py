"""Import and export of Hugging Face folders, without torch. All that is particular to a family is in `families/`."""

from transformer_jax.storage.huggingface.exporting import save
from transformer_jax.storage.huggingface.folder_layout import ADAPTER_CONFIG, is_adapter
from transformer_jax.storage.huggingface.hub import download
from transformer_jax.storage.huggingface.importing import load, open_folder
from transformer_jax.storage.huggingface.peft import PeftFolder, save_adapter

__all__ = ["ADAPTER_CONFIG", "PeftFolder", "download", "is_adapter", "load", "open_folder", "save", "save_adapter"]
