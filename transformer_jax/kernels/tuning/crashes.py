"""Finds out which kernel ended a process, since no handler runs after a segmentation fault or `kill -9`."""

import collections
import contextlib
import re
import signal
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from transformer_jax.kernels.tuning.cache import read_json, write_json

EXCLUDED_SUFFIX = ".json"  # a file for each kernel that is left out
NOTE_SUFFIX = ".trying"  # a file for each process, which lists the kernels that it is trying


class CrashLog:
    """The kernels that hung or crashed, with a copy in each of `folders`.

    A process writes down which kernels it is trying, and holds a lock while it does. A note whose lock is free was
    left by one that died.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self.excluded: set[str] = set()
        self.cause_is_unknown = False  # a process died while trying several, so they are now tried one by one
        self._notes: list[Path] = []
        self._in_trial: list[str] = []
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Reads what dead processes left, and keeps notes for this one. A request to stop blames no kernel."""
        self._read_notes()
        name = uuid.uuid4().hex + NOTE_SUFFIX
        with contextlib.ExitStack() as stack:
            for folder in self.folders:
                with contextlib.suppress(OSError):  # without a folder that can be written, trials still work
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock((folder / name).with_suffix(".lock")))
                    self._notes.append(folder / name)
            stack.callback(self._remove_notes)
            stack.enter_context(_before_termination(self._remove_notes))
            self.excluded = {read_json(path, "") for path in self._files(EXCLUDED_SUFFIX)}
            yield

    @contextlib.contextmanager
    def trying(self, name: str | None) -> Iterator[None]:
        """Notes that a kernel is being tried, in case the process dies meanwhile. None stands for plain JAX."""
        self._update(self._in_trial.append, name or "")
        try:
            yield
        finally:
            self._update(self._in_trial.remove, name or "")

    def exclude(self, name: str) -> None:
        """Leaves a kernel out of all later trials."""
        for folder in self.folders:
            write_json(folder / (re.sub(r"\W+", "-", name) + EXCLUDED_SUFFIX), name)

    def _files(self, suffix: str) -> list[Path]:
        return [path for folder in self.folders for path in folder.glob(f"*{suffix}")]

    def _update(self, change: Callable[[str], None], name: str) -> None:
        with self._lock:
            change(name)
            for note in self._notes:
                write_json(note, self._in_trial)

    def _remove_notes(self) -> None:
        with self._lock:
            while self._notes:
                _remove(self._notes.pop())

    def _read_notes(self) -> None:
        """Excludes the kernel that a dead process was trying, if it was trying only one."""
        by_process = collections.defaultdict[str, set[str]](set)  # one of its notes may be a write behind another
        for note in self._files(NOTE_SUFFIX):
            with contextlib.suppress(OSError), filelock.FileLock(note.with_suffix(".lock"), timeout=0):
                by_process[note.name].update(read_json(note, []))
                _remove(note)
        for names_in_trial in by_process.values():
            if len(names_in_trial) > 1:
                self.cause_is_unknown = True
            elif any(names_in_trial):
                self.exclude(*names_in_trial)


def _remove(note: Path) -> None:
    for path in note, note.with_suffix(".lock"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _before_termination(clean_up: Callable[[], None]) -> Iterator[None]:
    """Calls `clean_up` if a preemption or a closed terminal is about to end the process."""

    def handle(number: int, _frame: object) -> None:
        clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
