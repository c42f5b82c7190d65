"""MODEL: finding out what a name points to, loading it, and exporting it."""

import dataclasses
import functools
import logging
import os
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.models import ModuleFactory, build, param_shapes
from transformer_jax.storage import adapters, modules, native
from transformer_jax.storage.ctranslate2 import exporting as ctranslate2_export
from transformer_jax.storage.native import Description
from transformer_jax.storage.run import RunFolder, averaged_steps
from transformer_jax.storage.saved import Adapter, BaseRecord, SavedModel, reading
from transformer_jax.weights import lazy

log = logging.getLogger(__name__)

HUGGINGFACE_CONFIGS = ("config.json", "adapter_config.json")
MOVED_BASE_ADVICE = "Say where it is with --base MODEL, or with base= in Python."
MOST_HELD_BYTES = 2**30  # of weights that are read early, because their run may delete them


def load_model(
    name: str | os.PathLike, average: int | None = None, module: ModuleFactory = build, base: str | None = None
) -> SavedModel:
    """`open_model`, with all the weights in this host's memory."""
    saved = open_model(name, average, module, base)
    return dataclasses.replace(saved, params=lazy.in_memory(saved.params))


def open_model(
    name: str | os.PathLike,
    average: int | None = None,
    module: ModuleFactory = build,
    base: str | None = None,
    for_later: bool = True,
) -> SavedModel:
    """`read_model`, for a model that is to be run: it also checks that `module` is one for these weights."""
    saved = read_model(name, average, base, for_later=for_later)
    if module is build:
        if saved.module_name:
            raise InputError(
                f"{name} was trained with its own module, {saved.module_name}, so only Python can run it: "
                "pass that as module= to tj.load or tj.train"
            )
        return saved
    needed = modules.shapes_of(param_shapes(saved.config, module))
    if mismatch := modules.first_mismatch(modules.shapes_of(saved.params), needed):
        given = modules.describe(module(saved.config))
        advice = f"Pass the one that it was trained with, {saved.module_name}"
        if not saved.module_name:
            advice = "Leave module= out, or pass one with the parameters of our Transformer"
        raise InputError(f"the weights of {name} do not fit the module {given}: {mismatch}. {advice}.")
    if saved.module_name:  # the same parameters may serve other maths
        record = modules.record_module(module, saved.config)
        if record is None or record.name != saved.module_name:
            given = record.name if record else "our unchanged Transformer"
            log.warning(f"{name} was trained with its own module, {saved.module_name}, and is opened with {given}.")
    # Only our own layers are known to cast a pretrained model's 16-bit weights to the type that they compute in.
    return dataclasses.replace(saved, params=jax.tree.map(lambda x: lazy.astype(x, np.float32), saved.params))


def read_model(
    name: str | os.PathLike,
    average: int | None = None,
    base: str | None = None,
    needed_by: tuple[str, ...] = (),
    for_later: bool = False,
) -> SavedModel:
    """A run gives its finished model, or until then its last checkpoint; RUN@STEP gives the checkpoint of that step.

    `average` takes the mean of that many checkpoints, up to the last or to STEP. The weights have the shapes that their
    folder describes. They stay in their files, and a tensor that is not finite is refused when it is read. If they are
    `for_later`, small ones are read now where further training could take their files away.

    A LoRA run or a PEFT adapter is merged into its base, which `base` points at if it has moved. `needed_by` are the
    places of the adapters that wait for this model as their base.
    """
    name = os.fspath(name)
    folder_name, step = split_step(name)
    folder = files.absolute(folder_name)
    description = native.read_description(folder) if (folder / native.DESCRIPTION).exists() else None
    is_huggingface = name.startswith("hf:") or any((folder / file).exists() for file in HUGGINGFACE_CONFIGS)
    if description is None and not is_huggingface:
        problem = f"has no {native.DESCRIPTION} or config.json" if folder.is_dir() else "is not a folder that exists"
        raise InputError(
            f"{folder_name} {problem}: give a run folder, RUN@STEP, an exported or Hugging Face folder, or hf:NAME"
        )
    is_run = description is not None and description.run is not None
    if description and not is_run and ctranslate2_export.is_export(folder):
        raise InputError(
            f"{folder_name} is an export for CTranslate2: open it with that library or with tj.CTranslate2Model, "
            "and give this the model that it was made from"
        )
    if (average or step is not None) and not is_run:
        raise InputError(f"{folder_name} is not a run folder, so it has no checkpoints to choose from or average")

    if description is None:
        saved = _load_huggingface(name, base, needed_by)
    else:
        if is_run:
            params = _run_params(RunFolder(folder_name), description, step, average, for_later)
        else:
            params = native.open_weights(folder, description)
        tokenizer = native.read_tokenizer(folder, description)
        module_name = description.module.name if description.module else None
        saved = SavedModel(description.model, params, tokenizer, description.decode, description.columns, module_name)
        place = str(folder) if step is None else f"{folder}@{step}"
        saved = dataclasses.replace(saved, place=place, prefixes=description.prefixes)
        if description.lora:
            saved = _on_its_base(saved, description, base, needed_by)
    if base and not saved.adapter:
        raise InputError(f"{name} is neither a LoRA run nor a PEFT adapter, so it takes no base")
    return dataclasses.replace(saved, params=_checked_as_read(saved.params, name))


