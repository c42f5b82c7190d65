"""Reads a built-in recipe, a config file or a ConfigDict, with overrides, into a draft or a checked `Config`."""

import contextlib
import dataclasses
import difflib
import os
import runpy
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from transformer_jax.config import corpus_lists
from transformer_jax.config.draft import ConfigDraft, Values, flatten
from transformer_jax.config.schema import DEFAULTS, SETTING_TYPES, SHAPE, Config, section_keys
from transformer_jax.errors import InputError, first_line
from transformer_jax.field_types import accepts, in_one_form

if TYPE_CHECKING:
    from ml_collections import ConfigDict

# A recipe's name, a config file's path, or the settings themselves, by section.
ConfigSource: TypeAlias = "str | os.PathLike | ConfigDict | Mapping[str, Any]"

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or checkout

LORA_LEARNING_RATE = 5e-4  # in place of a recipe's, which is for training every weight

_WORDS = {"true": True, "false": False, "none": None}


def default_config() -> "ConfigDict":
    """Returns the default settings, for a recipe or a program to change."""
    from transformer_jax.config.tracking import TrackedConfig

    return TrackedConfig.of(dataclasses.asdict(Config()), recipe_name="")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.py"))


def recipe(name: str | os.PathLike) -> "ConfigDict":
    """Returns what `get_config()` gives in a built-in recipe or in a Python file."""
    from transformer_jax.config.tracking import TrackedConfig

    names = recipe_names()
    path = RECIPES / f"{name}.py" if name in names else Path(name)
    if not path.is_file():
        raise InputError(f"{name} is neither a file nor a built-in config ({', '.join(names)})")
    config = _run_file(path)
    is_built_in = path.resolve().parent == RECIPES.resolve()
    return TrackedConfig.of(config.to_dict(), path.stem) if is_built_in else config


def load_config(source: ConfigSource, overrides: Values | None = None) -> Config:
    """Returns checked settings. Overrides look like `{"train.steps": 100}`; text is read as the setting's type."""
    return read_draft(source, overrides).config()


def read_draft(source: ConfigSource, overrides: Values | None = None) -> ConfigDraft:
    """Does the first half of `load_config`, so that a stored run or a pretrained model can replace the defaults.

    A ConfigDict or a nested dict counts as a config file that returns it. It is not changed.
    """
    given, error_prefix = _read_source(source)
    values = flatten(given)
    _check_keys(values, error_prefix)
    overrides = overrides or {}
    _check_keys(overrides)

    from_file = {key: values[key] for key in _assigned_keys(given)}
    from_command = {key: _parse(value, SETTING_TYPES[key]) for key, value in overrides.items()}
    for chosen in (from_file, from_command):
        for key, value in chosen.items():
            chosen[key] = in_one_form(SETTING_TYPES[key], value)
            if key in ("data.train", "data.val") and corpus_lists.is_list(value):
                chosen[key] = _stored_form_of_list(key, value)
        if "train.epochs" in chosen:  # these two override epochs, so an inherited value would silence them
            chosen.setdefault("train.steps", None)
            chosen.setdefault("train.min_steps", 0)
    draft = ConfigDraft(DEFAULTS | values, from_file, from_command, getattr(given, "recipe_name", ""))

    shape_keys = [key for key in from_command if key in SHAPE]
    if shape_keys and draft.values["train.init_from"]:
        raise InputError(f"{shape_keys[0]} cannot be set: the model's shape comes from train.init_from")
    if draft.values["train.lora_rank"]:
        draft = draft.inheriting({"optimizer.learning_rate": LORA_LEARNING_RATE})
    if "data.train" in from_file and not _is_tfds(from_file["data.train"]):
        draft = draft.inheriting({"data.val": ""})  # the recipe's would pick the best checkpoint for another task
    if "data.train" in from_command:
        draft = _for_another_corpus(draft)
    return draft


def _read_source(source: ConfigSource) -> tuple[Any, str]:
    """Returns the nested settings, and what a message about them starts with."""
    if isinstance(source, str | os.PathLike):
        given = recipe(source)
        if not hasattr(given, "items"):
            raise InputError(f"{source}: get_config() must return a ConfigDict, not {type(given).__name__}")
        return given, f"{source}: "
    if not hasattr(source, "items"):
        raise InputError(f"a config is a recipe's name, a file's path or a ConfigDict, not {type(source).__name__}")
    return source, ""


def _run_file(path: Path) -> Any:
    try:
        namespace = runpy.run_path(str(path))
        if "get_config" not in namespace:
            raise InputError(f"{path} defines no get_config()")
        return namespace["get_config"]()
    except InputError:
        raise
    except Exception as error:  # the user's own code
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)  # a SyntaxError has no frame in the file
        raise InputError(f"{path}, line {line}: {type(error).__name__}: {first_line(error)}") from None


def _assigned_keys(config: Mapping[str, Any]) -> list[str]:
    """Returns the settings that the user chose, as opposed to those that came with a recipe."""
    keys: list[str] = []
    for name, section in config.items():
        values = flatten({name: section})
        if hasattr(section, "assigned"):
            keys += [key for key in values if key.removeprefix(f"{name}.") in section.assigned]
        elif values.keys() == set(section_keys(name)):  # an untracked copy of a whole section
            keys += [key for key, value in values.items() if value != DEFAULTS[key]]
        else:
            keys += values
    return keys


def _for_another_corpus(draft: ConfigDraft) -> ConfigDraft:
    """Drops the validation corpus and the columns of a config whose training corpus has been overridden."""
    dropped = []
    if not isinstance(draft.from_file.get("data.val"), float):  # a held-out share suits any corpus
        dropped.append("data.val")
    # TFDS lists a dataset's languages in no telling order, so another one keeps the config's direction.
    train = draft.from_command["data.train"]
    corpora = [entry["corpus"] for entry in train] if isinstance(train, list) else [train]
    if not any(map(_is_tfds, corpora)):
        dropped.append("data.columns")
    dropped = [key for key in dropped if key not in draft.from_command]
    return draft.without(dropped).inheriting(dict.fromkeys(dropped, ""))


def _stored_form_of_list(key: str, value: Any) -> list[dict[str, Any]]:
    """A list of corpora as a run stores it, so that the two can be compared."""
    try:
        return list(map(dataclasses.asdict, corpus_lists.read_list(key.removeprefix("data."), value)))
    except ValueError as error:
        raise InputError(f"data.{error}") from None


def _is_tfds(corpus: Any) -> bool:
    return str(corpus).startswith("tfds:")


def _check_keys(keys: Collection[str], error_prefix: str = "") -> None:
    for key in keys:
        if key not in SETTING_TYPES:
            similar = difflib.get_close_matches(key, SETTING_TYPES, n=1)
            advice = f"; did you mean {similar[0]}?" if similar else ""
            raise InputError(f"{error_prefix}there is no setting {key}{advice}")


def _parse(value: Any, setting_type: Any) -> Any:
    """Reads text as the setting's type. Text that has no such reading stays as it is, for the error to show."""
    if not isinstance(value, str):
        return value
    readings: list[Any] = [_WORDS.get(value.lower(), value)]
    with contextlib.suppress(ValueError):
        number = float(value)
        readings = [number, int(number)] if number.is_integer() else [number]
    for reading in readings:
        if accepts(setting_type, reading):
            return reading
    return value
