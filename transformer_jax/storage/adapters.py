"""A model that is stored as a LoRA adapter: which base it needs, and the weights that the two give together."""

import hashlib
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage.saved import Adapter, BaseRecord, SavedModel
from transformer_jax.weights import lazy, lora
from transformer_jax.weights.lazy import HostArray, Index, LazyArray
from transformer_jax.weights.low_rank import LowRank

DIGEST_BLOCK = 2**18  # the numbers that are made float32 at a time


def record_base(name: str, base: SavedModel) -> BaseRecord:
    """What an adapter stores about its base, which the user gave as `name`."""
    return BaseRecord(name, base.place, weights_digest(base))


def weights_digest(saved: SavedModel) -> str:
    """The SHA-256 of a model's weights, whatever files and precision they come in.

    Merging rounds differently from one machine to the next, so an adapted model has that of its parts.
    """
    digest = hashlib.sha256()
    params = saved.params
    if saved.adapter:
        digest.update(f"{saved.adapter.base.digest} {saved.adapter.scale}".encode())
        params = saved.adapter.params
    for path, array in sorted(traverse_util.flatten_dict(params, sep="/").items()):
        digest.update(f"{path} {array.shape}".encode())
        for _, tensor in lazy.tensors(array):
            for part in np.array_split(tensor.reshape(-1), 1 + tensor.size // DIGEST_BLOCK):
                digest.update(np.ascontiguousarray(part, np.float32).data)
    return digest.hexdigest()


def where_to_look(record: BaseRecord) -> str:
    """The base's recorded place. If that is gone, a relative name may still lead to it from this directory."""
    if (
        record.name == record.place
        or record.place.startswith("hf:")
        or _exists(record.place)
        or not _exists(record.name)
    ):
        return record.place
    return record.name


def _exists(name: str) -> bool:
    folders = name, name.rpartition("@")[0] or name  # it may be RUN@STEP
    return any(files.absolute(folder).exists() for folder in folders)


def check_same_base(record: BaseRecord, found: BaseRecord) -> None:
    """Raises InputError for other weights than the recorded ones. An adapter from PEFT itself records none."""
    if record.digest and found.digest != record.digest:
        raise InputError(
            f"{found.name} has other weights (their SHA-256 begins {found.digest[:12]}, not {record.digest[:12]})"
        )


def merged_params(base: PyTree, adapter: Adapter, paths: Collection[str]) -> PyTree:
    """The adapted model's plain parameters, which have these `paths`. It may have another head than its base."""
    of_base = {path: array for path, array in traverse_util.flatten_dict(base, sep="/").items() if path in paths}
    arrays = of_base | traverse_util.flatten_dict(adapter.params, sep="/")
    weights = lora.attached(traverse_util.unflatten_dict(arrays, sep="/"), adapter.scale)
    return jax.tree.map(_merged, weights, is_leaf=lambda weight: isinstance(weight, LowRank))


def _merged(weight: LowRank | HostArray) -> HostArray:
    """A plain weight. A base that is still in its file gets its update a matrix at a time, as it is read."""
    if not isinstance(weight, LowRank):
        return weight
    base, a, b = jax.tree.leaves(weight)
    if not isinstance(base, LazyArray):
        return np.asarray(weight.merged())
    *layers, inputs, outputs = base.shape
    rank = a.shape[-1]
    if (a.shape, b.shape) != ((*layers, inputs, rank), (*layers, rank, outputs)):
        raise ValueError(f"factors of {a.shape} and {b.shape} do not fit a matrix of {base.shape}")

    def read(index: Index) -> np.ndarray:
        matrix: Any = lazy.values(base[index])
        return np.asarray(LowRank(matrix, a[index], b[index], weight.scale).merged())

    return LazyArray(base.shape, np.dtype(np.float32), read, len(layers))
