"""A config before it is merged and checked, which still knows where each value came from."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from transformer_jax.config.schema import LIMITS, SECTIONS, SETTING_TYPES, Config
from transformer_jax.errors import InputError

Values = Mapping[str, Any]  # by full name, such as "train.steps"


@dataclasses.dataclass(frozen=True)
class ConfigDraft:
    """Settings from three origins, each of which overrides the one before. The user chose only the last two.

    They are kept apart so that a stored run or a pretrained model can replace the defaults, but none of the user's
    choices, and so that only those choices are refused when they would have no effect.
    """

    defaults: Values  # the package's, or a built-in recipe's
    from_file: Values  # assigned in a config file, or to a ConfigDict in the user's program
    from_command: Values  # `--config.NAME=VALUE`
    recipe: str = ""  # the built-in recipe that `defaults` came from
    config_given: bool = True  # false where a command falls back on its default recipe

    @property
    def chosen(self) -> dict[str, Any]:
        return {**self.from_file, **self.from_command}

    @property
    def values(self) -> dict[str, Any]:
        return {**self.defaults, **self.chosen}

    def inheriting(self, values: Values) -> "ConfigDraft":
        """Returns a draft with `values`, such as a stored run's, wherever the user has chosen nothing."""
        return dataclasses.replace(self, defaults={**self.defaults, **values})

    def without(self, keys: Collection[str]) -> "ConfigDraft":
        """Returns the draft as it would be if the user had not chosen `keys`."""
        return dataclasses.replace(
            self,
            from_file={key: value for key, value in self.from_file.items() if key not in keys},
            from_command={key: value for key, value in self.from_command.items() if key not in keys},
        )

    def config(self) -> Config:
        """Merges and checks all the settings."""
        config = Config(**{name: self.section(name) for name in SECTIONS})
        for key, value in self.chosen.items():
            if key in LIMITS and value is not None and value > LIMITS[key]:
                raise InputError(f"{key} must be at most {LIMITS[key]:,}, not {value:,}")
        return config

    def section(self, name: str) -> Any:
        """Merges and checks one section, such as "train"."""
        prefix = f"{name}."
        fields = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        try:
            return SECTIONS[name](**fields)
        except ValueError as error:
            first_word = str(error).split()[0]
            if prefix + first_word in SETTING_TYPES:
                raise InputError(f"{prefix}{error}") from None
            raise InputError(f"{name}: {error}") from None


def with_values(config: Config, values: Values) -> Config:
    """Returns the config with other values for some settings."""
    for key, value in values.items():
        section, name = key.split(".")
        changed = dataclasses.replace(getattr(config, section), **{name: value})
        config = dataclasses.replace(config, **{section: changed})
    return config


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the values of a `Config`, one of its sections or a nested mapping, by full name."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = dataclasses.asdict(tree)
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if hasattr(value, "items") or dataclasses.is_dataclass(value):  # a ConfigDict is not a Mapping
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
