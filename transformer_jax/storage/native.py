"""Our own format: model.json, the tokenizer and params.safetensors. docs/format.md describes it."""

import dataclasses
import hashlib
import json
from typing import Any

from etils import epath
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.errors import InputError
from transformer_jax.layers.layer_config import EXECUTION_FIELDS
from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.storage.modules import ModuleRecord, Shapes, first_mismatch, shapes_of
from transformer_jax.storage.saved import BaseRecord, SavedModel, reading
from transformer_jax.storage.tensor_files import TensorFile, write_tensors
from transformer_jax.storage.upgrade import FORMAT, upgrade
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.loading import load_tokenizer
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

DESCRIPTION = "model.json"
WEIGHTS = "params.safetensors"


@dataclasses.dataclass(frozen=True)
class Finish:
    """How a run's params.safetensors was made. Formats 1 and 2 did not record it."""

    step: int  # how far training had come; 0 stands for the last checkpoint
    average: int | None  # `train.average` at the time, if known
    checkpoints: list[int]  # it is the mean of these


@dataclasses.dataclass(frozen=True)
class OptimizerRecord:
    """Enough about a user's optimizer to tell it from most others."""

    state: str  # a digest of the paths, shapes and types in its state
    update_sizes: list[float]  # the norms of its first updates on a fixed problem, if it could be run on that


@dataclasses.dataclass(frozen=True)
class PartsRecord:
    """What a user handed to `tj.train`, besides a module. The defaults mean that the settings say it all."""

    loss: str | None = None  # the function's name
    optimizer: OptimizerRecord | None = None
    frozen: list[str] = dataclasses.field(default_factory=list)  # the paths of the parameters that are not trained


@dataclasses.dataclass(frozen=True)
class LoraRecord:
    """What makes a model of a LoRA run's weights, which are only those that it trains."""

    base: BaseRecord
    scale: float  # alpha / rank
    trained: list[str]  # the paths of those weights


@dataclasses.dataclass(frozen=True)
class Reordering:
    """A change of `train.seed` where a run, or one of its ancestors, branched off."""

    step: int  # the last one with the seed before
    seed_before: int


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What a run folder was trained from."""

    settings: dict[str, Any]  # by full name
    recipe: str  # the built-in one that they started from, if any
    chosen: list[str]  # those of them that the user set when it began
    fingerprint: str  # of the training text
    absolute_names: dict[str, str]  # of the corpora, their cache and `train.init_from`, for a resume from elsewhere
    layouts: dict[str, Any]  # how each corpus is read, by setting. One that is not here is worked out from its files
    legacy: bool = False  # begun in format 1 or 2, and so its corpora are read as they were then
    finish: Finish | None = None
    parts: PartsRecord = dataclasses.field(default_factory=PartsRecord)
    lora: LoraRecord | None = None
    reorderings: list[Reordering] = dataclasses.field(default_factory=list)

    def changed_by(self, chosen: dict[str, Any]) -> list[str]:
        """Those of a user's settings that are known to be new to this run."""
        return [key for key, value in chosen.items() if self.settings.get(key, value) != value]

    @property
    def is_complete(self) -> bool:
        """Formats 1 and 2 stored only the settings that cannot change. The first resume adds the others."""
        return "train.steps" in self.settings


@dataclasses.dataclass(frozen=True)
class Description:
    """The content of model.json."""

    model: ModelConfig
    decode: DecodeConfig
    columns: str
    tokenizer: dict[str, str]  # the SHA-256 of each of its files; exports of formats 1 and 2 have none
    module: ModuleRecord | None = None  # a user's own; none stands for ours
    run: RunRecord | None = None  # an export has none
    prefixes: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # see `SavedModel`

    @property
    def lora(self) -> LoraRecord | None:
        return self.run.lora if self.run else None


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
        return Description(
            model=ModelConfig(**record["model"]),
            decode=DecodeConfig(**record["decode"]),
            columns=record["columns"],
            prefixes=record["prefixes"],
            tokenizer=record["tokenizer"],
            module=ModuleRecord(**record["module"]) if record["module"] else None,
            run=_run_record(**record["run"]) if record["run"] else None,
        )


