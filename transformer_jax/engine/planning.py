"""The planner, which chooses the shape of each batch. It decides how fast the texts come, and never what they are.

Each shape costs a compilation, and each step reads all the cache that its shape has. So few shapes are quick to start,
and tight shapes are quick to run.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from transformer_jax.engine.requests import Request
from transformer_jax.engine.runners import Runner
from transformer_jax.engine.strategies import Strategy

SMALLEST_BUCKET = 32
# The lengths to which a batch of sources may shrink: 16, 24, 32, 48, 64, 96 and so on.
SHORTER_LENGTHS = sorted(base << doublings for base in (16, 24) for doublings in range(12))
# With up to this many beams in a batch, a step's time goes into reading the weights, so more rows are nearly free.
MEMORY_BOUND_BEAMS = 64
# A logit takes this many times the memory of a number in the KV cache, as it is float32 and has temporary copies.
LOGITS_COST = 4
# A matmul multiplies by this many weights in the time that attention takes to read one number of a KV cache.
MULTIPLICATIONS_PER_READ = 64
# A translator with fewer decoder layers than this compiles in less than a budget's `compilation_cost`.
USUAL_LAYERS = 6
# On a CPU, an int8 translator's caches hold at most this many numbers, unless the model is large.
# Each takes a byte. Under a user's block they stay floats, and so take half the memory that they would without int8.
INT8_CACHE_SIZE = 2**27

# Nearly every translation is at most 1.25 times as long as its source, plus 4 tokens.
USUAL_LENGTH_RATIO = 1.25
USUAL_EXTRA_TOKENS = 4
# Nearly every search takes at most twice the typical number of steps after its translation has ended.
USUAL_TRAILING_FACTOR = 2


class ModelSizes(NamedTuple):
    """What the engine must know of a model to size its batches. None of it changes a text."""

    layers: int  # of the decoder
    width: int
    ff_width: int
    kv_width: int  # of one token's keys in one layer
    vocab_size: int
    is_int8: bool = False


class DeviceBudget(NamedTuple):
    """How much work a batch gives to one device.

    Attributes:
        beams: The most beams in all rows together. That many keep the matmuls efficient.
        cache_size: The most numbers in all rows' caches. A large model may have about half as many as it has weights.
        input_tokens: The most tokens of sources or prompts that are read at once.
        prompts_per_row: How many prompts a row should serve, one after another. A CPU pays for each idle row, so it
            does best with few rows. An accelerator pays for each step, so it does best with many.
        sources_per_row: The same for a translator. Its longest output is several times the mean, and a row that has
            served fewer stands idle until that one ends.
        refill_groups: A batch takes new requests as soon as 1 / `refill_groups` of its rows are free.
        compilation_cost: The time that one compilation takes, counted in the numbers of a KV cache that attention
            could read in that time.
    """

    beams: int
    cache_size: int
    input_tokens: int
    prompts_per_row: int
    sources_per_row: int
    refill_groups: int
    compilation_cost: float


BUDGETS = {
    "cpu": DeviceBudget(
        beams=256,
        cache_size=2**28,
        input_tokens=2**13,
        prompts_per_row=3,
        sources_per_row=6,
        refill_groups=16,
        compilation_cost=4e9,
    ),
    "accelerator": DeviceBudget(
        beams=2048,
        cache_size=2**30,
        input_tokens=2**16,
        prompts_per_row=1,
        sources_per_row=1,
        refill_groups=4,
        compilation_cost=4e10,
    ),
}


class BatchShape(NamedTuple):
    """The sizes that decide what gets compiled."""

    rows: int
    refill_rows: int  # how many rows are given new requests at once
    input_length: int  # the length to which each source or prompt is padded
    steps: int  # how many new tokens the cache has room for


class Plan(NamedTuple):
    """A batch's life: the requests that it takes, in order, and the shapes that it goes through, longest first."""

    request_ids: list[int]
    shapes: list[BatchShape]


def bucket(length: int, limit: int) -> int:
    """The length to pad to, so that few get compiled: a power of two, unless that is over `limit`."""
    return min(max(SMALLEST_BUCKET, _power_of_two(length)), limit)


