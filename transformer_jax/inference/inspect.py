"""A model's attention weights, with a readable label for each token."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, PyTree

from transformer_jax.errors import InputError
from transformer_jax.inference.checks import require_finite
from transformer_jax.inference.shapes import bucket, padded
from transformer_jax.models import ModelConfig, build
from transformer_jax.tokenizers.base import Tokenizer

BROKEN = "\ufffd"  # what a part of a character decodes to
LONGEST_RUN = 12  # of tokens that end within a character


class AttentionMap(NamedTuple):
    weights: Float[np.ndarray, "layers heads queries keys"]
    queries: list[str]
    keys: list[str]


@functools.partial(jax.jit, static_argnums=0)
def _recorded(config: ModelConfig, variables: PyTree, tokens: Sequence[Array], lengths: Sequence[Array]) -> Any:
    segment_ids = [(np.arange(x.shape[1]) < n[:, None]).astype(np.int32) for x, n in zip(tokens, lengths, strict=True)]
    _, state = build(config).apply(variables, *tokens, *segment_ids, method="hidden", mutable="intermediates")
    return state["intermediates"]


def attention_maps(
    config: ModelConfig, variables: PyTree, tokenizer: Tokenizer, *sequences: list[int]
) -> dict[str, AttentionMap]:
    """For one sequence, or a source and its translation. A translator's queries are named by the token they predict."""
    if not all(sequences):
        raise InputError("there is no text to attend to")
    names = [token_labels(tokenizer, ids) for ids in sequences]
    inputs, last_keys = list(sequences), names[-1]
    if config.kind == "encoder-decoder":
        inputs[1], last_keys = [config.start_token, *inputs[1][:-1]], ["<start>", *names[1][:-1]]
    width = bucket(max(map(len, inputs)), config.max_length)
    tokens, lengths = zip(*(padded([ids], 1, width) for ids in inputs), strict=True)
    recorded = traverse_util.flatten_dict(_recorded(config, variables, tokens, lengths))
    places = {
        "encoder": ("encoder", "attention", names[0], names[0]),
        "decoder": ("decoder", "attention", names[-1], last_keys),
        "cross": ("decoder", "cross_attention", names[-1], names[0]),
    }
    maps = {
        name: AttentionMap(np.asarray(weights[0])[:, 0, :, : len(queries), : len(keys)], queries, keys)
        for name, (stack, layer, queries, keys) in places.items()
        if (weights := recorded.get((stack, "layers", layer, "weights")))
    }
    for found in maps.values():
        require_finite(found.weights)
    return maps


def token_labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """The tokens' names, with text in place of bytes. Three that spell 茶 together are `茶 1/3` to `茶 3/3`."""
    labels = tokenizer.pieces(ids)
    next_character = 0
    for start, text in enumerate(tokenizer.decode([[token] for token in ids])):
        if BROKEN not in text and re.fullmatch("<0x[0-9A-F]{2}>", labels[start]):
            labels[start] = text or labels[start]
        elif BROKEN in text and start >= next_character:
            runs = tokenizer.decode([ids[start : start + size] for size in range(1, LONGEST_RUN + 1)])
            size = next((size for size, run in enumerate(runs, 1) if BROKEN not in run), 0)
            labels[start : start + size] = [f"{runs[size - 1].strip()} {part + 1}/{size}" for part in range(size)]
            next_character = start + size
    return labels