def _run_record(
    finish: dict[str, Any] | None,
    parts: dict[str, Any],
    lora: dict[str, Any] | None,
    reorderings: list[dict[str, int]],
    **others: Any,
) -> RunRecord:
    optimizer = OptimizerRecord(**parts["optimizer"]) if parts["optimizer"] else None
    return RunRecord(
        finish=Finish(**finish) if finish else None,
        parts=PartsRecord(parts["loss"], optimizer, parts["frozen"]),
        lora=LoraRecord(BaseRecord(**lora["base"]), lora["scale"], lora["trained"]) if lora else None,
        reorderings=[Reordering(**reordering) for reordering in reorderings],
        **others,
    )


def tokenizer_digests(tokenizer: Tokenizer) -> dict[str, str]:
    return {name: _digest(content) for name, content in tokenizer.files().items()}


def write_tokenizer(folder: epath.Path, tokenizer: Tokenizer) -> None:
    for name, content in tokenizer.files().items():
        files.write(folder / name, content)


def altered_tokenizer_files(folder: epath.Path, description: Description) -> list[epath.Path]:
    paths = {folder / name: digest for name, digest in description.tokenizer.items()}
    return [path for path, digest in paths.items() if not path.exists() or _digest(path.read_bytes()) != digest]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_tokenizer(folder: epath.Path, description: Description) -> Tokenizer:
    """The folder's tokenizer, if it is the one that the weights were trained with."""
    tokenizer = load_tokenizer(folder)
    for path in altered_tokenizer_files(folder, description):
        problem = "not the tokenizer file that this model was trained with" if path.exists() else "missing"
        raise InputError(f"{path} is {problem}")
    # With no digest, the size is all that can tell: a model has a row for each piece of a tokenizer that we train.
    rows = description.model.vocab_size
    if not description.tokenizer and isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.vocab_size != rows:
        raise InputError(
            f"{folder / tokenizer.FILE} is not the tokenizer that this model was trained with: "
            f"it has {tokenizer.vocab_size:,} pieces, and the model {rows:,}"
        )
    return tokenizer


def write_weights(folder: epath.Path, params: PyTree) -> None:
    write_tensors(folder / WEIGHTS, dict(sorted(traverse_util.flatten_dict(params, sep="/").items())))


def open_weights(folder: epath.Path, description: Description) -> PyTree:
    """The folder's parameters, still unread."""
    file = TensorFile(folder / WEIGHTS)
    params = traverse_util.unflatten_dict({path: file.array(path) for path in file.entries}, sep="/")
    check_described(params, description, folder / WEIGHTS)
    return params


def check_described(params: PyTree, description: Description, origin: epath.Path) -> None:
    """Refuses the weights from a file if they are not those of its folder's model."""
    if description.lora:  # only the paths, as a mean of checkpoints has a higher rank
        mismatch = first_mismatch(
            {path: [] for path in shapes_of(params)}, {path: [] for path in description.lora.trained}
        )
    else:
        mismatch = first_mismatch(shapes_of(params), model_shapes(description))
    if mismatch:
        raise InputError(f"{origin} is damaged (its arrays are not those that {DESCRIPTION} describes: {mismatch})")


def model_shapes(description: Description) -> Shapes:
    """The shape of each of the whole model's parameters."""
    return description.module.shapes if description.module else shapes_of(param_shapes(description.model))


def save(saved: SavedModel, folder: epath.Path) -> None:
    """Writes an export."""
    write_weights(folder, saved.params)
    save_without_weights(saved, folder)


def save_without_weights(saved: SavedModel, folder: epath.Path) -> None:
    """Writes an export's tokenizer, and then its description."""
    module = ModuleRecord(saved.module_name, shapes_of(saved.params)) if saved.module_name else None
    description = Description(
        saved.config, saved.decode, saved.columns, tokenizer_digests(saved.tokenizer), module, prefixes=saved.prefixes
    )
    write_tokenizer(folder, saved.tokenizer)
    write_description(folder, description)
