"""From a recipe's name or a config file, and overrides, to a `Request` or a checked `Config`."""

import contextlib
import dataclasses
import difflib
import runpy
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformer_jax.config.request import Request, Values, flatten
from transformer_jax.config.schema import DEFAULTS, KINDS, SHAPE, Config
from transformer_jax.errors import InputError, first_line
from transformer_jax.field_types import accepts

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or checkout


def default_config() -> "ConfigDict":
    """The defaults, for a recipe to change."""
    from transformer_jax.config.tracking import TrackedConfig

    return TrackedConfig.of(dataclasses.asdict(Config()), recipe_name="")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.py"))


def recipe(name: str) -> "ConfigDict":
    """What `get_config()` returns in a built-in recipe or in a Python file."""
    from transformer_jax.config.tracking import TrackedConfig

    names = recipe_names()
    path = RECIPES / f"{name}.py" if name in names else Path(name)
    if not path.is_file():
        raise InputError(f"{name} is neither a file nor a built-in config ({', '.join(names)})")
    config = _run(path)
    is_built_in = path.resolve().parent == RECIPES.resolve()
    return TrackedConfig.of(config.to_dict(), path.stem) if is_built_in else config


def load_config(name: str, overrides: Values | None = None) -> Config:
    """A recipe with overrides such as `{"train.steps": 100}`. Text is read as the setting's type."""
    return read_request(name, overrides).config()


def read_request(name: str, overrides: Values | None = None) -> Request:
    """`load_config` before the layers are merged, for a stored run or a pretrained model to come between them."""
    given = recipe(name)
    if not hasattr(given, "items"):
        raise InputError(f"{name}: get_config() must return a ConfigDict, not {type(given).__name__}")
    values = flatten(given)
    _check_keys(values, f"{name}: ")
    _check_keys(overrides or {}, "")
    from_file = {key: values[key] for key in _assigned(given)}
    from_command = {
        key: _parse(value, KINDS[key]) if isinstance(value, str) else value for key, value in (overrides or {}).items()
    }
    for layer in from_file, from_command:
        if "train.epochs" in layer:  # steps from further down would silence it
            layer.setdefault("train.steps", None)
    request = Request(DEFAULTS | values, from_file, from_command, getattr(given, "recipe_name", ""))

    if request.values["train.init_from"] and (shape := [key for key in from_command if key in SHAPE]):
        raise InputError(f"{shape[0]} cannot be set: the model's shape comes from train.init_from")
    if not str(from_file.get("data.train", "tfds:")).startswith("tfds:"):
        request = request.inheriting({"data.val": ""})  # the recipe's would pick the best checkpoint for another task
    if "data.train" in from_command:
        request = _for_another_corpus(request)
    return request


def _run(path: Path) -> Any:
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


def _assigned(config: Mapping[str, Any]) -> list[str]:
    """The settings that a config file chose."""
    keys: list[str] = []
    for name, section in config.items():
        values = flatten(section, f"{name}.")
        if hasattr(section, "assigned"):
            keys += [key for key in values if key.partition(".")[2] in section.assigned]
        elif all(key in values for key in KINDS if key.startswith(f"{name}.")):  # a plain copy of a whole section
            keys += [key for key, value in values.items() if value != DEFAULTS[key]]
        else:
            keys += values
    return keys


def _for_another_corpus(request: Request) -> Request:
    """A config's validation corpus and columns belong to its own training corpus."""
    dropped = [] if isinstance(request.from_file.get("data.val"), float) else ["data.val"]  # a share suits any corpus
    # TFDS lists a dataset's languages in no telling order, so another one keeps the config's direction.
    if not str(request.from_command["data.train"]).startswith("tfds:"):
        dropped.append("data.columns")
    dropped = [key for key in dropped if key not in request.from_command]
    return request.without(dropped).inheriting(dict.fromkeys(dropped, ""))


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
        readings = [number, int(number)] if number.is_integer() else [number]
    return next((value for value in readings if accepts(kind, value)), text)
