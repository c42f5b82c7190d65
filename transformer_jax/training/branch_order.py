"""The order of batches in a branch that has another `train.seed` than its parent."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from transformer_jax.data.batches import Batch, Batches, RowNumbers
from transformer_jax.storage.native import Reordering

STRETCH = 1000  # steps


@dataclasses.dataclass(frozen=True)
class RotatedBatches:
    """The same batches in another order: each stretch after a step begins near its middle, and wraps round.

    A new shuffle would repeat rows that the parent has seen in this epoch, and miss others. A rotation keeps the place
    in the data, and still reads neighbouring batches one after the other.
    """

    batches: Batches
    after: int
    seed: int

    @property
    def rows(self) -> int:
        return self.batches.rows

    def batch(self, step: int, rows: RowNumbers | None = None) -> Batch:
        if step <= self.after:
            return self.batches.batch(step, rows)
        stretch, place = divmod(step - self.after - 1, STRETCH)
        shift = int(np.random.default_rng([self.seed, stretch]).integers(STRETCH // 4, 3 * STRETCH // 4))
        return self.batches.batch(self.after + 1 + stretch * STRETCH + (place + shift) % STRETCH, rows)


def in_order_of_run(shuffled: Callable[[int], Batches], seed: int, reorderings: Sequence[Reordering]) -> Batches:
    """A run's batches: `shuffled` by the seed of its first ancestor, and rotated for each change of seed since."""
    seeds = [*(reordering.seed_before for reordering in reorderings), seed]
    batches = shuffled(seeds[0])
    for reordering, new_seed in zip(reorderings, seeds[1:], strict=True):
        batches = RotatedBatches(batches, reordering.step, new_seed)
    return batches
