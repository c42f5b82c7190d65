"""A ConfigDict that knows which of its values a config file assigned, and which came with a recipe."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict


class TrackedConfig(ConfigDict):
    """A whole config, or one section of it, with the keys that were assigned to it in `assigned`.

    Assigning the value that a key already has counts too. The two attributes are set through `__dict__`, because a
    ConfigDict turns any other attribute into a setting.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.__dict__.update(assigned=set(), recipe_name="")
        super().__init__(*arguments, **options)

    @classmethod
    def of(cls, sections: Mapping[str, Mapping[str, Any]], recipe_name: str) -> "TrackedConfig":
        """Returns a config with these values, none of which counts as assigned."""
        config = cls(type_safe=False)
        for name, values in sections.items():
            config[name] = cls(values, type_safe=False)
            config[name].assigned.clear()
        config.assigned.clear()
        config.__dict__["recipe_name"] = recipe_name
        return config

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.assigned.add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores `assigned` in a copy, which ConfigDict fills by assignments that are not the user's."""
        super().__setstate__(state)
        self.__dict__.update(assigned=set(state["assigned"]), recipe_name=state["recipe_name"])
