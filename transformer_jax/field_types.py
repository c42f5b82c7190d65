"""Frozen dataclasses whose fields are checked against their annotations."""

import dataclasses
import math
import numbers
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

# Settings end up in 32-bit arrays.
MAX_INT = 2**31 - 1
MAX_FLOAT = 3e38
MIN_FLOAT = 2e-38  # devices take anything nearer to zero for zero

Count = Annotated[int, "a whole number from 1", lambda x: x >= 1]
Natural = Annotated[int, "a whole number from 0", lambda x: x >= 0]
Length = Annotated[int, "a whole number from 4", lambda x: x >= 4]
Seed = Annotated[int, "a whole number from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32]
Positive = Annotated[float, "a number above 0", lambda x: 0 < x < math.inf]
NonNegative = Annotated[float, "a number from 0", lambda x: 0 <= x < math.inf]
Rate = Annotated[float, "a number from 0 to below 1", lambda x: 0 <= x < 1]
Share = Annotated[float, "a number above 0, up to 1", lambda x: 0 < x <= 1]

_PLAIN = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
    types.NoneType: (types.NoneType, "none"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not accepts(field.type, value):
                raise ValueError(f"{field.name} must be {describe(field.type)}, not {value!r}")
            if isinstance(value, numbers.Real) and not isinstance(value, bool):
                object.__setattr__(self, field.name, _in_32_bits(field, value))


def _in_32_bits(field: dataclasses.Field, number: Any) -> int | float:
    """A number of any type, NumPy's included, as the plain int or float that the field declares."""
    if _takes_fractions(field.type):
        if abs(number) > MAX_FLOAT or 0 < abs(number) < MIN_FLOAT:
            raise ValueError(f"{field.name} must lie between {MIN_FLOAT} and {MAX_FLOAT}, not at {number}")
        return float(number)
    if abs(number) > MAX_INT and field.type is not Seed:
        raise ValueError(f"{field.name} must be at most {MAX_INT:,}, not {number:,}")
    return int(number)


def _takes_fractions(kind: Any) -> bool:
    return kind is float or any(map(_takes_fractions, get_args(kind)))


def accepts(kind: Any, value: Any) -> bool:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return any(accepts(arg, value) for arg in args)
    if origin is Annotated:
        return accepts(args[0], value) and args[2](value)
    if origin is Literal:
        return value in args
    return isinstance(value, _PLAIN[kind][0]) and isinstance(value, bool) == (kind is bool)


def describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return " or ".join(map(describe, args))
    if origin is Annotated:
        return args[1]
    return "one of " + ", ".join(args) if origin is Literal else _PLAIN[kind][1]
