"""The scores by which a run's best checkpoint is chosen."""

import dataclasses
import math
from collections.abc import Collection


@dataclasses.dataclass
class Validations:
    """A run's scores on one validation set, by step. The content of validations.json."""

    validation_set: str = ""  # changes with the text, and with how much of it is translated and how
    metric: str = "val_loss"  # or val_chrf, or val_f1
    scores: dict[int, float] = dataclasses.field(default_factory=dict)

    def best(self, among: Collection[int]) -> int | None:
        """The one of those steps with the best score, if any has one. A tie goes to the later step."""
        steps = [step for step in among if math.isfinite(self.scores.get(step, math.nan))]
        return max(steps, key=lambda step: (self._merit(step), step), default=None)

    @property
    def since_improvement(self) -> int:
        """How many validations have followed the last one that beat all before it."""
        merits = [self._merit(step) for step in sorted(self.scores)]
        return len(merits) - 1 - merits.index(max(merits)) if merits else 0

    def _merit(self, step: int) -> float:
        score = self.scores[step]
        if math.isnan(score):
            return -math.inf
        return -score if self.metric == "val_loss" else score
