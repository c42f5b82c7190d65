"""Conversion between our stacked weights and their named tensors, a tensor at a time.

Each of their tensors is a list of views into our weights. Import writes through those views and export reads from them,
so the two cannot disagree.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.storage.huggingface.families.family import Family
from transformer_jax.storage.huggingface.safetensors_files import StoredTensors
from transformer_jax.weights.roles import roles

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
    """Yields each of their tensors with its name. Each has the type of the token table, unless that would round it."""
    weights = traverse_util.flatten_dict(params, sep="/") | family.added_weights(config)
    weights = {path: np.asarray(weight) for path, weight in weights.items()}
    dtype = _half_or_float32([weights["embedding/tokens"].dtype])
    for name, views in tensor_views(family, family.exported_config(config), weights).items():
        parts = []
        for view in views:
            weight = family.export_weight(config, view.path, view.of(weights))
            parts.append(family.tensor_view(view.path, weight))
        tensor = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        # safetensors writes an array's memory as it lies, so a transposed view must be copied into row order.
        yield name, np.ascontiguousarray(_narrowed_if_exact(tensor, dtype))


def _narrowed_if_exact(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if tensor.dtype == dtype:
        return tensor
    with np.errstate(over="ignore"):  # float16 ends at 65,504
        narrowed = tensor.astype(dtype)
    return narrowed if np.array_equal(narrowed, tensor) else tensor.astype(np.float32)


def import_params(family: Family, config: ModelConfig, folder: Path) -> tuple[ModelConfig, PyTree]:
    """The config as the folder's tensors correct it, and the parameters."""
    stored = _index_tensors(family, config, folder)
    config = _tie_or_untie_head(family, config, stored)

    weights = _empty_weights(family, config, stored)
    views_by_name = tensor_views(family, config, weights)
    for name in set(family.optional_tensors) - stored.names:
        for view in views_by_name.pop(name):
            view.of(weights)[...] = 0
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


def _empty_weights(family: Family, config: ModelConfig, stored: StoredTensors) -> dict[str, np.ndarray]:
    """The weights of the matmuls keep their stored type. The others, such as the norms', are used in float32."""
    tree = param_shapes(config)
    shapes = traverse_util.flatten_dict(tree, sep="/")
    role_of = traverse_util.flatten_dict(roles(tree), sep="/")

    stored_names = stored.names
    stored_types: dict[str, list[np.dtype]] = {path: [] for path in shapes}
    for name, views in tensor_views(family, config, shapes).items():
        for view in views:
            if name in stored_names and role_of[view.path].in_matmul:
                stored_types[view.path].append(stored.dtype(name))
    return {path: np.empty(shapes[path].shape, _half_or_float32(types)) for path, types in stored_types.items()}


def _half_or_float32(types: list[np.dtype]) -> np.dtype:
    """The 16-bit type that all of these are, or else float32."""
    return types[0] if len(set(types)) == 1 and types[0].itemsize == 2 else np.dtype(np.float32)


def _read_into(parts: list[np.ndarray], stored: StoredTensors, name: str) -> None:
    """Fills the parts with the stored tensor, which holds them side by side along its last axis."""
    ends = np.cumsum([part.shape[-1] for part in parts]).tolist()
    tensor = stored.read(name, expected_shape=[*parts[0].shape[:-1], ends[-1]])
    for part, values in zip(parts, np.split(tensor, ends[:-1], axis=-1), strict=True):
        part[...] = values


def renaming(family: Family, config: ModelConfig) -> Callable[[str], str | None]:
    """A function from a stored tensor's name to that in the family's table, or to None if the family ignores it."""
    names = family.tensor_names(config)
    top_modules = {name.partition(".")[0] for name in (*names.values(), *family.duplicate_tensors)}

    def rename(name: str) -> str | None:
        if name.partition(".")[0] not in top_modules:
            name = family.prefix + name
        name = family.current_tensor_name(name)
        is_ignored = any(re.search(pattern, name) for pattern in family.ignored_tensors)
        return None if is_ignored else name

    return rename


def _index_tensors(family: Family, config: ModelConfig, folder: Path) -> StoredTensors:
    """The folder's tensors under the names in the family's table, without duplicates or those that it ignores."""
    names = family.tensor_names(config)
    stored = StoredTensors(folder, renaming(family, config))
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
