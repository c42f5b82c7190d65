"""Callbacks: code that follows a run, such as a logger for an experiment tracker."""

from collections.abc import Callable, Iterable
from typing import Any

from transformer_jax.errors import InputError


class Callback:
    """Follows a run of `tj.train`. Subclass it and override the methods that you need.

    The methods run on the first host only, between steps, and get plain Python values. If one raises an exception,
    every host saves a checkpoint and stops, and `tj.train` raises that exception.
    """

    def on_start(self, step: int, steps: int, settings: dict[str, Any]) -> None:
        """Training is about to go on after `step`, 0 in a new run, up to `steps`. `settings` are by full name."""

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        """A step is logged: every `train.log_every`, and the last. `metrics` is its line in metrics.jsonl."""

    def on_validation(self, step: int, metrics: dict[str, float]) -> None:
        """A step was validated. `metrics` is its line in metrics.jsonl."""

    def on_checkpoint(self, step: int) -> None:
        """The checkpoint of a step is whole, and can be loaded as RUN@STEP."""

    def on_end(self, finished: bool) -> None:
        """Follows every `on_start`. Either the run's model is written, or a signal or an error has stopped it."""


Event = Callable[[Callback], None]  # calls one of the methods


class UserCallbacks:
    """A user's callbacks. The first exception from them is held back, so that the run can save before it stops."""

    def __init__(self, callbacks: Iterable[Callback], is_active: bool) -> None:
        listed = list(callbacks) if isinstance(callbacks, Iterable) else None
        if listed is None or not all(isinstance(callback, Callback) for callback in listed):
            raise InputError(f"callbacks must be a list of instances of tj.Callback, not {callbacks!r}")
        self._callbacks = listed if is_active else []
        self.has_started = False
        self.failure: Exception | None = None

    def notify(self, event: Event) -> None:
        self.has_started = True
        for callback in self._callbacks:
            try:
                event(callback)
            except Exception as error:
                self.failure = self.failure or error
