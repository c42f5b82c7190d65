"""MODEL: finding out what a name points to, loading it, and exporting it."""

import os
from pathlib import Path

from etils import epath

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage import native
from transformer_jax.storage.saved import SavedModel

CHECKPOINTS = "checkpoints"


def absolute(path: str | os.PathLike) -> epath.Path:
    """Orbax refuses relative paths."""
    return epath.Path(Path(path).expanduser().absolute() if files.is_local(path) else path)


def load_model(name: str | os.PathLike, average: int | None = None) -> SavedModel:
    """A run gives its finished model, or until then its last checkpoint. `average` takes the mean of the last few."""
    name = os.fspath(name)
    folder = absolute(name)
    if not (folder / native.DESCRIPTION).exists():
        if not name.startswith("hf:") and not (folder / "config.json").exists():
            problem = (
                f"has no {native.DESCRIPTION} or config.json" if folder.is_dir() else "is not a folder that exists"
            )
            raise InputError(f"{name} {problem}: give a run folder, an exported or Hugging Face folder, or hf:NAME")
        if average:
            raise InputError(f"{name} is not a run folder, so it has no checkpoints to average")
        _require_local(name)
        from transformer_jax.storage import huggingface

        return huggingface.load(
            huggingface.download(name.removeprefix("hf:")) if name.startswith("hf:") else Path(folder)
        )

    description = native.read_description(folder)
    if average or (description.run and not (folder / native.WEIGHTS).exists()):
        from transformer_jax.storage import checkpoints  # Orbax is slow to import

        steps, count = checkpoints.saved_steps(folder / CHECKPOINTS), average or 1
        if len(steps) < count:
            raise InputError(f"{name} has {len(steps)} checkpoint(s), and this needs {count}")
        params = checkpoints.average_params(folder / CHECKPOINTS, steps[-count:])
    else:
        params = native.read_weights(folder, description.model)
    return SavedModel(description.model, params, native.read_tokenizer(folder), description.decode, description.columns)


def export_model(saved: SavedModel, destination: str | os.PathLike, form: str = "native") -> None:
    folder = absolute(destination)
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
