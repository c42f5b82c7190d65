"""What a command asks for: settings, each with whether the user chose it or a recipe brought it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from transformer_jax.config.schema import KINDS, LIMITS, SECTIONS, Config
from transformer_jax.errors import InputError

Values = Mapping[str, Any]  # by full name, such as "train.steps"


@dataclasses.dataclass(frozen=True)
class Request:
    """Three layers of settings, each over the one before. Only the last two are the user's own choices."""

    defaults: Values
    from_file: Values
    from_command: Values
    recipe: str = ""  # the built-in one that `defaults` came from
    config_given: bool = True  # false where a command falls back on its default recipe

    @property
    def chosen(self) -> dict[str, Any]:
        return {**self.from_file, **self.from_command}

    @property
    def values(self) -> dict[str, Any]:
        return {**self.defaults, **self.chosen}

    def inheriting(self, values: Values) -> "Request":
        """With `values`, such as a stored run's, wherever the user has chosen nothing."""
        return dataclasses.replace(self, defaults={**self.defaults, **values})

    def without(self, keys: Collection[str]) -> "Request":
        """As if the user had not chosen `keys`."""
        return dataclasses.replace(
            self,
            from_file={key: value for key, value in self.from_file.items() if key not in keys},
            from_command={key: value for key, value in self.from_command.items() if key not in keys},
        )

    def config(self) -> Config:
        """The settings, checked."""
        config = Config(**{name: self.section(name) for name in SECTIONS})
        for key, value in self.chosen.items():
            if key in LIMITS and (value or 0) > LIMITS[key]:
                raise InputError(f"{key} must be at most {LIMITS[key]:,}, not {value:,}")
        return config

    def section(self, name: str) -> Any:
        fields = {key.partition(".")[2]: value for key, value in self.values.items() if key.startswith(f"{name}.")}
        try:
            return SECTIONS[name](**fields)
        except ValueError as error:
            joint = "." if f"{name}.{str(error).split()[0]}" in KINDS else ": "
            raise InputError(f"{name}{joint}{error}") from None


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The values of a `Config`, one of its sections or a nested mapping, by full name."""
    flat: dict[str, Any] = {}
    for key, value in (tree if hasattr(tree, "items") else dataclasses.asdict(tree)).items():
        flat |= flatten(value, f"{prefix}{key}.") if hasattr(value, "items") else {f"{prefix}{key}": value}
    return flat
