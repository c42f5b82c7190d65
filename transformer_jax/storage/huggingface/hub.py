"""Fetching a model by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.storage.huggingface import configs, generation, tensors
from transformer_jax.storage.huggingface.folder import CHAT_TEMPLATES
from transformer_jax.tokenizers import pretrained


def download(name: str) -> Path:
    """The folder in Hugging Face's cache with the model's settings, tokenizer and safetensors files, and no others."""
    import huggingface_hub

    # The config goes first, so that a model we cannot run is refused before gigabytes arrive.
    configs.read(_fetch(huggingface_hub.hf_hub_download, name, filename=configs.FILE))
    weights = tensors.FILE, tensors.INDEX, "model-*.safetensors"
    wanted = [configs.FILE, generation.FILE, *weights, *pretrained.FILES, CHAT_TEMPLATES]
    folder = _fetch(huggingface_hub.snapshot_download, name, allow_patterns=wanted)
    tensors.weight_files(folder)
    return folder


def _fetch(client: Callable[..., Any], name: str, **options: Any) -> Path:
    from huggingface_hub import errors

    try:
        return Path(client(name, **options))
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on its page, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such model, or it is private and needs `hf auth login`"
    except errors.LocalEntryNotFoundError:
        reason = "Hugging Face cannot be reached or does not serve it, and it is not in the cache"
    except Exception as error:  # the client's network errors share no base class across its versions
        reason = " ".join(str(error).split())
    raise InputError(f"cannot download hf:{name}: {reason}")
