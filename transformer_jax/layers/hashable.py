"""Making a user's module fit to be a static argument of `jit`."""

import dataclasses
from typing import Any

from flax import linen as nn
from flax.core import FrozenDict

from transformer_jax.errors import InputError


def hashable(module: nn.Module) -> nn.Module:
    """An unbound copy whose fields hold tuples for lists, and frozen dicts for dicts, as Flax's own binding does."""
    fields = {name: _frozen(value) for name, value in module_fields(module).items()}
    for name, value in fields.items():
        try:
            hash(value)
        except TypeError:
            raise InputError(
                f"{type(module).__name__}.{name} is a {type(value).__name__}, which cannot be hashed. "
                "Make it a tuple, or a function that returns the value"
            ) from None
    return module.copy(parent=None, **fields)


def module_fields(module: nn.Module) -> dict[str, Any]:
    """The fields that a module was built with, without Flax's own `parent` and `name`."""
    names = [field.name for field in dataclasses.fields(module) if field.init]
    return {name: getattr(module, name) for name in names if name not in ("parent", "name")}


def _frozen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, dict):
        return FrozenDict({key: _frozen(item) for key, item in value.items()})
    return hashable(value) if isinstance(value, nn.Module) else value
