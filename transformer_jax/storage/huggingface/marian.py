"""Where Marian differs from the paper's model by more than names: the order of the width, and a `<pad>` row."""

import dataclasses

import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.models import ModelConfig
from transformer_jax.models.model_config import ZERO_VECTOR

PAD_LOGIT = -1e4  # keeps an added <pad> out of the softmax, and fits in float16


def exported_config(config: ModelConfig) -> ModelConfig:
    """Marian always has an output bias, and it starts from a zero vector by way of a last row of zeros."""
    config = dataclasses.replace(config, output_bias=True)
    if config.start_token != ZERO_VECTOR:
        return config
    return dataclasses.replace(config, vocab_size=config.vocab_size + 1, start_token=config.vocab_size)


def exported_params(config: ModelConfig, params: PyTree) -> PyTree:
    tokens = params["embedding"]["tokens"]
    bias = params["head"]["bias"] if config.output_bias else np.zeros(len(tokens), np.float32)
    if config.start_token == ZERO_VECTOR:
        tokens, bias = np.pad(tokens, ((0, 1), (0, 0))), np.pad(bias, (0, 1), constant_values=PAD_LOGIT)
    return _permute(params | {"embedding": {"tokens": tokens}, "head": {"bias": bias}}, _sines_first(config.width))


def imported_params(config: ModelConfig, params: PyTree) -> PyTree:
    return _permute(params, np.argsort(_sines_first(config.width)))


def without_added_pad(config: ModelConfig, params: PyTree) -> tuple[ModelConfig, PyTree]:
    """A `<pad>` row stays unless export added it, since elsewhere it is part of the softmax."""
    tokens, bias = params["embedding"]["tokens"], params["head"]["bias"]
    if config.start_token != len(tokens) - 1 or bias[-1] != PAD_LOGIT or tokens[-1].any():
        return config, params
    params["embedding"]["tokens"], params["head"]["bias"] = tokens[:-1], bias[:-1]
    if not bias[:-1].any():
        del params["head"]
    rows, biased = len(tokens) - 1, "head" in params
    return dataclasses.replace(config, vocab_size=rows, start_token=ZERO_VECTOR, output_bias=biased), params


def _sines_first(width: int) -> np.ndarray:
    """The paper interleaves sines and cosines. Marian has all the sines, then all the cosines."""
    return np.r_[0:width:2, 1:width:2]


def _permute(params: PyTree, order: np.ndarray) -> PyTree:
    """Reorders the residual stream in everything that reads or writes it, which leaves the logits as they were."""

    def permute(path: tuple, array: np.ndarray) -> np.ndarray:
        module, leaf = path[-2:]
        if module in ("query", "key", "value", "up"):
            return array.take(order, axis=-2) if leaf == "kernel" else array
        return array if module == "head" else array.take(order, axis=-1)

    return traverse_util.path_aware_map(permute, params)
