"""Conversion between our stacked weights and their named tensors, a tensor at a time.

Each of their tensors is a list of views into our weights. Import writes through those views and export reads from them,
so the two cannot disagree.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.storage.huggingface.families.family import Family
from transformer_jax.storage.huggingface.safetensors_files import StoredTensors

Weights = Mapping[str, np.ndarray]  # by path, such as "decoder/layers/attention/query/kernel"

_TORCH_SUFFIXES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


class View(NamedTuple):
    """A place in our weights: a whole weight, or one layer of a stacked one."""

    path: str
    layer: int | None

    def of(self, weights: Weights) -> np.ndarray:
        return weights[self.path] if self.layer is None else weights[self.path][self.layer]


def tensor_views(family: Family, config: ModelConfig, weights: Weights) -> dict[str, list[View]]:
    """The name of each of their tensors, with the views that make it when they are joined along the last axis."""
    names = family.tensor_names(config)
    entries = list(names)

    def entry_of(path: str) -> str:
        """The table names either a weight itself or the module that holds it."""
        return path if path in names else path.rpartition("/")[0]

    views: dict[str, list[View]] = {}
    for path in sorted(weights, key=lambda path: entries.index(entry_of(path))):
        name = names[entry_of(path)]
        if path not in names:
            name += "." + _TORCH_SUFFIXES[path.rpartition("/")[2]]
        layers = range(len(weights[path])) if "/layers/" in path else [None]
        for layer in layers:
            views.setdefault(name.format(layer=layer), []).append(View(path, layer))
    return views


def export_tensors(family: Family, config: ModelConfig, params: PyTree) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each of their tensors, in float32, with its name."""
    weights = traverse_util.flatten_dict(params, sep="/") | family.added_weights(config)
    weights = {path: np.asarray(weight) for path, weight in weights.items()}
    for name, views in tensor_views(family, family.exported_config(config), weights).items():
        parts = []
        for view in views:
            weight = family.export_weight(config, view.path, view.of(weights))
            parts.append(family.tensor_view(view.path, weight))
        tensor = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        # safetensors writes an array's memory as it lies, so a transposed view must be copied into row order.
        yield name, np.ascontiguousarray(tensor, np.float32)


def import_params(family: Family, config: ModelConfig, folder: Path) -> tuple[ModelConfig, PyTree]:
    """The config as the folder's tensors correct it, and the float32 parameters."""
    stored = _index_tensors(family, config, folder)
    config = _tie_or_untie_head(family, config, stored)

    shapes = traverse_util.flatten_dict(param_shapes(config), sep="/")
    weights = {path: np.empty(leaf.shape, np.float32) for path, leaf in shapes.items()}
    views_by_name = tensor_views(family, config, weights)
    if missing := views_by_name.keys() - stored.names:
        raise InputError(f"{stored.source} lacks {_first_few(missing)}")
    if extra := stored.names - views_by_name.keys():
        raise InputError(f"{stored.source} holds {_first_few(extra)}, for which its config.json has no place")

    for name, views in views_by_name.items():
        _read_into([family.tensor_view(view.path, view.of(weights)) for view in views], stored, name)
        for view in views:
            weight = view.of(weights)
            weight[...] = family.import_weight(config, view.path, weight)
    return config, traverse_util.unflatten_dict(weights, sep="/")


def _read_into(parts: list[np.ndarray], stored: StoredTensors, name: str) -> None:
    """Fills the parts with the stored tensor, which holds them side by side along its last axis."""
    ends = np.cumsum([part.shape[-1] for part in parts]).tolist()
    tensor = stored.read(name, expected_shape=[*parts[0].shape[:-1], ends[-1]])
    for part, values in zip(parts, np.split(tensor, ends[:-1], axis=-1), strict=True):
        part[...] = values


def _index_tensors(family: Family, config: ModelConfig, folder: Path) -> StoredTensors:
    """The folder's tensors under the names in the family's table, without duplicates or those that it ignores."""
    names = family.tensor_names(config)
    top_modules = {name.partition(".")[0] for name in (*names.values(), *family.duplicate_tensors)}

    def rename(name: str) -> str | None:
        if name.partition(".")[0] not in top_modules:
            name = family.prefix + name
        name = family.current_tensor_name(name)
        is_ignored = any(re.search(pattern, name) for pattern in family.ignored_tensors)
        return None if is_ignored else name

    stored = StoredTensors(folder, rename)
    for duplicate, path in family.duplicate_tensors.items():
        if stored.differ(duplicate, names[path]):
            raise InputError(f"{stored.source}: {duplicate} differs from {names[path]}, which is not supported")
        stored.merge(duplicate, names[path])
    return stored


def _tie_or_untie_head(family: Family, config: ModelConfig, stored: StoredTensors) -> ModelConfig:
    """As in transformers, a stored head that differs from the embeddings is used whatever config.json says."""
    names = family.tensor_names(config)
    if not config.tie_embeddings or "head/unembedding" not in names:
        return config
    if stored.differ(names["head/unembedding"], names["embedding/tokens"]):
        return dataclasses.replace(config, tie_embeddings=False)
    stored.merge(names["head/unembedding"], names["embedding/tokens"])
    return config


def _first_few(names: Iterable[str]) -> str:
    listed = sorted(names)
    others = f" and {len(listed) - 3} more tensors" if len(listed) > 3 else ""
    return ", ".join(listed[:3]) + others