def split_step(name: str) -> tuple[str, int | None]:
    """RUN@STEP as its two parts. A folder that really has such a name is taken whole."""
    run, _, step = name.rpartition("@")
    if run and step.isdecimal() and not name.startswith("hf:") and not files.absolute(name).is_dir():
        return run, int(step)
    return name, None


def read_base(
    record: BaseRecord, moved_to: str | None, needed_by: tuple[str, ...], advice: str = MOVED_BASE_ADVICE
) -> tuple[SavedModel, BaseRecord]:
    """The base of the last adapter in `needed_by`, and its record as of now. A missing or different one is refused."""
    adapter = needed_by[-1]
    name = moved_to or adapters.where_to_look(record)
    if not name:
        raise InputError(f"{adapter} does not name its base. {advice}")
    try:
        if adapter in needed_by[:-1]:
            raise InputError("it is its own base")
        base = read_model(name, needed_by=needed_by)
        found = adapters.record_base(name, base)
        adapters.check_same_base(record, found)
    except InputError as error:
        raise InputError(f"{adapter} needs its base, {record.place}, but: {str(error).rstrip('.')}. {advice}") from None
    return base, dataclasses.replace(found, name=record.name or name)


def _on_its_base(
    run: SavedModel, description: Description, moved_to: str | None, needed_by: tuple[str, ...]
) -> SavedModel:
    """The model of a LoRA run, whose own `params` are only its adapter."""
    assert description.lora
    base, record = read_base(description.lora.base, moved_to, (*needed_by, run.place))
    factors = lazy.in_memory(_checked_as_read(run.params, run.place))
    adapter = Adapter(factors, description.lora.scale, record)
    with reading(files.absolute(split_step(run.place)[0])):  # factors of the wrong shape
        params = adapters.merged_params(base.params, adapter, native.model_shapes(description))
    return dataclasses.replace(run, params=params, adapter=adapter)


def _load_huggingface(name: str, moved_to: str | None, needed_by: tuple[str, ...]) -> SavedModel:
    from transformer_jax.storage import huggingface

    is_download = name.startswith("hf:")
    folder = files.absolute(huggingface.download(name.removeprefix("hf:")) if is_download else name)
    place = f"{name.partition('@')[0]}@{folder.name}" if is_download else str(folder)
    if huggingface.is_adapter(folder):
        adapter = huggingface.PeftFolder(folder)
        saved = adapter.on_base(*read_base(adapter.base_record(is_download), moved_to, (*needed_by, place)))
    else:
        saved = huggingface.open_folder(folder)
        if (folder / huggingface.ADAPTER_CONFIG).exists():
            log.warning(
                f"{name} holds a whole model and a PEFT adapter. The adapter is not applied, as it may be merged in "
                "already. To apply it, load a folder with the adapter's files alone, and name its base with --base."
            )
    return dataclasses.replace(saved, place=place)


