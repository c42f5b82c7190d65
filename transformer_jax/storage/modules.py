"""A user's own module: what a stored model records of it, and whether some weights fit it.

A stored model holds no code. It names its module for messages only, and the user passes the module again to open it.
"""

import dataclasses
import functools
from typing import Any

from flax import linen as nn
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.layers.hashable import module_fields
from transformer_jax.models import ModelConfig, ModuleFactory, build, build_with, is_builtin, param_shapes

Shapes = dict[str, list[int]]  # by path, such as "embedding/tokens"


@dataclasses.dataclass(frozen=True)
class ModuleRecord:
    """What model.json says of a module that is not ours."""

    name: str
    shapes: Shapes


def checked_factory(module: ModuleFactory | None) -> ModuleFactory:
    """The `module` argument of the public functions. It gives one module for each config, so `jit` compiles once."""
    return build if module is None else functools.cache(functools.partial(build_with, module))


def shapes_of(params: PyTree) -> Shapes:
    return {path: list(array.shape) for path, array in traverse_util.flatten_dict(params, sep="/").items()}


def first_mismatch(stored: Shapes, needed: Shapes) -> str | None:
    """One way in which stored weights differ from those that a module needs, in words, or None if they fit."""
    for path in sorted(stored | needed):
        if path not in stored:
            return f"{path} is needed but not stored"
        if path not in needed:
            return f"{path} is stored but not needed"
        if stored[path] != needed[path]:
            return f"{path} is stored as {stored[path]} and needed as {needed[path]}"
    return None


def record_module(module: ModuleFactory, config: ModelConfig) -> ModuleRecord | None:
    """The record of a module, or None if it is just the one that the config describes."""
    built = module(config)
    if is_builtin(built) and type(built) is type(build(config)) and built.config == config:
        return None
    return ModuleRecord(describe(built), shapes_of(param_shapes(config, module)))


def describe(code: Any) -> str:
    """A name for a module, a class or a function, such as "DecoderOnly(block=MyBlock)". It is alike in any process."""
    if isinstance(code, functools.partial):
        name = describe(code.func)
        arguments = code.keywords
    elif isinstance(code, nn.Module):
        name = type(code).__name__
        defaults = {field.name: field.default for field in dataclasses.fields(code)}
        arguments = {key: value for key, value in module_fields(code).items() if value != defaults[key]}
        arguments = {key: value for key, value in arguments.items() if callable(value) or _is_plain(value)}
    else:
        return getattr(code, "__name__", type(code).__name__)
    shown = [
        f"{key}={repr(value) if _is_plain(value) else describe(value)}" for key, value in sorted(arguments.items())
    ]
    return f"{name}({', '.join(shown)})" if shown else name


def _is_plain(value: Any) -> bool:
    """Whether a value's `repr` is alike in any process."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
