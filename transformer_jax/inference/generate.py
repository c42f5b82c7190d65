"""Continuing prompts: a fused prefill, then a cached loop on the device."""

import collections
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from transformer_jax import sharding
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.decoding import sampling
from transformer_jax.decoding.sampling import Sampling, State
from transformer_jax.errors import InputError
from transformer_jax.inference.pool import Pool, Queue, shape_for
from transformer_jax.inference.shapes import Where, bucket, encode_within, padded
from transformer_jax.models import DecoderOnly, ModelConfig

DEFAULT_TOKENS = 128


@dataclasses.dataclass(frozen=True)
class _Prompts(Pool):
    end_id: int
    vocabulary: int  # the table may have rows that no token uses

    def start(self, variables: PyTree, *inputs: Array) -> State:
        tokens, lengths, limits = inputs
        logits, cache = DecoderOnly(self.config).apply(variables, tokens, lengths, self.steps, method="prefill")
        return sampling.start(logits[:, : self.vocabulary], cache, self.steps, self.end_id, limits)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(
    pool: _Prompts, variables: PyTree, state: State, until_done: Array, seeds: Array, how: Sampling, draws: Array
) -> tuple[State, Any]:
    def step(tokens: Array, cache: PyTree) -> tuple[Array, PyTree]:
        logits, cache = DecoderOnly(pool.config).apply(variables, tokens, cache, method="step")
        return logits[..., : pool.vocabulary], cache

    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    state = sampling.advance(step, state, keys, how, pool.end_id, until_done, draws)
    return sharding.constrain_decoding(state), sharding.replicate((state.done, state.tokens, state.lengths))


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

    def inputs(pool: Pool, indices: list[int]) -> tuple[np.ndarray, ...]:
        tokens, lengths = padded([encoded[index] for index in indices], len(indices), pool.width)
        return tokens, lengths, np.minimum(wanted, config.max_length - lengths)

    for width, same_width in itertools.groupby(sorted(range(len(prompts)), key=width_of), key=width_of):
        queue, state = Queue(list(same_width), inputs), None
        pool = _Prompts(config, *shape_for(config, len(queue.waiting), 1, width, steps), end, tokenizer.vocab_size)
        while queue.waiting or queue.working:
            filled = queue.fill(pool, variables, state)
            row_seeds = seeds[[queue.working.get(row, 0) for row in range(pool.rows)]]
            state, results = _advance(pool, variables, *filled, row_seeds, how, np.int32(every or wanted))
            done, tokens, lengths = jax.device_get(results)
            for row, index in [*queue.release(done), *(queue.working.items() if every else ())]:
                yield index, _continuation(tokenizer, encoded[index], tokens[row, : lengths[row]].tolist())


def _continuation(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Decoded after the prompt, since some tokenizers drop the space that starts a text."""
    before, whole = tokenizer.decode([prompt, prompt + new])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode([new])[0]
