"""The files of a model and of its run, which no output may replace."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage import native
from transformer_jax.storage.model_io import HUGGINGFACE_CONFIGS, split_step
from transformer_jax.storage.run import RunFolder

WEIGHT_FILES = "*.safetensors*"  # with the index of a model in shards


def refuse_model_file(path: str | os.PathLike, place: str, tokenizer_files: Iterable[str]) -> None:
    """Refuses an output path that is a file of the model at `place`, or one that training keeps beside it."""
    if not place or place.startswith("hf:") or files.is_local(path) != files.is_local(place):
        return
    run = RunFolder(split_step(place)[0])
    reports = run.metrics, run.validations, run.skipped, run.curves, run.kernels, run.tensorboard
    names = {*tokenizer_files, native.DESCRIPTION, *HUGGINGFACE_CONFIGS, "generation_config.json"}
    names |= {entry.name for entry in (*reports, run.checkpoints, run.tokens)}
    is_among = _is_among_local if files.is_local(path) else _is_among_objects
    if is_among(str(files.absolute(path)), str(run.path), names):
        raise InputError(f"{path} is a file of the model: write to another file")


def _is_among_local(output: str, folder: str, names: set[str]) -> bool:
    """Whether the output is one of those entries of the folder, or inside one, under any name."""
    protected = [*(Path(folder, name) for name in names), *Path(folder).glob(WEIGHT_FILES)]
    existing = [file for file in protected if file.exists()]
    output_and_parents = [place for place in (Path(output), *Path(output).parents) if place.exists()]
    return any(place.samefile(file) for file in existing for place in output_and_parents)


def _is_among_objects(output: str, folder: str, names: set[str]) -> bool:
    """The same in a bucket, where an object has only one name."""
    if not output.startswith(f"{folder}/"):
        return False
    inside = output.removeprefix(f"{folder}/")
    entry = inside.partition("/")[0]
    return inside in names or entry in names or fnmatch.fnmatchcase(entry, WEIGHT_FILES)
