"""`Capacity`: how much a warmed-up model takes at once, which fixes the shapes that it computes in."""

import dataclasses
from typing import Self

from transformer_jax.engine.fixed import FixedEngine
from transformer_jax.engine.strategies import Strategy
from transformer_jax.errors import InputError
from transformer_jax.field_types import Count, accepts
from transformer_jax.inference.device_model import DeviceModel

DEFAULT_ROWS = 16
DEFAULT_CONTEXT = 2048
MOST_ROWS = 4096
SHORTEST_CONTEXT = 8  # less might not hold a text's start and end tokens


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The most texts that are decoded at once, and the most tokens in each."""

    rows: int
    context: int  # of a prompt with its continuation, or of a source and of its translation, or of an encoder's text
    max_length: int  # the model's own limit on those

    @classmethod
    def of(cls, max_length: int, rows: int | None = None, context: int | None = None) -> Self:
        """The capacity that a caller asks for, with the default for None."""
        rows = DEFAULT_ROWS if rows is None else rows
        context = min(DEFAULT_CONTEXT, max_length) if context is None else context
        shortest = min(SHORTEST_CONTEXT, max_length)
        if not accepts(Count, rows) or rows > MOST_ROWS:
            raise InputError(f"rows must be a whole number from 1 to {MOST_ROWS:,}, not {rows!r}")
        if not accepts(Count, context) or not shortest <= context <= max_length:
            raise InputError(
                f"the context must be from {shortest} to this model's {max_length:,} tokens, not {context!r}"
            )
        return cls(int(rows), int(context), max_length)

    def holds(self, tokens: int) -> bool:
        """Whether a text fits that may grow to so many tokens, as far as the model allows."""
        return min(tokens, self.max_length) <= self.context

    def new_engine(self, model: DeviceModel, strategy: Strategy, start_token: int | None) -> FixedEngine:
        """An engine with no requests. They are sources if there is a `start_token`, and prompts otherwise."""
        runner = dataclasses.replace(model.runner(start_token, self.context), max_length=self.context)
        return FixedEngine(runner, model.decoding_variables, strategy, model.sizes, model.mesh, self.rows)
