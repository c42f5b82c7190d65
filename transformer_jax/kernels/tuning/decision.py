"""The winner of a problem's trials."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformer_jax.kernels.tuning.trials import OUT_OF_MEMORY, UNTRIED, XLA, Trial, implementation_of


class Decision(NamedTuple):
    """The kernel for a problem, and the trials that it won."""

    winner: str | None  # None if the user named an implementation that turned out to be faulty
    trials: dict[str, Trial]

    @staticmethod
    def among(eligible: Sequence[str], trials: dict[str, Trial], repeatable: bool) -> "Decision":
        """Picks the fastest eligible candidate that is right.

        If none is, it picks XLA, provided that it is eligible and fits in memory, or else the best untried guess.
        """
        right = [name for name in eligible if trials[name].ms is not None]
        if repeatable:
            right = [name for name in right if trials[name].repeats or name == XLA]
        if right:
            return Decision(min(right, key=lambda name: trials[name].ms or 0), trials)
        if XLA in eligible and trials[XLA] != OUT_OF_MEMORY:
            return Decision(XLA, trials)
        untried = [name for name in eligible if trials[name] in UNTRIED]
        return Decision(untried[0] if untried else None, trials)

    @property
    def is_final(self) -> bool:
        """Whether every implementation has had a trial. If not, a later start may have the time or the memory."""
        tried = {implementation_of(name) for name, trial in self.trials.items() if trial not in UNTRIED}
        return tried == set(map(implementation_of, self.trials))

    @property
    def faults(self) -> str:
        """Why each candidate without a time has none, as text for the log."""
        return " ".join(f"{name}: {trial.fault}." for name, trial in self.trials.items() if trial.fault)

    def to_json(self) -> dict[str, Any]:
        return {"winner": self.winner, "trials": {name: trial._asdict() for name, trial in self.trials.items()}}

    @staticmethod
    def from_json(record: Any) -> "Decision | None":
        """The decision in a record, or None for anything that `to_json` did not make."""
        try:
            return Decision(record["winner"], {name: Trial(**trial) for name, trial in record["trials"].items()})
        except (AttributeError, KeyError, TypeError):
            return None

    def __str__(self) -> str:
        timed = sorted((trial.ms, name) for name, trial in self.trials.items() if trial.ms is not None)
        sentences = [f"{self.winner}."]
        if timed:
            sentences.append(f"In ms: {'; '.join(f'{name} = {ms:.3f}' for ms, name in timed)}.")
        if self.faults:
            sentences.append(f"Without a time: {self.faults}")
        if not self.trials.get(str(self.winner), Trial()).repeats:
            sentences.append("Its results may not repeat bitwise; kernels.repeatable=true leaves such kernels out.")
        return " ".join(sentences)
