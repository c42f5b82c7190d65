"""Stopping a run early, with every host at the same step."""

import contextlib
import signal
import threading
import types
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError
from transformer_jax.parallel import hosts

FAILED = 255  # a reason to stop, above every signal's number


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGUSR1 stopped `tj.train` after it had saved a checkpoint. The same call goes on from there.

    `signal` is the signal's number, and `step` is that of the checkpoint, or 0 if no step had been taken.
    """

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(signal, step)
        self.signal = signal
        self.step = step

    def __str__(self) -> str:
        return f"{signal.Signals(self.signal).name} stopped training {self.place}"

    @property
    def place(self) -> str:
        return f"at step {self.step}, with a checkpoint" if self.step else "before the first step"


class StopRequest:
    """A signal or a failure on any host, which all of them notice at the same step."""

    def __init__(self, mesh: Mesh) -> None:
        self._reason = 0  # this host's: a signal's number, or FAILED
        self._failure: Exception | None = None
        self._agreed_reason: jax.Array | int = 0
        self._one_per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._maximum = jax.jit(lambda x: x.max(), out_shardings=NamedSharding(mesh, PartitionSpec()))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Inside, SIGTERM, SIGUSR1 and Ctrl-C ask for a stop. Only Python's main thread can receive them."""
        numbers = [signal.SIGTERM, signal.SIGINT]
        # Open MPI's mpirun answers the other two by killing its processes at once. This one it only hands on.
        if signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:  # or else the caller has a use for it
            numbers.append(signal.SIGUSR1)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        # A handler that was set outside Python is None, and could not be put back.
        previous = {number: handler for number in numbers if (handler := signal.getsignal(number)) is not None}

        def on_signal(number: int, frame: types.FrameType | None) -> None:
            is_second_ctrl_c = self._reason == number == signal.SIGINT
            if is_second_ctrl_c and callable(interrupt := previous[signal.SIGINT]):
                interrupt(number, frame)
            if not self._failure:
                self._reason = number

        try:
            for number in previous:
                signal.signal(number, on_signal)
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def fail(self, error: Exception) -> None:
        """Asks for a stop, after which `wait` raises this error."""
        self._failure = self._failure or error
        self._reason = FAILED

    @contextlib.contextmanager
    def on_failure(self) -> Iterator[None]:
        """Guards work that one host does alone. Raising at once would leave the other hosts waiting."""
        try:
            yield
        except (InputError, OSError) as error:
            if jax.process_count() == 1:
                raise
            self.fail(error)

    def poll(self) -> bool:
        """Whether to stop. Across hosts the answer comes one call late, so that no step waits for it."""
        if jax.process_count() == 1:
            return bool(self._reason)
        answer = bool(self._agreed_reason)
        reason = np.array([self._reason], np.int32)
        devices = self._one_per_device.num_devices
        reasons = jax.make_array_from_callback((devices,), self._one_per_device, lambda _: reason)
        self._agreed_reason = self._maximum(reasons)
        return answer

    def is_requested(self) -> bool:
        """Whether to stop, as of now. Unlike `poll`, it waits for the other hosts."""
        return bool(hosts.maximum(self._reason))

    def wait(self) -> int:
        """The number of the signal that any host has received, or 0. If a host has failed, it raises on all."""
        reason = hosts.maximum(self._reason)
        if reason == FAILED:
            raise self._failure or InputError("the first host stopped with an error")
        return reason
