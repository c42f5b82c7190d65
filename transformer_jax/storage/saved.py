"""A model as every format opens and saves it."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import PyTree
from numpy.typing import DTypeLike

from transformer_jax.config.schema import DecodeConfig
from transformer_jax.errors import InputError, first_line, is_out_of_memory
from transformer_jax.models import ModelConfig
from transformer_jax.tokenizers.base import Tokenizer

# By their names in a safetensors file.
FLOAT_TYPES: dict[str, DTypeLike] = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class BaseRecord:
    """The model that an adapter changes, and cannot do without."""

    name: str  # as the user gave it
    place: str  # `SavedModel.place`
    digest: str  # of its weights


@dataclasses.dataclass(frozen=True)
class Adapter:
    """All that LoRA has trained."""

    params: PyTree  # the factors, and any weights that were trained whole
    scale: float  # on the product of the factors: alpha / rank
    base: BaseRecord


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A model's settings, weights and tokenizer. Each weight is a NumPy array, or a `LazyArray` in a file."""

    config: ModelConfig
    params: PyTree  # with the layers stacked. Float32, but a pretrained model's matmul weights are as they were stored
    tokenizer: Tokenizer
    decode: DecodeConfig = dataclasses.field(default_factory=DecodeConfig)
    columns: str = ""  # the `data.columns` that it was trained on
    module_name: str | None = None  # of the user's own module, if it was trained with one; for messages only
    place: str = ""  # a name that loads it again from any directory: an absolute path, or hf:NAME@COMMIT
    adapter: Adapter | None = None  # if it is stored as one. `params` has it merged in
    # Each prefix that it was trained with, the empty one included, and the columns of the corpora that had it.
    # A model of one corpus with no prefix has none.
    prefixes: dict[str, list[str]] = dataclasses.field(default_factory=dict)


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
