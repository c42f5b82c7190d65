"""MODEL: finding out what a name points to, loading it, and exporting it."""

import logging
import os
from pathlib import Path

import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage import native
from transformer_jax.storage.native import Description
from transformer_jax.storage.run import RunFolder, averaged_steps
from transformer_jax.storage.saved import SavedModel

log = logging.getLogger(__name__)


def load_model(name: str | os.PathLike, average: int | None = None) -> SavedModel:
    """A run gives its finished model, or until then its last checkpoint; RUN@STEP gives the checkpoint of that step.

    `average` takes the mean of that many checkpoints, up to the last or to STEP.
    """
    name = os.fspath(name)
    folder_name, step = split_step(name)
    folder = files.absolute(folder_name)
    description = native.read_description(folder) if (folder / native.DESCRIPTION).exists() else None
    if description is None and not name.startswith("hf:") and not (folder / "config.json").exists():
        problem = f"has no {native.DESCRIPTION} or config.json" if folder.is_dir() else "is not a folder that exists"
        raise InputError(
            f"{folder_name} {problem}: give a run folder, RUN@STEP, an exported or Hugging Face folder, or hf:NAME"
        )
    if (average or step is not None) and not (description and description.run):
        raise InputError(f"{folder_name} is not a run folder, so it has no checkpoints to choose from or average")

    if description is None:
        saved = _load_huggingface(name)
    else:
        if description.run:
            params = _run_params(RunFolder(folder_name), description, step, average)
        else:
            params = native.read_weights(folder, description.model)
        tokenizer = native.read_tokenizer(folder, description)
        saved = SavedModel(description.model, params, tokenizer, description.decode, description.columns)
    check_finite(saved.params, name)
    return saved


def split_step(name: str) -> tuple[str, int | None]:
    """RUN@STEP as its two parts. A folder that really has such a name is taken whole."""
    run, _, step = name.rpartition("@")
    if run and step.isdecimal() and not name.startswith("hf:") and not files.absolute(name).is_dir():
        return run, int(step)
    return name, None


def _load_huggingface(name: str) -> SavedModel:
    _require_local(name)
    from transformer_jax.storage import huggingface

    is_on_hub = name.startswith("hf:")
    return huggingface.load(huggingface.download(name.removeprefix("hf:")) if is_on_hub else Path(files.absolute(name)))


def _run_params(run: RunFolder, description: Description, step: int | None, average: int | None) -> PyTree:
    if step is None and not average and run.weights.exists():
        if finished_at := run.superseded_step():
            log.warning(
                f"{run.name} has not finished its further training: this is the model from when it finished "
                f"at step {finished_at}."
            )
        return native.read_weights(run.path, description.model)

    steps = run.steps()
    if step is not None:
        if step not in steps:
            raise InputError(
                f"{run.name} has no checkpoint of step {step}; it keeps {', '.join(map(str, steps)) or 'none'}"
            )
        steps = steps[: steps.index(step) + 1]
    count = average or 1
    assert description.run
    every = description.run.settings.get("train.checkpoint_every")  # an older format kept no best, and no interval
    used = [s for s in averaged_steps(steps[-1], count, every) if s in steps] if steps and every else steps[-count:]
    if len(used) < count:
        spacing = f" at its regular steps ({', '.join(map(str, used))})" if used else ""
        raise InputError(f"{run.name} has {len(used)} checkpoint(s){spacing}, and this needs {count}")
    if count > 1:
        log.info(f"Averaging the checkpoints of steps {', '.join(map(str, used))}.")
    if step is None and (not run.weights.exists() or run.superseded_step()):
        best = run.read_validations(steps[-1]).best(among=steps)
        log.warning(
            f"{run.name} has not finished training: its last checkpoint, which this uses, is of step {steps[-1]}."
            + (f" The best so far is {run.name}@{best}." if best in steps[:-1] else "")
        )
    return run.average_params(used)


def check_finite(params: PyTree, name: str) -> None:
    for path, weights in traverse_util.flatten_dict(params, sep="/").items():
        if not np.isfinite(weights).all():
            raise InputError(
                f"{name} is damaged: its weights {path} hold {'NaN' if np.isnan(weights).any() else 'infinity'}"
            )


def export_model(saved: SavedModel, destination: str | os.PathLike, form: str = "native") -> None:
    folder = files.absolute(destination)
    if form != "native":
        _require_local(destination)
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{destination} already exists and is not an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if form == "native":
            native.save(saved, folder)
        else:
            from transformer_jax.storage import huggingface

            huggingface.save(saved, Path(folder))
    except BaseException:
        for path in folder.iterdir():
            path.unlink()
        if not existed:
            folder.rmdir()
        raise


def _require_local(name: str | os.PathLike) -> None:
    if not files.is_local(name):
        raise InputError(f"{name}: a Hugging Face folder must be on a local disk")
