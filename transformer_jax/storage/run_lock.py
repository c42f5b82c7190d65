"""The lock that keeps two jobs out of one run folder, on any file system and in a bucket.

The system's own lock, flock, ends with its process. But a bucket has none, and on a cluster's file system it may be
missing or hold only within a node. So the job also holds a lease: a file, `.lease.N`, that it keeps rewriting.
A newcomer watches that file. If it changes, the holder is alive. If it does not, the newcomer takes over by creating
`.lease.N+1`, which only one can do. No two hosts' clocks are compared.
"""

import contextlib
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator

import filelock
from etils import epath

from transformer_jax import files
from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

FLOCK = ".lock"
LEASE = ".lease."
RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 60.0


class RunLock:
    """The right to write in a folder. `name` is what the user calls that folder."""

    def __init__(self, folder: epath.Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._host = socket.gethostname()
        self._holder = f"{self._host} {secrets.token_hex(8)} ".encode()
        self._renewals = itertools.count()
        self._number: int | None = None  # of this job's lease, while it holds one
        self._renewed_at = 0.0
        self._is_lost = False
        self._renewing = threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds the lock, or raises InputError if a live job does."""
        with self._flock() as has_flock:
            self._acquire_lease(has_flock)
            is_done = threading.Event()
            renewer = threading.Thread(target=self._keep_renewing, args=[is_done], daemon=True)
            renewer.start()
            try:
                yield
            finally:
                is_done.set()
                renewer.join()
                self._release_lease()

    @property
    def file_names(self) -> list[str]:
        """What the lock keeps in the folder while it is held."""
        return [FLOCK, self._lease(self._number).name]

    def check(self) -> None:
        """Raises InputError if this job stood still for so long that another has taken the run over."""
        # The wall clock, unlike the monotonic one, goes on while a machine is suspended.
        if self._number is not None and time.time() - self._renewed_at > EXPIRY_SECONDS / 2:
            self._renew()
        if self._is_lost:
            raise InputError(f"another job has taken over {self._name}, so this one stops without saving")

    @contextlib.contextmanager
    def _flock(self) -> Iterator[bool]:
        """Holds the system's lock where there is one, and says whether there is."""
        with contextlib.ExitStack() as stack:
            has_flock = files.is_local(self._folder)
            if has_flock:
                # A job of several hosts takes the lock on one thread, and gives it back on another.
                flock = filelock.FileLock(self._folder / FLOCK, timeout=0, thread_local=False, fallback_to_soft=False)
                try:
                    stack.enter_context(flock)
                except filelock.Timeout:
                    raise self._in_use() from None
                except OSError:
                    has_flock = False
            yield has_flock

    def _acquire_lease(self, has_flock: bool) -> None:
        while self._number is None:
            numbers = self._lease_numbers()
            if numbers and not self._has_expired(numbers[-1], has_flock):
                continue  # it was given back
            number = max(numbers, default=-1) + 1
            self._renewed_at = time.time()
            if not files.create(self._lease(number), self._record()):
                raise self._in_use()
            self._number = number
            for old in numbers:
                self._lease(old).unlink(missing_ok=True)

    def _has_expired(self, number: int, has_flock: bool) -> bool:
        """Waits until another job's lease expires, or is given back. One that is renewed meanwhile is refused."""
        first = self._read(number)
        if first is None:
            return False
        host = first.decode(errors="replace").partition(" ")[0]
        if has_flock and host == self._host:  # were it alive, it would hold the flock
            return True
        log.info(f"A job on {host} has {self._name}. Waiting up to {EXPIRY_SECONDS:.0f} s to see if it has died.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            record = self._read(number)
            if record is None:
                return False
            if record != first:
                raise self._in_use()
        return True

    def _keep_renewing(self, is_done: threading.Event) -> None:
        while not is_done.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # a fault that lasts is raised by `check`
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            started_at = time.time()
            self._is_lost = self._is_lost or not self._has_lease()
            if not self._is_lost:
                self._lease(self._number).write_bytes(self._record())
                self._renewed_at = started_at

    def _has_lease(self) -> bool:
        if self._lease_numbers()[-1:] != [self._number]:
            return False
        record = self._read(self._number)
        return record is not None and (record.startswith(self._holder) or not record)  # empty after a failed write

    def _release_lease(self) -> None:
        with contextlib.suppress(OSError):  # it then expires
            if self._has_lease():
                self._lease(self._number).unlink()
        self._number = None

    def _lease(self, number: int | None) -> epath.Path:
        return self._folder / f"{LEASE}{number}"

    def _lease_numbers(self) -> list[int]:
        try:
            names = [path.name for path in self._folder.iterdir()]
        except FileNotFoundError:  # a bucket has no empty folders
            return []
        suffixes = [name.removeprefix(LEASE) for name in names if name.startswith(LEASE)]
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def _read(self, number: int | None) -> bytes | None:
        try:
            return files.read_range(self._lease(number), 0, 1024)  # one request, which a renewal cannot tear
        except FileNotFoundError:
            return None

    def _record(self) -> bytes:
        return self._holder + f"{os.getpid()} {next(self._renewals)}\n".encode()

    def _in_use(self) -> InputError:
        return InputError(f"another job is training in {self._name}: stop it, or choose another --workdir")
