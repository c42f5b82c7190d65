"""A model's attention weights, with a readable label for each token."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jaxtyping import Float, PyTree

from transformer_jax.engine.planning import bucket
from transformer_jax.errors import InputError
from transformer_jax.inference.checks import OVERFLOW, checked_text, require_finite
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.inference.search import Search
from transformer_jax.inference.shapes import padded
from transformer_jax.tasks import Prompt, Task, Translation
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.weights.padding import unpadded

BROKEN = "\ufffd"  # what a part of a character decodes to
LONGEST_RUN = 12  # the most tokens in a row that can each end within a character
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")  # how SentencePiece names one


class AttentionMap(NamedTuple):
    """The weights of one attention sublayer in every layer, and a label for each query and key."""

    weights: Float[np.ndarray, "layers heads queries keys"]
    queries: list[str]
    keys: list[str]


def framed(task: Task, text: str, prefixes: Prefixes) -> Prompt:
    """A caller's text as the model reads it. A translator takes it unsplit."""

    def where(_: int) -> str:
        return "the text"

    source = text = checked_text(text, where(0))
    if task.translates:
        source = task.clean(text).strip()
        prefixes.check(source, where(0))
        source = prefixes.before(source)
    [prompt] = task.prompts([source], where)
    task.warn_unknown([text], where)
    return prompt


def attention(model: DeviceModel, task: Task, search: Search, prompt: Prompt) -> dict[str, AttentionMap]:
    """The attention while the model reads a prompt, and for a translator while it translates that."""
    if not isinstance(task, Translation):
        return attention_maps(task, model.module, model.variables, prompt)
    [translation] = search.run(model, task, [prompt])
    if translation.finish_reason == "numerical_failure":
        raise InputError(OVERFLOW)
    return attention_maps(task, model.module, model.variables, prompt, translation.tokens)


def attention_maps(
    task: Task, module: nn.Module, variables: PyTree, prompt: Prompt, output: list[int] | None = None
) -> dict[str, AttentionMap]:
    """The attention of each stack while it reads `prompt`, and while a translator's decoder writes `output`.

    That decoder's queries are named by the token that they predict.
    """
    if not prompt.tokens or output == []:
        raise InputError("there is no text to attend to")
    sequences = [prompt.tokens]
    prompt_labels = token_labels(task.tokenizer, prompt.tokens)
    decoder_queries = decoder_keys = prompt_labels
    if output is not None:
        assert prompt.start_token is not None
        sequences.append([prompt.start_token, *output[:-1]])
        decoder_queries = token_labels(task.tokenizer, output)
        decoder_keys = ["<start>", *decoder_queries[:-1]]

    recorded = traverse_util.flatten_dict(_intermediates(module, variables, _inputs(task, sequences)))
    maps = {}
    for name, stack, sublayer, queries, keys in (
        ("encoder", "encoder", "attention", prompt_labels, prompt_labels),
        ("decoder", "decoder", "attention", decoder_queries, decoder_keys),
        ("cross", "decoder", "cross_attention", decoder_queries, prompt_labels),
    ):
        for path, sown in recorded.items():
            if path[-4:] == (stack, "layers", sublayer, "weights"):  # a user's module may hold one of ours
                weights = np.asarray(sown[0])[:, 0, :, : len(queries), : len(keys)]
                require_finite(weights)
                maps[name] = AttentionMap(weights, queries, keys)
    if not maps:
        raise InputError(f"{type(module).__name__} records no attention weights: only this package's attention does")
    return maps


def _inputs(task: Task, sequences: Sequence[list[int]]) -> dict[str, np.ndarray]:
    """A batch of one row."""
    length = bucket(max(map(len, sequences)), task.max_length)
    tokens = [padded([ids], 1, length)[0] for ids in sequences]
    segment_ids = [(np.arange(length)[None] < len(ids)).astype(np.int32) for ids in sequences]
    return task.inputs(tokens, segment_ids)


@functools.partial(jax.jit, static_argnums=0)
def _intermediates(module: nn.Module, variables: PyTree, inputs: dict[str, Any]) -> Any:
    _, state = module.apply(unpadded(variables), **inputs, mutable="intermediates")
    return state.get("intermediates", {})


def token_labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """The tokens' names, with text in place of bytes. Three that spell 茶 together are `茶 1/3` to `茶 3/3`."""
    labels = tokenizer.pieces(ids)
    next_character = 0
    for start, text in enumerate(tokenizer.decode([[token] for token in ids])):
        if BROKEN not in text and BYTE_TOKEN.fullmatch(labels[start]):
            labels[start] = text or labels[start]
        elif BROKEN in text and start >= next_character:
            runs = tokenizer.decode([ids[start : start + size] for size in range(1, LONGEST_RUN + 1)])
            size = next((size for size, run in enumerate(runs, 1) if BROKEN not in run), 0)
            labels[start : start + size] = [f"{runs[size - 1].strip()} {part + 1}/{size}" for part in range(size)]
            next_character = start + size
    return labels
