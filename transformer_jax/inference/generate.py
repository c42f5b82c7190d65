"""Continuing prompts: one fused prefill, then a cached loop on the device."""

import collections
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, PyTree

from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.decoding import sampling
from transformer_jax.decoding.sampling import Sampling, State
from transformer_jax.errors import InputError
from transformer_jax.inference.shapes import Where, bucket, encode_within, padded
from transformer_jax.models import DecoderOnly, ModelConfig

DEFAULT_TOKENS = 128
BATCH_SLOTS = {"cpu": 2**13, "accelerator": 2**16}  # rows x cache slots


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _prefill(
    config: ModelConfig, known: int, end_id: int, steps: int, variables: PyTree, tokens: Array, lengths: Array
) -> State:
    logits, cache = DecoderOnly(config).apply(variables, tokens, lengths, steps, method="prefill")
    return sampling.start(logits[:, :known], cache, steps, end_id)._replace(done=lengths == 0)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _advance(
    config: ModelConfig,
    end_id: int,
    variables: PyTree,
    state: State,
    seeds: Array,
    how: Sampling,
    limits: Array,
    until: Array,
) -> State:
    def step(tokens: Array, cache: PyTree) -> tuple[Array, PyTree]:
        logits, cache = DecoderOnly(config).apply(variables, tokens, cache, method="step")
        return logits[..., : state.logits.shape[-1]], cache  # the table may have rows that no token uses

    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    return sampling.advance(step, state, keys, how, end_id, limits, until)


def _row_seeds(prompts: Sequence[str], seed: int, repeats: collections.Counter[int]) -> np.ndarray:
    """From the prompt, not its place, so that its neighbours change nothing. A repeated prompt gets a new draw."""
    seeds = []
    for digest in (zlib.crc32(prompt.encode()) for prompt in prompts):
        seeds.append((seed, (digest + repeats[digest]) % 2**32))
        repeats[digest] += 1
    return np.array(seeds, np.uint32)


def generate(
    config: ModelConfig,
    variables: PyTree,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    max_tokens: int | None,
    how: Sampling,
    seed: int,
    where: Where,
    repeats: collections.Counter[int],
    every: int | None = None,
) -> Iterator[tuple[int, str]]:
    """Yields each prompt's index and continuation: once, or as it grows by `every` tokens."""
    how, end = how.checked(), tokenizer.end_id
    if max_tokens is not None and not 1 <= max_tokens < config.max_length:
        raise InputError(f"max_tokens must be from 1 to {config.max_length - 1} for this model, not {max_tokens}")
    if not 0 <= seed < 2**32:
        raise InputError(f"the seed must be from 0 to 2**32 - 1, not {seed}")
    room = config.max_length - tokenizer.prompts_need_start - (max_tokens or 1)
    beside = f" (with {max_tokens} new tokens to come)" if max_tokens else ""
    encoded = encode_within(tokenizer, prompts, room, lambda index: where(index) + beside)
    encoded = list(map(tokenizer.as_prompt, encoded))
    seeds, wanted = _row_seeds(prompts, seed, repeats), max_tokens or DEFAULT_TOKENS
    steps = bucket(wanted, config.max_length)

    def width_of(index: int) -> int:
        return bucket(len(encoded[index]), config.max_length)

    for width, same_width in itertools.groupby(sorted(range(len(prompts)), key=width_of), key=width_of):
        indices = list(same_width)
        most = max(1, BATCH_SLOTS["cpu" if jax.default_backend() == "cpu" else "accelerator"] // (width + steps))
        rows = min(1 << (len(indices) - 1).bit_length(), 1 << (most.bit_length() - 1))
        for group in (indices[i : i + rows] for i in range(0, len(indices), rows)):
            tokens, lengths = padded([encoded[index] for index in group], rows, width)
            limits = np.minimum(wanted, config.max_length - lengths).astype(np.int32)
            state = _prefill(config, tokenizer.vocab_size, end, steps, variables, tokens, lengths)
            row_seeds = np.resize(seeds[group], (rows, 2))
            for until in itertools.count(every or wanted, every or wanted):
                state = _advance(config, end, variables, state, row_seeds, how, limits, np.int32(until))
                new, counts, done = jax.device_get((state.tokens, state.lengths, state.done))
                for row, index in enumerate(group):
                    yield index, _continuation(tokenizer, encoded[index], new[row, : counts[row]].tolist())
                if done.all():
                    break


def _continuation(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Decoded after the prompt, since some tokenizers drop the space that starts a text."""
    before, whole = tokenizer.decode([prompt, prompt + new])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode([new])[0]
