"""adapter_config.json, the settings of a LoRA adapter in the form of the PEFT library."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.reading import read_json
from transformer_jax.storage.huggingface.families.family import Json

# The keys with only some values that we implement, each with its default first.
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base
}
_APPLIED_KEYS = (
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
)
# These matter only in training, or say what the names of the tensors say too. Any other key must be switched off.
_UNUSED_KEYS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("fan_in_fan_out", "ensure_weight_tying", "lora_dropout", "inference_mode", "eva_config", "runtime_config"),
    *("peft_version", "auto_mapping", "megatron_core", "qalora_group_size"),
)


@dataclasses.dataclass(frozen=True)
class PeftConfig:
    """What we apply of an adapter_config.json."""

    base: str  # a name on the Hub, or a path
    revision: str | None
    task_type: str | None
    rank: int
    alpha: float
    is_rank_stabilized: bool = False  # rsLoRA divides alpha by the rank's square root
    # For the modules that differ, by a regex for the end of their names.
    rank_pattern: Mapping[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def base_name(self, is_download: bool) -> str:
        """The base as a MODEL. An adapter that `is_download` cannot mean a local path."""
        is_path = Path(self.base).is_absolute() or self.base.startswith(".") or Path(self.base).is_dir()
        if not self.base or (is_path and not is_download):
            return self.base
        return f"hf:{self.base}@{self.revision}" if self.revision else f"hf:{self.base}"

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.rank)

    def scale_of(self, module: str) -> float:
        """The factor on a module's update."""
        alpha = _first_match(self.alpha_pattern, module, self.alpha)
        rank = self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)

    def as_json(self) -> Json:
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": self.base,
            "revision": self.revision,
            "task_type": self.task_type,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.is_rank_stabilized,
            "rank_pattern": self.rank_pattern,
            "alpha_pattern": self.alpha_pattern,
        }


def read_peft_config(path: epath.Path) -> PeftConfig:
    """Reads the file. A setting that we do not implement, such as DoRA, is refused by name."""
    stored = read_json(path)
    for key, value in stored.items():
        is_known = key in _APPLIED_KEYS or key in _UNUSED_KEYS
        is_supported = value in _ALLOWED_VALUES[key] if key in _ALLOWED_VALUES else is_known or not value
        if not is_supported:
            raise InputError(f"{path}: {key}={json.dumps(value)} is not supported")
    try:
        return PeftConfig(
            base=str(stored.get("base_model_name_or_path") or ""),
            revision=stored.get("revision"),
            task_type=stored.get("task_type"),
            rank=int(stored.get("r", 8)),
            alpha=float(stored.get("lora_alpha", 8)),
            is_rank_stabilized=bool(stored.get("use_rslora")),
            rank_pattern=_read_pattern(stored.get("rank_pattern"), int),
            alpha_pattern=_read_pattern(stored.get("alpha_pattern"), float),
        )
    except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read_pattern(stored: Any, number_type: type) -> dict[str, Any]:
    pattern = {key: number_type(value) for key, value in (stored or {}).items()}
    for key in pattern:
        _regex(key)
    return pattern


def _regex(key: str) -> re.Pattern:
    return re.compile(rf"(.*\.)?({key})$")


def _first_match(pattern: Mapping[str, Any], module: str, default: Any) -> Any:
    return next((value for key, value in pattern.items() if _regex(key).match(module)), default)