@dataclasses.dataclass(frozen=True)
class Planner:
    """Chooses the shapes that suit the requests at hand."""

    runner: Runner
    strategy: Strategy
    sizes: ModelSizes
    row_shards: int  # how many devices share out the rows

    @property
    def budget(self) -> DeviceBudget:
        return BUDGETS["cpu" if jax.default_backend() == "cpu" else "accelerator"]

    def limit(self, request: Request) -> int:
        """The most new tokens that a request can get."""
        positions_used = 0 if self.runner.reads_source else len(request.tokens)
        return min(request.max_tokens, self.runner.max_length - positions_used)

    def plan(self, requests: Mapping[int, Request], fit_every_output: bool) -> Plan:
        """The next batch, for some or all of the requests, which come oldest first.

        Unless it must `fit_every_output`, it may leave too few steps for the rare output that runs on and on.
        """
        if self.runner.can_shrink:
            return self._shrinking_plan(requests, fit_every_output)
        return self._one_length_plan(requests)

    def shape_for_arrivals(self, shape: BatchShape, requests: int) -> BatchShape:
        """The shape for a running batch that new requests join: a row for each, and free rows refilled soon."""
        per_device = math.ceil(requests / self.row_shards)
        rows = min(_power_of_two(per_device), self._most_rows(shape.input_length, shape.steps))
        rows = max(rows, shape.rows // self.row_shards)  # running rows keep their places
        return self._on_all_devices(rows, rows // self.budget.refill_groups, shape.input_length, shape.steps)

    def _one_length_plan(self, requests: Mapping[int, Request]) -> Plan:
        """One shape, for the requests that are padded to the same length as the oldest."""
        buckets = {id_: bucket(len(request.tokens), self.runner.max_length) for id_, request in requests.items()}
        most_steps = max(map(self.limit, requests.values()))
        padded = self._padded_lengths(collections.Counter(buckets.values()), most_steps)
        input_length = padded[next(iter(buckets.values()))]
        ids = [id_ for id_ in requests if padded[buckets[id_]] == input_length]
        steps = bucket(max(self.limit(requests[id_]) for id_ in ids), self.runner.max_length)
        return Plan(ids, [self._shape(len(ids), input_length, steps)])

    def _padded_lengths(self, requests_by_bucket: Mapping[int, int], steps: int) -> dict[int, int]:
        """Each bucket's length to pad to: a longer one's, if that padding takes less time than a compilation."""
        sizes = self.sizes
        weights = sizes.layers * sizes.width * (4 * sizes.width + 2 * sizes.ff_width)
        # A token of padding is multiplied by the weights once, and then its slot in the cache is read at every step.
        prefill_cost = weights / MULTIPLICATIONS_PER_READ
        attention_cost = steps * self.strategy.beams * sizes.layers * sizes.width
        tokens_per_compilation = self.budget.compilation_cost * self.row_shards / (prefill_cost + attention_cost)
        if self.runner.keeps_all_logits:  # every step would compute the padding again
            tokens_per_compilation = 0

        padded = {}
        longer = max(requests_by_bucket)
        for length, count in sorted(requests_by_bucket.items(), reverse=True):
            if count * (longer - length) > tokens_per_compilation:
                longer = length
            padded[length] = longer
        return padded

    def _shrinking_plan(self, requests: Mapping[int, Request], fit_every_output: bool) -> Plan:
        """All the sources, longest first, in a batch that moves to a shorter shape as soon as they all fit there.

        So rows stand idle only at the very end, beside the shortest sentences.
        """
        lengths = np.array([len(request.tokens) for request in requests.values()])
        extra_length = max(0, *(request.max_tokens - len(request.tokens) for request in requests.values()))
        trailing_steps = self.strategy.trailing_steps(extra_length)
        most_steps = self.runner.max_length
        if any(request.max_tokens < len(request.tokens) for request in requests.values()):  # as a summary's is
            most_steps = bucket(max(map(self.limit, requests.values())), most_steps)
        shapes: list[BatchShape] = []
        for input_length, next_length in itertools.pairwise([*self._input_lengths(lengths, trailing_steps), 0]):
            steps = min(input_length + extra_length, most_steps)
            if shapes and not fit_every_output:  # the first shape always fits every output
                steps = min(steps, usual_steps(input_length, trailing_steps))
            sources_so_far = int((lengths > next_length).sum())
            shapes.append(self._shape(sources_so_far, input_length, steps))
        return Plan(sorted(requests, key=lambda id_: -len(requests[id_].tokens)), shapes)

    def _input_lengths(self, lengths: Int[np.ndarray, " sources"], trailing_steps: int) -> list[int]:
        """The lengths to pad to, longest first. Each after the first saves more time than it takes to compile.

        Time is counted in reads: one read is one row attending to one cached position, for one step.
        """
        beams = self.strategy.beams
        numbers_per_read = beams * self.sizes.layers * self.sizes.width
        compilation_cost = self.budget.compilation_cost * min(self.sizes.layers / USUAL_LAYERS, 1)
        reads_per_compilation = compilation_cost * self.row_shards / numbers_per_read

        def reads(input_lengths: list[int]) -> int:
            """What all the sources take, if each goes into the shortest of these lengths that fits it."""
            total = 0
            for shorter, input_length in itertools.pairwise([0, *sorted(input_lengths)]):
                # A translation is about as long as its source.
                steps = lengths[(shorter < lengths) & (lengths <= input_length)] + trailing_steps
                # A few sources run side by side, and all their rows keep stepping until the longest is done.
                fewest_rows = min(len(steps), max(1, MEMORY_BOUND_BEAMS // beams))
                row_steps = max(steps.sum(), fewest_rows * steps.max(initial=0))
                total += input_length * row_steps
            return total

        chosen = [bucket(int(lengths.max()), self.runner.max_length)]
        # A small job keeps that bucket, which other jobs are likelier to have compiled. A large one is padded less.
        if reads(chosen) > reads_per_compilation:
            chosen = [min(length for length in [*chosen, *SHORTER_LENGTHS] if length >= lengths.max())]
        while reads(chosen) > reads_per_compilation:
            best = min(SHORTER_LENGTHS, key=lambda length: reads([*chosen, length]))
            if reads(chosen) - reads([*chosen, best]) <= reads_per_compilation:
                break
            chosen.append(best)
        return sorted(chosen, reverse=True)

    def _shape(self, requests: int, input_length: int, steps: int) -> BatchShape:
        """The shape for a batch that has this many requests to get through."""
        per_device = math.ceil(requests / self.row_shards)
        nearly_free_rows = min(per_device, MEMORY_BOUND_BEAMS // self.strategy.beams)
        requests_per_row = self.budget.sources_per_row if self.runner.reads_source else self.budget.prompts_per_row
        wanted_rows = max(1, nearly_free_rows, math.ceil(per_device / requests_per_row))
        rows = min(_power_of_two(wanted_rows), self._most_rows(input_length, steps))
        refill_rows = rows if per_device <= rows else rows // self.budget.refill_groups
        return self._on_all_devices(rows, refill_rows, input_length, steps)

    def _on_all_devices(self, rows: int, refill_rows: int, input_length: int, steps: int) -> BatchShape:
        """The shape with that many rows on each device."""
        refill_rows = max(1, min(refill_rows, self.budget.input_tokens // input_length))
        return BatchShape(rows * self.row_shards, refill_rows * self.row_shards, input_length, steps)

    def _most_rows(self, input_length: int, steps: int) -> int:
        """The most rows that one device should hold, within its budget of beams and of memory."""
        sizes = self.sizes
        beams = self.strategy.beams
        token_size = 2 * sizes.layers * sizes.kv_width  # a key and a value in each layer
        row_size = (beams * steps + input_length) * token_size
        if self.runner.keeps_all_logits:
            row_size += beams * (input_length + steps) * sizes.vocab_size * LOGITS_COST
        return max(1, min(self.budget.beams // beams, self._cache_size() // row_size))

    def _cache_size(self) -> int:
        """The most numbers in the caches of all one device's rows."""
        sizes = self.sizes
        feed_forward_weights = 2 * sizes.layers * sizes.width * sizes.ff_width
        is_int8_translator_on_cpu = sizes.is_int8 and self.runner.reads_source and jax.default_backend() == "cpu"
        cache_size = INT8_CACHE_SIZE if is_int8_translator_on_cpu else self.budget.cache_size
        return max(cache_size, feed_forward_weights)


def usual_steps(input_length: int, trailing_steps: int) -> int:
    """The steps that are enough for nearly all sources of up to that length. Any other starts again, with more."""
    translation_length = int(USUAL_LENGTH_RATIO * input_length) + USUAL_EXTRA_TOKENS
    return translation_length + USUAL_TRAILING_FACTOR * trailing_steps


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
