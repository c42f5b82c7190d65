"""The files with which sentence-transformers says how an encoder makes one vector of a text.

`modules.json` lists the steps: the encoder, a pooling, and perhaps a normalisation. Each has a file of settings. The
files travel with the tokenizer, in `Conventions.sentence_files`, so that every run and export has them.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.field_types import Count, Length, accepts, describe
from transformer_jax.reading import read_bytes
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.pretrained import SETTINGS

Files = dict[str, Any]  # the parsed content of each file, by its path in the folder

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
ENCODER_SETTINGS = "sentence_*_config.json"  # "bert" today, and the family's name in older folders
PATTERNS = (MODULES, MODEL_SETTINGS, ENCODER_SETTINGS, "*_Pooling/config.json", "*_Normalize/config.json")

_STEPS = ["Transformer", "Pooling", "Normalize"]  # a folder may stop after any of them
_POOLING_SWITCHES = {  # how older folders name each mode, in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The only value of each other setting of the encoder that we implement. A setting that is not listed must be empty.
_USUAL_ENCODER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_USUAL_NORMALIZE = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


class SentenceSettings(NamedTuple):
    """How a text becomes a vector. The defaults are those of sentence-transformers for a folder without its files."""

    pooling: tuple[str, ...] = ("mean",)  # with several, their vectors are joined
    normalize: bool = False
    max_length: int | None = None  # in tokens, with the start and the end token
    lower_case: bool = False
    prompt: str = ""  # goes before every text
    dimensions: int | None = None  # only this many are kept


def read(folder: epath.Path) -> Files:
    """The files that a folder has. What we do not implement is refused by name."""
    if not (folder / MODULES).exists():
        return {}
    files = {}
    for path in sorted(path for pattern in PATTERNS for path in folder.glob(pattern)):
        try:
            files[path.relative_to(folder).as_posix()] = json.loads(read_bytes(path))
        except (UnicodeDecodeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
    _settings(files, str(folder))
    return files


def write(files: Files, folder: epath.Path) -> None:
    for name, content in files.items():
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise InputError(f"the model's sentence-transformers files are damaged: {name} is outside its folder")
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def has_pooling(files: Files) -> bool:
    return len(files.get(MODULES, ())) > 1


def settings_of(tokenizer: Tokenizer) -> SentenceSettings:
    """The settings that came with a model's tokenizer. If they state no length limit, the tokenizer's own holds."""
    files = tokenizer.conventions.sentence_files if tokenizer.conventions else {}
    settings = _settings(files, "the model") if files else SentenceSettings()
    if settings.max_length is None:
        stated = json.loads(tokenizer.files().get(SETTINGS, "{}")).get("model_max_length")
        return settings._replace(max_length=stated if accepts(Length, stated) else None)
    return settings


def _settings(files: Files, place: str) -> SentenceSettings:
    try:
        return _parse(files)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{place}: its sentence-transformers files are damaged: {error!r}") from None


def _parse(files: Files) -> SentenceSettings:
    paths = _step_paths(files[MODULES])
    if not has_pooling(files):  # a cross-encoder, whose head is in config.json
        return SentenceSettings()

    encoder_file = next((name for name in files if Path(name).match(ENCODER_SETTINGS)), ENCODER_SETTINGS)
    encoder = dict(files.get(encoder_file, {}))
    max_length = _take(encoder, "max_seq_length", Length)
    lower_case = _take(encoder, "do_lower_case", bool)
    encoder.pop("unpad_inputs", None)  # it changes only the speed
    _refuse_unusual(encoder, _USUAL_ENCODER, encoder_file)

    if "Normalize" in paths:
        _refuse_unusual(files.get(paths["Normalize"], {}), _USUAL_NORMALIZE, paths["Normalize"])
    if paths["Pooling"] not in files:
        raise ValueError(f"{MODULES} needs {paths['Pooling']}, which is missing or in no folder named *_Pooling")
    pooling = files[paths["Pooling"]]

    model = dict(files.get(MODEL_SETTINGS, {}))
    prompt_name = _take(model, "default_prompt_name", str)
    prompt = _take(model["prompts"].copy(), prompt_name, str) if prompt_name else None
    if prompt and not pooling.get("include_prompt", True):
        raise ValueError(f"{paths['Pooling']}: include_prompt=false is not supported with a default prompt")

    return SentenceSettings(
        pooling=_pooling_modes(pooling, paths["Pooling"]),
        normalize="Normalize" in paths,
        max_length=max_length,
        lower_case=bool(lower_case),
        prompt=prompt or "",
        dimensions=_take(model, "truncate_dim", Count),
    )


def _step_paths(modules: list[dict[str, str]]) -> dict[str, str]:
    """The file of settings of each step, by the name of its class."""
    paths = {}
    for index, module in enumerate(modules):
        package, _, name = module["type"].rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or [name] != _STEPS[index : index + 1]:
            raise ValueError(
                f"{MODULES}: the module {module['type']} is not supported, only {', '.join(_STEPS)}, in this order"
            )
        if name == "Transformer" and module["path"]:
            raise ValueError(f"{MODULES}: an encoder in the subfolder {module['path']} is not supported")
        paths[name] = f"{module['path']}/config.json"
    return paths


def _pooling_modes(pooling: dict[str, Any], path: str) -> tuple[str, ...]:
    switched_on = [mode for key, mode in _POOLING_SWITCHES.items() if pooling.get(key)]
    stated = pooling.get("pooling_mode") or switched_on or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    for mode in modes:
        if mode not in _POOLING_SWITCHES.values():
            raise ValueError(f"{path}: the pooling_mode {mode!r} is not supported")
    return modes


def _take(settings: dict[str, Any], key: str, setting_type: Any) -> Any:
    """Removes a setting and returns its value, which is None if it is absent."""
    value = settings.pop(key, None)
    if value is not None and not accepts(setting_type, value):
        raise ValueError(f"{key} must be {describe(setting_type)}, not {json.dumps(value)}")
    return value


def _refuse_unusual(settings: dict[str, Any], usual: dict[str, Any], path: str) -> None:
    for key, value in settings.items():
        if value and value != usual.get(key):
            raise ValueError(f"{path}: {key}={json.dumps(value)} is not supported")