def _run_params(
    run: RunFolder, description: Description, step: int | None, average: int | None, for_later: bool
) -> PyTree:
    if step is None and not average and run.weights.exists():
        if finished_at := run.superseded_step():
            log.warning(
                f"{run.name} has not finished its further training: this is the model from when it finished "
                f"at step {finished_at}."
            )
        params = native.open_weights(run.path, description)
        is_kept_open = files.is_local(run.path)
        return _held_if_small(params) if for_later and not is_kept_open else params

    steps = run.steps()
    if step is not None:
        if step not in steps:
            raise InputError(f"{run.name} has no checkpoint of step {step}; it keeps {_listed(steps) or 'none'}")
        steps = [earlier for earlier in steps if earlier <= step]
    params = run.average_params(_steps_to_read(run, description, steps, average or 1))
    native.check_described(params, description, run.checkpoints / str(steps[-1]))

    if step is None and (not run.weights.exists() or run.superseded_step()):
        message = f"{run.name} has not finished training: its last checkpoint, which this uses, is of step {steps[-1]}."
        best = run.read_validations(steps[-1]).best(among=steps)
        if best in steps[:-1]:
            message += f" The best so far is {run.name}@{best}."
        log.warning(message)
    return _held_if_small(params) if for_later else params


def _held_if_small(params: PyTree) -> PyTree:
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params))
    return lazy.in_memory(params) if size <= MOST_HELD_BYTES else params


def _steps_to_read(run: RunFolder, description: Description, steps: list[int], count: int) -> list[int]:
    """The last of `steps`, and the regular checkpoints before it: `count` in all."""
    assert description.run
    every = description.run.settings.get("train.checkpoint_every")
    if steps and every:
        chosen = [step for step in averaged_steps(steps[-1], count, every) if step in steps]
    else:  # an older format stored no interval, and kept only regular checkpoints
        chosen = steps[-count:]
    if len(chosen) < count:
        spacing = f" at its regular steps ({_listed(chosen)})" if chosen else ""
        raise InputError(f"{run.name} has {len(chosen)} checkpoint(s){spacing}, and this needs {count}")
    if count > 1:
        log.info(f"Averaging the checkpoints of steps {_listed(chosen)}.")
    return chosen


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps))


def check_finite(params: PyTree, name: str) -> None:
    for path, weights in traverse_util.flatten_dict(params, sep="/").items():
        _finite(weights, path, name)


def _checked_as_read(params: PyTree, name: str) -> PyTree:
    """The same parameters. Those in memory are checked now, and the others each time that they are read."""

    def checked(path: Any, weights: lazy.HostArray) -> lazy.HostArray:
        check = functools.partial(_finite, path="/".join(path), name=name)
        if isinstance(weights, lazy.LazyArray):
            return lazy.transformed(weights, check, weights.dtype)
        return check(weights)

    return traverse_util.path_aware_map(checked, params)


def _finite(weights: np.ndarray, path: str, name: str) -> np.ndarray:
    if not np.isfinite(weights).all():
        value = "NaN" if np.isnan(weights).any() else "infinity"
        raise InputError(f"{name} is damaged: its weights {path} hold {value}")
    return weights


def export_model(saved: SavedModel, destination: str | os.PathLike, form: str = "native") -> None:
    """Writes a model to a new or empty folder, in one of `export`'s formats. A failure leaves nothing."""
    if form == "peft" and not saved.adapter:
        raise InputError("--format peft writes an adapter, so it needs a run that was trained with train.lora_rank")
    folder = files.absolute(destination)
    if form != "native" and saved.module_name:
        raise InputError(
            f"this model has its own module, {saved.module_name}, which no other library computes: "
            "export it with --format native"
        )
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{destination} already exists and is not an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if form == "native":
            native.save(saved, folder)
        elif form == "ctranslate2":
            ctranslate2_export.save(saved, folder)
        else:
            from transformer_jax.storage import huggingface

            save = huggingface.save_adapter if form == "peft" else huggingface.save
            save(saved, folder)
    except BaseException:
        if not files.is_local(folder):  # a bucket has no empty folder to keep
            folder.rmtree(missing_ok=True)
            raise
        for path in folder.iterdir():
            if path.is_dir():
                path.rmtree()
            else:
                path.unlink()
        if not existed:
            folder.rmdir()
        raise
