"""A LoRA adapter as a folder of the PEFT library: adapter_config.json and adapter_model.safetensors."""

import dataclasses
import json
import logging
import re

import numpy as np
from etils import epath
from flax import traverse_util

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig
from transformer_jax.storage import adapters
from transformer_jax.storage.huggingface.families import FAMILIES
from transformer_jax.storage.huggingface.families.family import Family, Json
from transformer_jax.storage.huggingface.family_choice import choose_family
from transformer_jax.storage.huggingface.folder_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, json_bytes
from transformer_jax.storage.huggingface.hub import download
from transformer_jax.storage.huggingface.importing import read_tokenizer
from transformer_jax.storage.huggingface.peft_config import PeftConfig, read_peft_config
from transformer_jax.storage.huggingface.peft_tensors import AdapterLayout, Factors
from transformer_jax.storage.huggingface.safetensors_files import StoredTensors
from transformer_jax.storage.huggingface.tensor_views import renaming
from transformer_jax.storage.saved import Adapter, BaseRecord, SavedModel, reading
from transformer_jax.storage.tensor_files import TensorFile, write_tensors
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.direction import with_own_languages
from transformer_jax.tokenizers.pretrained import PIPELINE

log = logging.getLogger(__name__)

PREFIX = "base_model.model."  # starts the name of every tensor
A_SUFFIX = ".lora_A.weight"
B_SUFFIX = ".lora_B.weight"
CLASSIFICATION = "SEQ_CLS"
TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}  # a masked model has none

# PEFT warns of keys that it does not know, so what only we store is in the metadata of the tensors' file.
METADATA_KEY = "transformer_jax"
HEAD_FIELDS = ("head", "output_bias", "labels", "problem_type", "classifier_activation")

Tensors = dict[str, np.ndarray]


def save_adapter(saved: SavedModel, folder: epath.Path) -> None:
    """Fills an empty folder with the model's adapter."""
    adapter = saved.adapter
    assert adapter
    family = adapter_family(saved.config, saved.tokenizer, adapter.base)
    layout = AdapterLayout(family, saved.config)
    arrays = traverse_util.flatten_dict(adapter.params, sep="/")
    factors = {family.module_name(_module_of(name)): pair for name, pair in layout.export_factors(arrays).items()}
    whole = {family.module_name(name): tensor for name, tensor in layout.export_whole(arrays).items()}

    settings = _settings(saved, adapter, factors).as_json() | {
        "target_modules": list(factors),
        "modules_to_save": sorted(set(map(_saved_module, whole))) or None,
        "fan_in_fan_out": layout.has_inputs_first,
        "inference_mode": True,
    }
    (folder / ADAPTER_CONFIG).write_bytes(json_bytes(settings))

    tensors = dict(whole)
    for module, (a, b) in factors.items():
        tensors[module + A_SUFFIX] = a.T
        tensors[module + B_SUFFIX] = b.T
    conventions = saved.tokenizer.conventions or Conventions()
    ours = {
        "base_digest": adapter.base.digest,
        "head": {field: getattr(saved.config, field) for field in HEAD_FIELDS},
        "decode": dataclasses.asdict(saved.decode),
        "columns": saved.columns,
        "prefixes": saved.prefixes,
        "clean_sources": conventions.clean_sources,
        "languages": [conventions.source_language, conventions.target_language],
    }
    write_tensors(
        folder / ADAPTER_WEIGHTS,
        {PREFIX + name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()},
        metadata={"format": "pt", METADATA_KEY: json.dumps(ours)},
    )

    if not _is_huggingface(adapter.base.place):
        log.info(f"PEFT cannot open the base, {adapter.base.place}: export that too, with --format huggingface.")


def _is_huggingface(place: str) -> bool:
    return place.startswith("hf:") or (files.absolute(place) / CONFIG).exists()


