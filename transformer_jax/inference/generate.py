"""Continuing prompts: a fused prefill, then a cached loop on the device."""

import collections
import dataclasses
import functools
import itertools
import numbers
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from transformer_jax.decoding import sampling
from transformer_jax.decoding.constraints import Constraints, right_aligned
from transformer_jax.decoding.sampling import Sampling, State
from transformer_jax.errors import InputError
from transformer_jax.inference.checks import OVERFLOW
from transformer_jax.inference.pool import Pool, Queue, shape_for
from transformer_jax.inference.shapes import Where, bucket, encode_within, padded
from transformer_jax.models import DecoderOnly, ModelConfig
from transformer_jax.parallel import sharding
from transformer_jax.tokenizers import unknown
from transformer_jax.tokenizers.base import Tokenizer

DEFAULT_TOKENS = 128
TRANSFORMERS_TOP_K = 50  # what a model that asks for sampling gets there, unless it names another


@dataclasses.dataclass(frozen=True)
class _Prompts(Pool):
    end_id: int
    other_end_ids: tuple[int, ...]
    suppressed_ids: tuple[int, ...]
    vocabulary: int  # the table may have rows that no token uses
    constraints: Constraints | None

    def allowed(self, logits: Array) -> Array:
        logits = logits[..., : self.vocabulary]
        return logits.at[..., self.suppressed_ids].add(-np.inf) if self.suppressed_ids else logits

    def start(self, variables: PyTree, *inputs: Array) -> State:
        tokens, lengths, limits = inputs
        logits, cache = DecoderOnly(self.config).apply(variables, tokens, lengths, self.steps, method="prefill")
        state = sampling.start(self.allowed(logits), cache, self.steps, self.end_id, limits)
        return state._replace(prompt=right_aligned(tokens, lengths)) if self.constraints else state


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(
    pool: _Prompts, variables: PyTree, state: State, until_done: Array, seeds: Array, how: Sampling, draws: Array
) -> tuple[State, Any]:
    def step(tokens: Array, cache: PyTree) -> tuple[Array, PyTree]:
        logits, cache = DecoderOnly(pool.config).apply(variables, tokens, cache, method="step")
        return pool.allowed(logits), cache

    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    state = sampling.advance(
        step, state, keys, how, pool.end_id, until_done, draws, pool.other_end_ids, pool.constraints
    )
    return sharding.constrain_decoding(state), sharding.replicate(
        (state.done, state.failed, state.tokens, state.lengths)
    )


def _row_seeds(prompts: Sequence[str], seed: int, repeats: collections.Counter[int]) -> np.ndarray:
    """From the prompt, not its place, so that its neighbours change nothing. A repeated prompt gets a new draw."""
    seeds = []
    for digest in (zlib.crc32(prompt.encode()) for prompt in prompts):
        seeds.append((seed, (digest + repeats[digest]) % 2**32))
        repeats[digest] += 1
    return np.array(seeds, np.uint32)


def _with_models_settings(how: Sampling, settings: dict[str, Any]) -> Sampling:
    """The model's own generation settings fill in what the user left open."""
    top_k = settings.get("top_k", TRANSFORMERS_TOP_K if settings.get("do_sample") else None)
    own = Sampling(settings.get("temperature"), top_k, settings.get("top_p"))
    if settings.get("do_sample") is False and all(value is None for value in how):
        return own._replace(temperature=0.0)
    return how.over(own)


def _constraints(settings: dict[str, Any]) -> Constraints | None:
    """None for a model whose settings ask for none."""
    constraints = Constraints(
        repetition_penalty=settings.get("repetition_penalty", 1.0),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
        min_length=settings.get("min_length", 0),
        min_new_tokens=settings.get("min_new_tokens"),
        forced_bos_token_id=settings.get("forced_bos_token_id"),
        begin_suppress_tokens=tuple(settings.get("begin_suppress_tokens", ())),
        bad_words=tuple(tuple(word) for word in settings.get("bad_words_ids", ()) if len(word) > 1),
    )
    return None if constraints == Constraints() else constraints


def _default_tokens(prompt_tokens: int, settings: dict[str, Any]) -> int:
    """The model's `max_length` counts the prompt too."""
    room = settings.get("max_length", 0) - prompt_tokens
    return settings.get("max_new_tokens") or (room if room > 0 else DEFAULT_TOKENS)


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
    how = _with_models_settings(how, tokenizer.generation).checked()
    if max_tokens is not None and not (
        isinstance(max_tokens, numbers.Integral) and 1 <= max_tokens < config.max_length
    ):
        raise InputError(f"max_tokens must be from 1 to {config.max_length - 1} for this model, not {max_tokens}")
    if not (isinstance(seed, numbers.Integral) and 0 <= seed < 2**32):
        raise InputError(f"the seed must be from 0 to 2**32 - 1, not {seed}")
    room = config.max_length - tokenizer.prompts_need_start - (max_tokens or 1)
    beside = f" (with {max_tokens} new tokens to come)" if max_tokens else ""
    encoded = encode_within(tokenizer, prompts, room, lambda index: where(index) + beside)
    encoded = list(map(tokenizer.as_prompt, encoded))
    unknown.warn(tokenizer, prompts, where)
    seeds = _row_seeds(prompts, seed, repeats)
    limits = [
        min(int(max_tokens or _default_tokens(len(ids), tokenizer.generation)), config.max_length - len(ids))
        for ids in encoded
    ]
    steps = bucket(max(limits, default=1), config.max_length)
    other_end_ids = tuple(i for i in tokenizer.end_ids if i != tokenizer.end_id)
    special = tokenizer.end_id, other_end_ids, tuple(sorted(tokenizer.suppressed_ids)), tokenizer.vocab_size
    constraints = _constraints(tokenizer.generation)

    def width_of(index: int) -> int:
        return bucket(len(encoded[index]), config.max_length)

    def inputs(pool: Pool, indices: list[int]) -> tuple[np.ndarray, ...]:
        tokens, lengths = padded([encoded[index] for index in indices], len(indices), pool.width)
        return tokens, lengths, np.array([limits[index] for index in indices], np.int32)

    for width, same_width in itertools.groupby(sorted(range(len(prompts)), key=width_of), key=width_of):
        queue, state = Queue(list(same_width), inputs), None
        pool = _Prompts(config, *shape_for(config, len(queue.waiting), 1, width, steps), *special, constraints)
        while queue.waiting or queue.working:
            filled = queue.fill(pool, variables, state)
            row_seeds = seeds[[queue.working.get(row, 0) for row in range(pool.rows)]]
            state, results = _advance(pool, variables, *filled, row_seeds, how, np.int32(every or steps))
            done, failed, tokens, lengths = jax.device_get(results)
            if failed[list(queue.working)].any():
                raise InputError(OVERFLOW)
            for row, index in [*queue.release(done), *(queue.working.items() if every else ())]:
                yield index, _continuation(tokenizer, encoded[index], tokens[row, : lengths[row]].tolist())


def _continuation(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Decoded after the prompt, since some tokenizers drop the space that starts a text."""
    before, whole = tokenizer.decode([prompt, prompt + new])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode([new])[0]
