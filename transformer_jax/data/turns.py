"""Several versions of the training rows, such as other segmentations of one text, which are used an epoch each."""

import dataclasses
from collections.abc import Sequence

from transformer_jax.data.batches import Batch, Batches, RowNumbers
from transformer_jax.data.mixture import Mixture
from transformer_jax.data.prepared import PreparedCorpus


class Turns:
    """Versions of the same text, in rows of one shape. The first one's size stands for all."""

    def __init__(self, versions: Sequence[PreparedCorpus | Mixture]) -> None:
        self.versions = tuple(versions)
        self.row_length = versions[0].row_length
        self.source_length = versions[0].source_length
        self.fill = versions[0].fill
        self.most_segments = max(version.most_segments for version in versions)

    def __len__(self) -> int:
        """The rows of an epoch."""
        return len(self.versions[0])


@dataclasses.dataclass(frozen=True)
class BatchesByTurns:
    """Each source gives the batches of `turn_steps` steps, and at its next turn goes on where it stopped."""

    sources: Sequence[Batches]
    turn_steps: int

    @property
    def rows(self) -> int:
        return self.sources[0].rows

    def batch(self, step: int, rows: RowNumbers | None = None) -> Batch:
        turn, steps_into_turn = divmod(step - 1, self.turn_steps)
        own_turns, source = divmod(turn, len(self.sources))
        return self.sources[source].batch(own_turns * self.turn_steps + steps_into_turn + 1, rows)