def adapter_family(config: ModelConfig, tokenizer: Tokenizer, base: BaseRecord) -> Family:
    """The family whose names PEFT sees: that of an export, unless the base is in one that we only import."""
    imported_as = tokenizer.conventions.config.get("model_type") if tokenizer.conventions else None
    for family in FAMILIES:
        if family.model_type == imported_as and not family.exports and _is_huggingface(base.place):
            return family
    return choose_family(config, tokenizer)


def _settings(saved: SavedModel, adapter: Adapter, factors: dict[str, Factors]) -> PeftConfig:
    base, revision = adapter.base.place, None
    if base.startswith("hf:"):
        base, _, revision = base.removeprefix("hf:").partition("@")
    ranks = {module: len(pair.b) for module, pair in factors.items()}
    lowest = min(ranks.values())
    higher = {module: rank for module, rank in ranks.items() if rank > lowest}
    return PeftConfig(
        base=base,
        revision=revision,
        task_type=CLASSIFICATION if saved.config.head == "classifier" else TASK_TYPES.get(saved.config.kind),
        rank=lowest,
        alpha=adapter.scale * lowest,
        rank_pattern=higher,
        alpha_pattern={module: adapter.scale * rank for module, rank in higher.items()},
    )


def _module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _saved_module(tensor_name: str) -> str:
    """PEFT always saves "classifier" whole, and cannot list a part of it too."""
    return "classifier" if tensor_name.startswith("classifier.") else _module_of(tensor_name)


