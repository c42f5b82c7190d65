"""Conversion between our stacked weights and their named tensors, a tensor at a time.

Each of their tensors is a list of views into our weights. Import writes through those views and export reads from them,
so the two cannot disagree. Both give lazy arrays, so a tensor is converted only when it is read.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.storage.huggingface.families.family import Family
from transformer_jax.storage.huggingface.safetensors_files import StoredTensors
from transformer_jax.weights import lazy
from transformer_jax.weights.lazy import HostArray, Index, LazyArray
from transformer_jax.weights.roles import roles

Weights = Mapping[str, Any]  # arrays or their shapes, by path, such as "decoder/layers/attention/query/kernel"

_TORCH_SUFFIXES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_STACKED_AXES = ("layer", "expert")  # a name that has such a field stands for a tensor at each index of that axis


class View(NamedTuple):
    """A place in our weights: a whole weight, one layer of a stacked one, or one expert of such a layer."""

    path: str
    position: Index

    def of(self, weights: Weights) -> Any:
        return weights[self.path][self.position] if self.position else weights[self.path]

    def shape_in(self, weights: Weights) -> tuple[int, ...]:
        return weights[self.path].shape[len(self.position) :]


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
        axes = [axis for axis in _STACKED_AXES if f"{{{axis}}}" in name]
        for position in np.ndindex(weights[path].shape[: len(axes)]):
            views.setdefault(name.format(**dict(zip(axes, position, strict=True))), []).append(View(path, position))
    return views


def export_tensors(family: Family, config: ModelConfig, params: PyTree) -> dict[str, LazyArray]:
    """Their tensors by name. Each has the type of the token table, unless that could round it."""
    weights = traverse_util.flatten_dict(params, sep="/") | family.added_weights(config)
    table_type = _half_or_float32([weights["embedding/tokens"].dtype])
    exported_config = family.exported_config(config)
    has_same_shapes = exported_config == config  # which spares tracing the model
    shapes = weights if has_same_shapes else traverse_util.flatten_dict(param_shapes(exported_config), sep="/")

    def converted(views: list[View]) -> np.ndarray:
        parts = []
        for view in views:
            weight = family.export_weight(config, view.path, lazy.values(view.of(weights)))
            parts.append(family.tensor_view(view.path, weight))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def fits_table_type(views: list[View]) -> bool:
        if views[0].path.endswith("/kernel"):  # a family only reorders a matrix, so it need not be read
            return all(weights[view.path].dtype == table_type for view in views)
        return _is_exact_in(table_type, converted(views))

    def exported(views: list[View]) -> LazyArray:
        dtype = table_type if table_type == np.float32 or fits_table_type(views) else np.dtype(np.float32)
        shape, _ = _tensor_layout(family, views, shapes)
        return LazyArray(tuple(shape), dtype, lambda _: np.asarray(converted(views), dtype))

    return {name: exported(views) for name, views in tensor_views(family, exported_config, weights).items()}


def _is_exact_in(dtype: np.dtype, tensor: np.ndarray) -> bool:
    with np.errstate(over="ignore"):  # float16 ends at 65,504
        return tensor.dtype == dtype or np.array_equal(tensor.astype(dtype), tensor)


def _tensor_layout(family: Family, views: list[View], shapes: Weights) -> tuple[list[int], list[slice]]:
    """The shape of the tensor that these views make, and where each lies along its last axis."""
    parts = [family.tensor_view(view.path, np.broadcast_to(0, view.shape_in(shapes))).shape for view in views]
    edges = [0, *itertools.accumulate(shape[-1] for shape in parts)]
    return [*parts[0][:-1], edges[-1]], [slice(*bounds) for bounds in itertools.pairwise(edges)]


class _Source(NamedTuple):
    """Where a view's values are stored."""

    tensor: LazyArray
    part: slice  # of its last axis


def import_params(family: Family, config: ModelConfig, folder: epath.Path) -> tuple[ModelConfig, PyTree]:
    """The config as the folder's tensors correct it, and the parameters, whose names and shapes have been checked."""
    stored = _index_tensors(family, config, folder)
    config = _tie_or_untie_head(family, config, stored)
    tree = param_shapes(config)
    shapes = traverse_util.flatten_dict(tree, sep="/")
    role_of = traverse_util.flatten_dict(roles(tree), sep="/")

    views_by_name = tensor_views(family, config, shapes)
    weights: dict[str, HostArray] = {}
    for name in set(family.optional_tensors) - stored.names:
        for view in views_by_name.pop(name):
            weights[view.path] = np.zeros(shapes[view.path].shape, np.float32)
    if missing := views_by_name.keys() - stored.names:
        raise InputError(f"{stored.source} lacks {_first_few(missing)}")
    if extra := stored.names - views_by_name.keys():
        raise InputError(f"{stored.source} holds {_first_few(extra)}, for which its config.json has no place")

    sources: dict[str, dict[Index, _Source]] = {}
    for name, views in views_by_name.items():
        shape, parts = _tensor_layout(family, views, shapes)
        tensor = stored.array(name, expected_shape=shape)
        for view, part in zip(views, parts, strict=True):
            sources.setdefault(view.path, {})[view.position] = _Source(tensor, part)
    for path, of_weight in sources.items():
        # The weights of the matmuls keep their stored type. The others, such as the norms', are used in float32.
        types = [source.tensor.dtype for source in of_weight.values()] if role_of[path].in_matmul else []
        weights[path] = _imported(family, config, path, shapes[path].shape, _half_or_float32(types), of_weight)
    return config, traverse_util.unflatten_dict({path: weights[path] for path in shapes}, sep="/")


def _imported(
    family: Family,
    config: ModelConfig,
    path: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    sources: Mapping[Index, _Source],
) -> LazyArray:
    def read(position: Index) -> np.ndarray:
        tensor, part = sources[position]
        weight = np.empty(shape[len(position) :], dtype)
        family.tensor_view(path, weight)[...] = lazy.values(tensor)[..., part]
        return np.asarray(family.import_weight(config, path, weight), dtype)

    return LazyArray(shape, dtype, read, stacked_axes=len(next(iter(sources))))


def _half_or_float32(types: list[np.dtype]) -> np.dtype:
    """The 16-bit type that all of these are, or else float32."""
    return types[0] if len(set(types)) == 1 and types[0].itemsize == 2 else np.dtype(np.float32)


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


def _index_tensors(family: Family, config: ModelConfig, folder: epath.Path) -> StoredTensors:
    """The folder's tensors under the names in the family's table, without duplicates or those that it ignores."""
    names = family.tensor_names(config)
    stored = StoredTensors(folder, renaming(family, config))
    for name in stored.names:
        if fused := family.fused_tensor(config, name):
            stored.split(name, fused.shape, fused.parts)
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
