"""Downloading a model from the Hugging Face Hub by name."""

import contextlib
import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface import config_json, folder_layout, sentence_files
from transformer_jax.storage.huggingface.safetensors_files import weight_files
from transformer_jax.tokenizers import pretrained

_NEEDED_FILES = [
    folder_layout.CONFIG,
    folder_layout.GENERATION_CONFIG,
    folder_layout.WEIGHTS,
    folder_layout.WEIGHTS_INDEX,
    folder_layout.CHAT_TEMPLATES,
    folder_layout.ADAPTER_CONFIG,
    folder_layout.ADAPTER_WEIGHTS,
    *pretrained.FILES,
    *sentence_files.PATTERNS,
]


def download(name: str) -> Path:
    """The folder in Hugging Face's cache with the model's settings, tokenizer and safetensors files, and no others.

    `name` may end in @REVISION: a branch, a tag, a commit or refs/pr/NUMBER. The folder's own name is the commit.
    """
    import huggingface_hub

    repository = name.partition("@")[0]
    # The config goes first, so that a model we cannot run is refused before gigabytes arrive.
    config_path = _fetch(_download_config, name)
    if config_path.name == folder_layout.CONFIG:
        config_json.parse(read_json(config_path), config_path)
    folder = _fetch(huggingface_hub.snapshot_download, name, allow_patterns=_NEEDED_FILES)
    if folder_layout.is_adapter(folder) or (folder / folder_layout.WEIGHTS).exists():
        return folder
    if not (folder / folder_layout.WEIGHTS_INDEX).exists():
        raise InputError(
            f"hf:{name} has no {folder_layout.WEIGHTS}. Other formats are not read, because loading them can run "
            f"code. If a pull request on its page adds that file, name it: hf:{repository}@refs/pr/NUMBER"
        )
    shards = [glob.escape(path.name) for path in weight_files(folder)]
    _fetch(huggingface_hub.snapshot_download, f"{repository}@{folder.name}", allow_patterns=shards)
    return folder


def download_tokenizer(name: str) -> Path:
    """`download` without the weights, for a model of any architecture."""
    import huggingface_hub

    settings = [folder_layout.CONFIG, folder_layout.GENERATION_CONFIG, folder_layout.ADAPTER_CONFIG]
    return _fetch(huggingface_hub.snapshot_download, name, allow_patterns=[*settings, *pretrained.FILES])


def _download_config(repository: str, revision: str | None) -> str:
    """config.json, or the config of a PEFT adapter, which has none."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(repository, filename=folder_layout.CONFIG, revision=revision)
    except errors.EntryNotFoundError:
        with contextlib.suppress(errors.EntryNotFoundError):
            return hf_hub_download(repository, filename=folder_layout.ADAPTER_CONFIG, revision=revision)
        raise


def _fetch(client: Callable[..., Any], name: str, **options: Any) -> Path:
    """Calls one of huggingface_hub's download functions, and explains a failure."""
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    try:
        return Path(client(repository, revision=revision or None, **options))
    except errors.RevisionNotFoundError:
        reason = "the model has no such revision"
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on its page, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such model, or it is private and needs `hf auth login`"
    except errors.LocalEntryNotFoundError:
        reason = "Hugging Face cannot be reached or does not serve it, and it is not in the cache"
    except Exception as error:  # the client's network errors share no base class across its versions
        reason = " ".join(str(error).split())
    raise InputError(f"cannot download hf:{name}: {reason}")
