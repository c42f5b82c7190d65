"""From a recipe's name or file, and overrides, to a checked `Config`."""

import contextlib
import dataclasses
import difflib
import runpy
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformer_jax.config.schema import Config
from transformer_jax.errors import InputError, first_line
from transformer_jax.layers.config import TRAINING_FIELDS
from transformer_jax.settings import accepts

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or checkout

SECTIONS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)}
KINDS = {f"{name}.{field.name}": field.type for name, cls in SECTIONS.items() for field in dataclasses.fields(cls)}

# A recipe's validation set and columns belong to its own corpus, and its steps would silence a user's epochs.
RESET_BY: dict[str, dict[str, Any]] = {
    "data.train": {"data.val": "", "data.columns": ""},
    "train.epochs": {"train.steps": None},
}


def default_config() -> "ConfigDict":
    """The defaults, for a recipe to change."""
    from ml_collections import ConfigDict

    return ConfigDict(dataclasses.asdict(Config()), type_safe=False)


def recipe(name: str) -> "ConfigDict":
    """What `get_config()` returns in a built-in recipe or in a Python file."""
    names = sorted(path.stem for path in RECIPES.glob("*.py"))
    path = RECIPES / f"{name}.py" if name in names else Path(name)
    if not path.is_file():
        raise InputError(f"{name} is neither a file nor a built-in config ({', '.join(names)})")
    try:
        namespace = runpy.run_path(str(path))
        if "get_config" not in namespace:
            raise InputError(f"{path} defines no get_config()")
        return namespace["get_config"]()
    except InputError:
        raise
    except Exception as error:  # the user's own code
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise InputError(f"{path}, line {line}: {type(error).__name__}: {first_line(error)}") from None


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> Config:
    """A recipe with overrides such as `{"train.steps": 100}`. Text is read as the setting's type."""
    overrides, given = overrides or {}, recipe(name)
    if not hasattr(given, "items"):
        raise InputError(f"{name}: get_config() must return a ConfigDict, not {type(given).__name__}")
    values = _flatten(given)
    _check_keys(values, f"{name}: ")
    _check_keys(overrides, "")
    # TFDS lists a dataset's languages in no telling order, so another one keeps the recipe's direction.
    direction = values.get("data.columns", "") if str(overrides.get("data.train")).startswith("tfds:") else ""
    for key in overrides.keys() & RESET_BY:
        values |= RESET_BY[key] | ({"data.columns": direction} if direction else {})
    values |= {key: _parse(value, KINDS[key]) if isinstance(value, str) else value for key, value in overrides.items()}
    if values.get("train.init_from"):
        for key in overrides:
            if key.startswith("model.") and key.removeprefix("model.") not in TRAINING_FIELDS:
                raise InputError(f"{key} cannot be set: the model's shape comes from train.init_from")

    def section(name: str) -> Any:
        try:
            return SECTIONS[name](**{k.partition(".")[2]: v for k, v in values.items() if k.startswith(f"{name}.")})
        except ValueError as error:
            joint = "." if f"{name}.{str(error).split()[0]}" in KINDS else ": "
            raise InputError(f"{name}{joint}{error}") from None

    return Config(**{name: section(name) for name in SECTIONS})


def _flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if hasattr(value, "items") else {f"{prefix}{key}": value}
    return flat


def _check_keys(keys: Collection[str], where: str) -> None:
    for key in keys:
        if key not in KINDS:
            near = difflib.get_close_matches(key, KINDS, n=1)
            raise InputError(f"{where}there is no setting {key}" + (f"; did you mean {near[0]}?" if near else ""))


def _parse(text: str, kind: Any) -> Any:
    """The first reading of `text` that the setting accepts, or else the text, for the error to show."""
    readings: list[Any] = [{"true": True, "false": False, "none": None}.get(text.lower(), text)]
    with contextlib.suppress(ValueError):
        number = float(text)
        readings += [int(number), number] if number.is_integer() else [number]
    return next((value for value in readings if accepts(kind, value)), text)
