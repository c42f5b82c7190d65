"""Between our tree of stacked parameters and the named tensors of safetensors files."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface.families import Family

FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


def _views(family: Family, config: ModelConfig, params: PyTree) -> dict[str, list[np.ndarray]]:
    """Each of their tensors, as the views into `params` that make it when joined along the last axis.

    Import writes to these views and export reads from them, so the two cannot disagree.
    """
    order = {ours: i for i, ours in enumerate(family.names)}
    found = []
    for path, array in traverse_util.flatten_dict(params, sep="/").items():
        module, _, leaf = path.rpartition("/")
        ours, suffix = (path, "") if path in family.names else (module, f".{_LEAVES[leaf]}")
        for layer, view in enumerate(array if "/layers/" in path else [array]):
            name = family.names[ours].format(layer, gated="_1" if config.gated else "") + suffix
            if leaf == "kernel" and family.transposed:
                view = view.T
            found.append((order[ours], name, view[None] if name == "final_logits_bias" else view))
    views: dict[str, list[np.ndarray]] = {}
    for _, name, view in sorted(found, key=lambda item: item[0]):
        views.setdefault(name, []).append(view)
    return views


def named(family: Family, config: ModelConfig, params: PyTree) -> dict[str, np.ndarray]:
    # safetensors writes an array's memory as it lies, so a transposed view must be copied into row order.
    return {
        name: np.ascontiguousarray(np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0], np.float32)
        for name, parts in _views(family, config, params).items()
    }


def read(family: Family, config: ModelConfig, folder: Path) -> tuple[ModelConfig, PyTree]:
    """The parameters, read one tensor at a time, and the config as the files correct it."""
    stored = _Stored(family, folder)
    for copy, original in family.copies.items():
        if not stored.drop_copy(copy, original):
            raise InputError(f"{stored.source}: {copy} differs from {original}, which is not supported")
    # As in transformers, a head that differs from the embeddings is used whatever the config says.
    head = family.names.get("head/unembedding")
    if head and config.tie_embeddings and not stored.drop_copy(head, family.names["embedding/tokens"]):
        config = dataclasses.replace(config, tie_embeddings=False)

    shapes = traverse_util.flatten_dict(param_shapes(config))
    params = traverse_util.unflatten_dict({path: np.empty(leaf.shape, np.float32) for path, leaf in shapes.items()})
    views = _views(family, config, params)
    if missing := views.keys() - stored.places.keys():
        raise InputError(f"{stored.source} lacks {_some(missing)}")
    if extra := stored.places.keys() - views.keys():
        raise InputError(f"{stored.source} holds {_some(extra)}, for which its config.json has no place")
    for name, parts in views.items():
        tensor = stored.get(name, shape=(*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)))
        for part, values in zip(parts, np.split(tensor, len(parts), axis=-1), strict=True):
            part[...] = values
    return config, params


def weight_files(folder: Path) -> list[Path]:
    if (folder / FILE).exists():
        return [folder / FILE]
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} has no {FILE}. Other formats are not read, because loading them can run code")
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise InputError(f"{folder / INDEX} is damaged: its weight_map must name files beside it")
    return [folder / shard for shard in sorted(set(shards.values()))]


class _Stored:
    """Where each tensor of a folder lies, under the name that transformers gives it today."""

    def __init__(self, family: Family, folder: Path) -> None:
        files = weight_files(folder)
        self.source = files[0] if len(files) == 1 else folder / INDEX
        self.places: dict[str, tuple[Path, str]] = {}
        roots = {name.partition(".")[0] for name in family.names.values()}
        for path in files:
            with _open(path) as file:
                keys = file.keys()
            for key in keys:
                name = key if key.partition(".")[0] in roots else family.prefix + key
                name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
                if not re.search(family.unused, name):
                    self.places[name] = path, key

    def get(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        path, key = self.places[name]
        with _open(path) as file:  # closed each time, so that the pages read do not pile up in memory
            header = file.get_slice(key)
            if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise InputError(f"{path}: {key} has the type {header.get_dtype()}, which is not supported")
            if shape is not None and header.get_shape() != list(shape):
                raise InputError(
                    f"{path}: {key} has the shape {header.get_shape()}, but config.json implies {[*shape]}"
                )
            return file.get_tensor(key)

    def drop_copy(self, copy: str, original: str) -> bool:
        """Keeps a shared tensor under its first name only. False if the two names hold different values."""
        if copy in self.places:
            if original in self.places and not np.array_equal(self.get(copy), self.get(original)):
                return False
            self.places.setdefault(original, self.places.pop(copy))
        return True


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more tensors" if len(listed) > 3 else "")
