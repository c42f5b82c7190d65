"""Our own format: model.json, the tokenizer and params.safetensors. docs/format.md describes it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data import stored_tokenizers
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.errors import InputError, first_line, is_out_of_memory
from transformer_jax.layers.config import EXECUTION_FIELDS
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.storage.saved import SavedModel
from transformer_jax.storage.upgrade import FORMAT, upgrade

DESCRIPTION, WEIGHTS = "model.json", "params.safetensors"


@dataclasses.dataclass(frozen=True)
class Description:
    model: ModelConfig
    decode: DecodeConfig
    columns: str
    run: dict[str, Any] | None = None  # what a run folder was trained from; an export has none


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    """Turns whatever a reader makes of a damaged file into one message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | PermissionError) or is_out_of_memory(error):
            raise
        cause = first_line(error)
        raise InputError(f"{path} is damaged ({cause})" if path.exists() else f"{path} is missing") from None


def write_description(folder: epath.Path, description: Description) -> None:
    record = {"format": FORMAT, **dataclasses.asdict(description)}
    # How a model was computed on one machine says nothing about the next.
    record["model"] = {key: value for key, value in record["model"].items() if key not in EXECUTION_FIELDS}
    files.write(folder / DESCRIPTION, json.dumps(record, indent=2).encode() + b"\n")


def read_description(folder: epath.Path) -> Description:
    with reading(folder / DESCRIPTION):
        record = json.loads((folder / DESCRIPTION).read_bytes())
        if record["format"] > FORMAT:
            raise InputError(
                f"{folder} has the newer format {record['format']}, and this release reads {FORMAT}: upgrade"
            )
        record = upgrade(record)
        model, decode = ModelConfig(**record["model"]), DecodeConfig(**record["decode"])
        return Description(model, decode, record["columns"], record["run"])


def write_tokenizer(folder: epath.Path, tokenizer: Tokenizer) -> None:
    for name, content in tokenizer.files().items():
        files.write(folder / name, content)


def read_tokenizer(folder: epath.Path) -> Tokenizer:
    return stored_tokenizers.load(folder)


def write_weights(folder: epath.Path, params: PyTree) -> None:
    flat = {name: np.ascontiguousarray(x) for name, x in traverse_util.flatten_dict(params, sep="/").items()}
    files.write(folder / WEIGHTS, safetensors.numpy.save(flat))


def read_weights(folder: epath.Path, config: ModelConfig) -> PyTree:
    with reading(folder / WEIGHTS):
        params = traverse_util.unflatten_dict(safetensors.numpy.load((folder / WEIGHTS).read_bytes()), sep="/")
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, param_shapes(config)):
            raise ValueError(f"its arrays are not those that {DESCRIPTION} describes")
        return params


def save(saved: SavedModel, folder: epath.Path) -> None:
    write_tokenizer(folder, saved.tokenizer)
    write_weights(folder, saved.params)
    write_description(folder, Description(saved.config, saved.decode, saved.columns))