class PeftFolder:
    """An adapter that has been read, and still needs its base."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._path = folder / ADAPTER_WEIGHTS
        self._settings = read_peft_config(folder / ADAPTER_CONFIG)
        if not self._path.exists():
            raise InputError(
                f"{folder} has no {ADAPTER_WEIGHTS}. Other formats are not read, because loading them can run code"
            )
        file = TensorFile(self._path)
        self._tensors = {name.removeprefix(PREFIX): np.asarray(file.array(name), np.float32) for name in file.entries}
        with reading(file.path):
            self._ours: Json = dict(json.loads(file.metadata.get(METADATA_KEY, "{}")))

    def base_record(self, is_download: bool) -> BaseRecord:
        """The base that it names: a model on the Hub or, unless the adapter itself is from there, a local path."""
        name = self._settings.base_name(is_download)
        return BaseRecord(name, name, str(self._ours.get("base_digest", "")))

    def on_base(self, base: SavedModel, record: BaseRecord) -> SavedModel:
        """The adapted model. What we cannot apply exactly raises InputError."""
        try:
            config = self._model_config(base)
            family = adapter_family(config, base.tokenizer, record)
            layout = AdapterLayout(family, config)
            factors, whole = self._sorted_tensors(family, layout, config)
            whole = _stored_pooler(base, family, config) | whole
            arrays = layout.import_factors(factors) | layout.import_whole(whole, base.params)
            _check_complete(layout, arrays, base)
            decode = dataclasses.replace(base.decode, **self._ours.get("decode", {}))
            tokenizer = self._tokenizer(family, base)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._path} cannot be applied to {record.name}: {error}") from None
        adapter = Adapter(traverse_util.unflatten_dict(arrays, sep="/"), 1.0, record)
        params = adapters.merged_params(base.params, adapter, layout.shapes)
        columns = str(self._ours.get("columns", base.columns))
        prefixes = self._ours.get("prefixes", base.prefixes)
        return dataclasses.replace(
            base,
            config=config,
            params=params,
            tokenizer=tokenizer,
            decode=decode,
            columns=columns,
            prefixes=prefixes,
            adapter=adapter,
        )

    def _model_config(self, base: SavedModel) -> ModelConfig:
        """The base's config, with a classifier for its head if the adapter brings one."""
        if "head" in self._ours:
            return dataclasses.replace(base.config, **{field: self._ours["head"].get(field) for field in HEAD_FIELDS})
        if self._settings.task_type != CLASSIFICATION:
            return base.config
        if "decoder" in base.config.stacks:
            raise ValueError(f"task_type={CLASSIFICATION} is supported only for encoders")
        # PEFT stores no labels. The classifier's last bias has a number for each.
        count = min((len(x) for name, x in self._tensors.items() if re.match(r"classifier\..*bias", name)), default=0)
        if count in (0, len(base.config.labels or ())):
            return base.config
        labels = tuple(f"LABEL_{number}" for number in range(count))
        return dataclasses.replace(base.config, head="classifier", labels=labels, output_bias=False)

    def _sorted_tensors(
        self, family: Family, layout: AdapterLayout, config: ModelConfig
    ) -> tuple[dict[str, Factors], Tensors]:
        """The factors, with their scales in them, and the tensors that replace the base's. Both by the base's names."""
        rename = renaming(family, config)
        factors, whole = {}, {}
        for stored_name, tensor in self._tensors.items():
            module = stored_name.removesuffix(A_SUFFIX).removesuffix(B_SUFFIX)
            is_factor = module != stored_name
            name = rename(f"{module}.weight" if is_factor else stored_name)
            if name is None:
                continue
            if is_factor:
                factors[name] = self._factors(module, layout.matrix_shape(name))
            elif name not in layout.views:
                raise ValueError(f"{stored_name} is not supported, as it is no weight of the base's own")
            elif config.tie_embeddings and config.predicts_tokens and layout.views[name][0].path == "embedding/tokens":
                raise ValueError(f"modules_to_save with {stored_name} is not supported, as the embeddings are tied")
            else:
                whole[name] = tensor
        if not factors:
            raise ValueError("it holds no LoRA factors")
        return factors, whole

    def _factors(self, module: str, matrix_shape: tuple[int, int] | None) -> Factors:
        if matrix_shape is None:
            raise ValueError(
                f"LoRA on {module} is not supported: only on the base's linear layers before the logits, and no expert"
            )
        inputs, outputs = matrix_shape
        rank = self._settings.rank_of(module)
        for suffix, shape in ((A_SUFFIX, (rank, inputs)), (B_SUFFIX, (outputs, rank))):
            found = self._tensors.get(module + suffix)
            if found is None or found.shape != shape or not rank:
                problem = "is missing" if found is None else f"has the shape {found.shape}"
                raise ValueError(f"{module + suffix} {problem}, but the base and the rank imply {shape}")
        a, b = self._tensors[module + A_SUFFIX], self._tensors[module + B_SUFFIX]
        return Factors(a.T, self._settings.scale_of(module) * b.T)

    def _tokenizer(self, family: Family, base: SavedModel) -> Tokenizer:
        """The adapter's own, which may have a new chat template, or else the base's. It reads text as its run did."""
        tokenizer = base.tokenizer
        if (self._folder / PIPELINE).exists():
            tokenizer = read_tokenizer(family, base.config, self._folder, tokenizer.conventions)
        if self._ours.get("clean_sources"):
            tokenizer = tokenizer.for_new_run()
        source, target = self._ours.get("languages", ("", ""))
        return with_own_languages(tokenizer, source, target) if target else tokenizer


def _stored_pooler(base: SavedModel, family: Family, config: ModelConfig) -> Tensors:
    """The pooler in the files of a base that was imported without it. PEFT's new classifier reads it, unsaved."""
    gets_classifier = config.head == "classifier" and base.config.head != "classifier"
    if not gets_classifier or base.adapter or not _is_huggingface(base.place):
        return {}
    folder = files.absolute(download(base.place.removeprefix("hf:")) if base.place.startswith("hf:") else base.place)
    stored = StoredTensors(folder, renaming(family, config))
    pooler = family.tensor_names(config)["head/pooler"]
    return {name: stored.read(name) for name in stored.names if _module_of(name) == pooler}


def _check_complete(layout: AdapterLayout, adapter: Tensors, base: SavedModel) -> None:
    """Refuses a new head of which some part was left random in training, and not saved."""
    given = traverse_util.flatten_dict(base.params, sep="/") | adapter
    for name, [view, *_] in layout.views.items():
        if view.path not in given or given[view.path].shape != layout.shapes[view.path].shape:
            raise ValueError(f"its head needs {name}, which is neither in modules_to_save nor a weight of the base")
