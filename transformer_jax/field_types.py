"""The types of settings, and frozen dataclasses whose fields pydantic checks against them."""

import dataclasses
import functools
import sys
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

# Settings end up in 32-bit arrays.
MAX_INT = 2**31 - 1
MAX_FLOAT = 3e38
MIN_FLOAT = 2e-38  # devices take anything nearer to zero for zero


def _cap_huge_int(value: Any) -> Any:
    """Lets an int that overflows a float be refused for its size, and not for its type."""
    return min(value, sys.float_info.max) if type(value) is int else value


_Finite = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_cap_huge_int)]

# A description completes the message "NAME must be ...".
Count = Annotated[int, Field(ge=1, description="a whole number from 1")]
Natural = Annotated[int, Field(ge=0, description="a whole number from 0")]
Length = Annotated[int, Field(ge=4, description="a whole number from 4")]
Seed = Annotated[int, Field(ge=0, lt=2**32, description="a whole number from 0 to 2**32 - 1")]
Positive = Annotated[_Finite, Field(gt=0, description="a number above 0")]
NonNegative = Annotated[_Finite, Field(ge=0, description="a number from 0")]
Rate = Annotated[float, Field(ge=0, lt=1, description="a number from 0 to below 1")]
Share = Annotated[float, Field(gt=0, le=1, description="a number above 0, up to 1")]

_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", types.NoneType: "none"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A frozen dataclass that raises ValueError for a field of the wrong type, and stores numbers as int or float.

    It is a standard dataclass, not a pydantic model, so that it is hashable, works with `dataclasses.replace`, and
    can be a static argument of `jax.jit` or an attribute of a Linen module. A subclass may add fields of any type.
    """

    def __post_init__(self) -> None:
        cls: type = type(self)
        for name, field_type in _field_types(cls).items():
            given = getattr(self, name)
            try:
                value = _validate(field_type, given)
            except ValidationError:
                raise ValueError(f"{name} must be {describe(field_type)}, not {given!r}") from None
            if field_type is not Seed:  # it is unsigned, and has its own bound
                _check_fits_32_bits(name, value)
            object.__setattr__(self, name, value)


def accepts(field_type: Any, value: Any) -> bool:
    """Returns whether a field of that type may hold `value`."""
    try:
        _validate(field_type, value)
    except ValidationError:
        return False
    return True


def in_one_form(field_type: Any, value: Any) -> Any:
    """Returns a list of names, which may be written in several ways, as the tuple that a field holds it in."""
    if accepts(field_type, value) and isinstance(held := _validate(field_type, value), tuple):
        return held
    return value


def describe(field_type: Any) -> str:
    """Returns a type in words, such as "a whole number from 1 or none"."""
    origin = get_origin(field_type)
    arguments = get_args(field_type)
    if origin in (Union, types.UnionType):
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is Annotated:
        descriptions = [item.description for item in arguments if isinstance(item, FieldInfo) and item.description]
        return descriptions[-1] if descriptions else str(field_type)
    return _DESCRIPTIONS.get(field_type, str(field_type))


def _validate(field_type: Any, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    return _adapter(field_type).validate_python((value,))[0]


@functools.cache
def _adapter(field_type: Any) -> TypeAdapter:
    # Strict: True is not a number, 2.0 is not a whole number, and "2" is text.
    # The type is wrapped in a tuple because pydantic takes no config for a bare dataclass.
    return TypeAdapter(tuple[field_type], config=ConfigDict(strict=True, arbitrary_types_allowed=True))


@functools.cache
def _field_types(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _check_fits_32_bits(name: str, value: Any) -> None:
    if type(value) is float and (abs(value) > MAX_FLOAT or 0 < abs(value) < MIN_FLOAT):
        raise ValueError(f"{name} must lie between {MIN_FLOAT} and {MAX_FLOAT}, not at {value}")
    if type(value) is int and abs(value) > MAX_INT:
        raise ValueError(f"{name} must be at most {MAX_INT:,}, not {value:,}")
