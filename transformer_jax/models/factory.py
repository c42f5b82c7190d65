"""From a `ModelConfig` to one of our models, and to its parameters."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jaxtyping import PRNGKeyArray, PyTree

from transformer_jax.errors import InputError
from transformer_jax.layers.block import Block
from transformer_jax.layers.hashable import hashable
from transformer_jax.models import interface
from transformer_jax.models.model_config import ModelConfig
from transformer_jax.models.transformer import DecoderOnly, EncoderDecoder, EncoderOnly, Transformer

ModuleFactory = Callable[[ModelConfig], nn.Module]

MODELS: dict[str, type[Transformer]] = {
    "encoder-decoder": EncoderDecoder,
    "decoder": DecoderOnly,
    "encoder": EncoderOnly,
}


def build(config: ModelConfig) -> Transformer:
    """Our model of the config's kind."""
    return MODELS[config.kind](config)


def build_with(module: ModuleFactory | None, config: ModelConfig) -> nn.Module:
    """`module(config)`, checked and fit to be a static argument of `jit`. Without a `module`, it is our model."""
    if module is None:
        return build(config)
    if isinstance(module, nn.Module) or not callable(module):
        raise InputError(
            f"module must be a class or a function that takes the model's config, not a {type(module).__name__} "
            "object: give `module=MyModel`, or `module=lambda config: MyModel(...)`"
        )
    built = module(config)
    if not isinstance(built, nn.Module):
        raise InputError(f"module(config) must return a Flax Linen module, not a {type(built).__name__}")
    return hashable(built)


def is_builtin(module: nn.Module) -> bool:
    """Whether a module is one of our three models, with no part replaced."""
    return type(module) in MODELS.values() and module.block is Block


def initial_params(config: ModelConfig, key: PRNGKeyArray, module: ModuleFactory = build) -> PyTree:
    """Random parameters for our model of the config's kind, or for another `module`."""
    without_kernels = module(dataclasses.replace(config, attention="xla"))
    inputs = interface.example_inputs(len(config.stacks))
    if not interface.takes(without_kernels, **inputs, dropout_seeds=None):
        expected = f"__call__(self, {', '.join(inputs)}, dropout_seeds=None)"
        raise InputError(f"{type(without_kernels).__name__} must have {expected}, with just these names")
    return interface.initial_params(without_kernels, key, inputs)


def param_shapes(config: ModelConfig, module: ModuleFactory = build) -> PyTree:
    """The shapes and types of `initial_params`, which cost no memory."""
    params = jax.eval_shape(lambda: initial_params(config, jax.random.key(0), module))
    for path, array in traverse_util.flatten_dict(params, sep="/").items():
        if getattr(array, "dtype", None) != jnp.float32:
            raise InputError(f"the parameter {path} must be a float32 array, whatever type the module computes in")
    return params
