"""The shapes of the batches. Each shape costs a compilation, and each step reads all the cache that its shape has."""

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
SHORTER_LENGTHS = sorted(base << doublings for base in (16, 24) for doublings in range(12))  # that sources may move to
FEW_BEAMS = 64  # up to here, a step's time is mostly that of reading the weights
LOGITS_COST = 4  # of a logit against a cached number, in memory: it is float32 and has temporary copies


class ModelSizes(NamedTuple):
    """What the engine must know of a model to size its batches. None of it changes a text."""

    layers: int  # of the decoder
    width: int
    ff_width: int
    kv_width: int  # of one token's keys in one layer
    vocab_size: int


class DeviceBudget(NamedTuple):
    """How much work a batch gives to one device."""

    beams: int  # in all rows: enough to keep the matmuls efficient
    cache_size: int  # numbers in all rows' caches. A large model may have about half as many as it has weights.
    input_tokens: int  # of the sources or prompts that are read at once
    requests_per_row: int  # one after another. A CPU pays for each idle row, an accelerator for each step.
    refill_groups: int  # a batch takes new requests once one of this many equal parts is free
    compilation_cost: float  # a compilation takes as long as attending to this many numbers


BUDGETS = {
    "cpu": DeviceBudget(
        beams=512, cache_size=2**28, input_tokens=2**13, requests_per_row=3, refill_groups=16, compilation_cost=4e9
    ),
    "accelerator": DeviceBudget(
        beams=2048, cache_size=2**30, input_tokens=2**16, requests_per_row=1, refill_groups=4, compilation_cost=4e10
    ),
}


class BatchShape(NamedTuple):
    """The sizes that decide what gets compiled."""

    rows: int
    refill_rows: int  # that are started at once
    input_length: int  # of a source or a prompt, with its padding
    steps: int  # that the cache has room for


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
    row_shards: int  # the devices that share out the rows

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
        return self._one_bucket_plan(requests)

    def shape_for_arrivals(self, shape: BatchShape, requests: int) -> BatchShape:
        """The shape for a running batch that new requests join: a row for each, and free rows refilled soon."""
        rows = min(
            _power_of_two(math.ceil(requests / self.row_shards)), self._most_rows(shape.input_length, shape.steps)
        )
        rows = max(rows, shape.rows // self.row_shards)
        return self._on_all_devices(rows, rows // self.budget.refill_groups, shape.input_length, shape.steps)

    def _one_bucket_plan(self, requests: Mapping[int, Request]) -> Plan:
        """One shape, for the requests in the length bucket of the oldest."""
        buckets = {id_: bucket(len(request.tokens), self.runner.max_length) for id_, request in requests.items()}
        input_length = next(iter(buckets.values()))
        ids = [id_ for id_ in requests if buckets[id_] == input_length]
        steps = bucket(max(self.limit(requests[id_]) for id_ in ids), self.runner.max_length)
        return Plan(ids, [self._shape(len(ids), input_length, steps)])

    def _shrinking_plan(self, requests: Mapping[int, Request], fit_every_output: bool) -> Plan:
        """All the sources, longest first, in a batch that moves to a shorter shape as soon as they all fit there.

        So rows stand idle only at the very end, beside the shortest sentences.
        """
        lengths = np.array([len(request.tokens) for request in requests.values()])
        extra_length = max(0, *(request.max_tokens - len(request.tokens) for request in requests.values()))
        overrun = self.strategy.overrun(extra_length)
        shapes: list[BatchShape] = []
        for input_length, next_length in itertools.pairwise([*self._input_lengths(lengths, overrun), 0]):
            steps = min(input_length + extra_length, self.runner.max_length)
            if shapes and not fit_every_output:
                steps = min(steps, usual_steps(input_length, overrun))
            sources_so_far = int((lengths > next_length).sum())
            shapes.append(self._shape(sources_so_far, input_length, steps))
        return Plan(sorted(requests, key=lambda id_: -len(requests[id_].tokens)), shapes)

    def _input_lengths(self, lengths: Int[np.ndarray, " sources"], overrun: int) -> list[int]:
        """The lengths to pad to, longest first. Each after the first saves more time than it takes to compile."""
        beams = self.strategy.beams
        compilation = self.budget.compilation_cost * self.row_shards / (beams * self.sizes.layers * self.sizes.width)

        def cost(input_lengths: list[int]) -> int:
            """Each step of a row costs its shape's length, whether or not the row is idle."""
            total = 0
            for shorter, input_length in itertools.pairwise([0, *sorted(input_lengths)]):
                steps = lengths[(shorter < lengths) & (lengths <= input_length)] + overrun
                fewest_rows = min(len(steps), max(1, FEW_BEAMS // beams))
                total += input_length * max(steps.sum(), fewest_rows * steps.max(initial=0))
            return total

        chosen = [bucket(int(lengths.max()), self.runner.max_length)]
        while cost(chosen) > compilation:
            best = min(SHORTER_LENGTHS, key=lambda length: cost([*chosen, length]))
            if cost(chosen) - cost([*chosen, best]) <= compilation:
                break
            chosen.append(best)
        return sorted(chosen, reverse=True)

    def _shape(self, requests: int, input_length: int, steps: int) -> BatchShape:
        per_device = math.ceil(requests / self.row_shards)
        nearly_free_rows = min(per_device, FEW_BEAMS // self.strategy.beams)
        wanted_rows = max(1, nearly_free_rows, math.ceil(per_device / self.budget.requests_per_row))
        rows = min(_power_of_two(wanted_rows), self._most_rows(input_length, steps))
        refill_rows = rows if per_device <= rows else rows // self.budget.refill_groups
        return self._on_all_devices(rows, refill_rows, input_length, steps)

    def _on_all_devices(self, rows: int, refill_rows: int, input_length: int, steps: int) -> BatchShape:
        """The shape with that many rows on each device."""
        refill_rows = max(1, min(refill_rows, self.budget.input_tokens // input_length))
        return BatchShape(rows * self.row_shards, refill_rows * self.row_shards, input_length, steps)

    def _most_rows(self, input_length: int, steps: int) -> int:
        """The most that one device should hold."""
        sizes = self.sizes
        beams = self.strategy.beams
        row_size = (beams * steps + input_length) * 2 * sizes.layers * sizes.kv_width
        if self.runner.keeps_all_logits:
            row_size += beams * (input_length + steps) * sizes.vocab_size * LOGITS_COST
        cache_size = max(self.budget.cache_size, 2 * sizes.layers * sizes.width * sizes.ff_width)
        return max(1, min(self.budget.beams // beams, cache_size // row_size))


def usual_steps(input_length: int, overrun: int) -> int:
    """The steps that are enough for nearly all sources of up to that length."""
    return input_length * 5 // 4 + 2 * overrun + 4


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
