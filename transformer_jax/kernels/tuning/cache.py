"""What tuning keeps on this host's disk: each problem's results, and the kernels that hung or crashed."""

import contextlib
import functools
import hashlib
import json
import re
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
from etils import epath

from transformer_jax import files
from transformer_jax.kernels import devices
from transformer_jax.places import cache_folder


def machine() -> dict[str, str]:
    """What timings hold for."""
    chip = devices.target().device_kind
    return {
        "chip": f"{devices.interpreting.value} interpreter" if devices.interpreting.value else chip,
        "jax": jax.__version__,
    }


def machine_folder() -> Path:
    """One for each chip, each JAX and each state of our kernels' source."""
    name = "{chip} jax {jax} {}".format(_source_digest(), **machine())
    return cache_folder() / "kernels" / re.sub(r"[^\w.]+", "-", name)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


class ResultCache:
    """A JSON file for each problem."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> Any:
        return _read(self._path(key), {}).get(key)

    def put(self, key: str, value: Any) -> None:
        _write(self._path(key), {key: value})

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


class CrashLog:
    """Finds out which kernel ended a process, since no handler runs after a segmentation fault or `kill -9`.

    A process writes down which kernels it is trying, and holds a lock while it does. A note whose lock is free was
    left by one that died.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "crashes"
        self.culprits: set[str] = set()
        self.culprit_is_unknown = False  # a process died while trying several, so they are now tried one by one
        self._note: Path | None = None
        self._trying: list[str] = []
        self._changing = threading.Lock()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Reads what dead processes left, and keeps a note for this one. Ctrl-C blames no kernel."""
        note = self.folder / f"{uuid.uuid4().hex}.trying"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without a cache that can be written, trials still work
                self.folder.mkdir(parents=True, exist_ok=True)
                for other in self.folder.glob("*.trying"):
                    self._read_note(other)
                stack.enter_context(filelock.FileLock(note.with_suffix(".lock")))
                stack.callback(self._stop_watching, note)
                self._note = note
            self.culprits = {_read(path, "") for path in self.folder.glob("*.json")}
            yield

    @contextlib.contextmanager
    def blaming(self, name: str | None) -> Iterator[None]:
        """If the process dies in here, this kernel is a suspect. None stands for plain JAX."""
        self._update(self._trying.append, name or "")
        try:
            yield
        finally:
            self._update(self._trying.remove, name or "")

    def convict(self, name: str) -> None:
        """Leaves a kernel out of all later trials."""
        _write(self.folder / (re.sub(r"\W+", "-", name) + ".json"), name)

    def _update(self, change: Any, name: str) -> None:
        with self._changing:
            change(name)
            if self._note:
                _write(self._note, self._trying)

    def _stop_watching(self, note: Path) -> None:
        with self._changing:
            self._note = None
            _remove(note)

    def _read_note(self, note: Path) -> None:
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(note.with_suffix(".lock"), timeout=0):
            suspects = set(_read(note, []))
            if len(suspects) > 1:
                self.culprit_is_unknown = True
            elif any(suspects):
                self.convict(*suspects)
            _remove(note)


def _remove(note: Path) -> None:
    for path in note, note.with_suffix(".lock"):
        path.unlink(missing_ok=True)


def _read(path: Path, default: Any) -> Any:
    """A missing or damaged file holds the default."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return default
    return value if isinstance(value, type(default)) else default


def _write(path: Path, value: Any) -> None:
    with contextlib.suppress(OSError):  # a full or read-only cache costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(epath.Path(path), json.dumps(value, indent=2).encode() + b"\n")
