"""Looking inside a model: hidden states, filled masks and attention weights."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, PyTree

from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.inference.shapes import bucket, padded
from transformer_jax.models import EncoderOnly, ModelConfig, build

BATCH_TOKENS = 4096


class AttentionMap(NamedTuple):
    weights: Float[np.ndarray, "layers heads queries keys"]
    queries: list[str]
    keys: list[str]


@functools.partial(jax.jit, static_argnums=0)
def _hidden(config: ModelConfig, variables: PyTree, tokens: Array, lengths: Array) -> Any:
    segment_ids = (np.arange(tokens.shape[1]) < lengths[:, None]).astype(np.int32)
    return EncoderOnly(config).apply(variables, tokens, segment_ids, method="hidden")


def hidden_states(config: ModelConfig, variables: PyTree, sequences: Sequence[list[int]]) -> Iterator[np.ndarray]:
    """`[tokens, width]` for each sequence."""
    width = bucket(max(map(len, sequences), default=1), config.max_length)
    rows = 1 if len(sequences) == 1 else max(1, BATCH_TOKENS // width)
    for start in range(0, len(sequences), rows):
        group = sequences[start : start + rows]
        states = np.asarray(_hidden(config, variables, *padded(group, rows, width)), np.float32)
        yield from (row[: len(ids)] for row, ids in zip(states, group, strict=False))


def fill_masks(
    config: ModelConfig, variables: PyTree, tokenizer: Tokenizer, sequences: Sequence[list[int]]
) -> list[str]:
    filled = []
    for ids, states in zip(map(np.array, sequences), hidden_states(config, variables, sequences), strict=True):
        masked = ids == tokenizer.mask_id
        logits = np.array(EncoderOnly(config).apply(variables, states[masked], method="logits"))
        logits[:, list(tokenizer.special_ids)] = -np.inf
        ids[masked] = logits[:, : tokenizer.vocab_size].argmax(-1)
        filled.append(ids.tolist())
    return tokenizer.decode(filled)


def attention_maps(
    config: ModelConfig, variables: PyTree, tokenizer: Tokenizer, *sequences: list[int]
) -> dict[str, AttentionMap]:
    """For one sequence, or a source and its translation. A translator's queries are named by the token they predict."""
    if not all(sequences):
        raise InputError("there is no text to attend to")
    names = [tokenizer.pieces(ids) for ids in sequences]
    inputs, last_keys = list(sequences), names[-1]
    if config.kind == "encoder-decoder":
        inputs[1], last_keys = [config.start_token, *inputs[1][:-1]], ["<start>", *names[1][:-1]]
    run = jax.jit(functools.partial(build(config).apply, method="hidden", mutable="intermediates"))
    recorded = traverse_util.flatten_dict(run(variables, *(np.array([ids]) for ids in inputs))[1]["intermediates"])
    places = {
        "encoder": ("encoder", "attention", names[0], names[0]),
        "decoder": ("decoder", "attention", names[-1], last_keys),
        "cross": ("decoder", "cross_attention", names[-1], names[0]),
    }
    return {
        name: AttentionMap(np.asarray(weights[0])[:, 0], queries, keys)
        for name, (stack, layer, queries, keys) in places.items()
        if (weights := recorded.get((stack, "layers", layer, "weights")))
    }
