"""The token cache: a folder of prepared files, which any number of hosts and runs may fill at once.

A file's name is a hash of all that decides its content, and the file appears only once it is whole. So it does no
harm if two processes make the same file, and none depends on another being alive. Locks only save work.
"""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
from etils import epath

from transformer_jax import files
from transformer_jax.data import checked
from transformer_jax.data.shards import key_of

log = logging.getLogger(__name__)

VERSION = 3  # of the files' formats, and of how tokens are made and packed
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 5.0  # many hosts may be waiting, and each look lists the folder

# Writes the files whose names it is given, and yields each name once that file is whole. It may read ahead.
Maker = Callable[[Iterator[str]], Iterable[str]]


def file_name(kind: str, *settings: object) -> str:
    """The name of a file of that kind. `settings` are plain values, and all that decides its content."""
    return f"{key_of(VERSION, *settings)[:32]}.{kind}"


class TokenCache:
    """A folder of prepared files, on a disk or in a bucket."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._used: set[str] = set()

    def path(self, name: str) -> epath.Path:
        self._used.add(name)
        return self.folder / name

    def load(self, name: str, make: Callable[[], bytes]) -> bytes:
        """A file's content. If it is missing or damaged, `make` gives it."""
        try:
            return b"".join(checked.chunks(self.path(name)))
        except checked.DamagedFileError:
            self.repair(name, self.maker(lambda _: make()))
            return b"".join(checked.chunks(self.path(name)))

    def maker(self, content: Callable[[str], bytes]) -> Maker:
        """What makes files one at a time, from the content that belongs to each name."""

        def make(names: Iterator[str]) -> Iterator[str]:
            for name in names:
                data = content(name)
                with self.writing(name) as file:
                    file.write(data)
                yield name

        return make

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[checked.Writer]:
        is_written = False
        try:
            with checked.writing(self.path(name)) as file:
                yield file
                is_written = True
        except OSError:
            # Another process may have made it first. That one tidies our unfinished copy away, and a bucket refuses
            # writes to one name that come too fast.
            if not (is_written and self.path(name).exists()):
                raise

    def fill(self, names: Iterable[str], make: Maker) -> None:
        """Returns once all these files exist. The work is shared with any other process that wants the same ones.

        Each host begins with its own share, so hosts divide the work even where there are no locks, as in a bucket.
        Then it takes whatever is still missing, such as the share of a host that is slow or dead.
        """
        names = list(dict.fromkeys(names))
        lacking = self._missing(names)
        if not lacking:
            return
        own_share = set(names[jax.process_index() :: jax.process_count()])
        self._make_unclaimed([name for name in lacking if name in own_share], make, _exists)
        pauses = _pauses()
        while missing := self._missing(lacking):
            random.Random().shuffle(missing)  # so that hosts without locks seldom take the same one
            if not self._make_unclaimed(missing, make, _exists):
                time.sleep(next(pauses))
        self._remove_unfinished(lacking)

    def repair(self, name: str, make: Maker) -> None:
        """Makes a file that could not be read, unless another process does so first."""
        if self.path(name).exists():
            log.info(f"The token cache's {self.path(name)} is damaged, and is made again.")
        pauses = _pauses()
        while not self._make_unclaimed([name], make, checked.is_intact):
            time.sleep(next(pauses))
        self._remove_unfinished([name])

    def take_from(self, other: "TokenCache") -> None:
        """Adds another cache's files. Within one disk they are hard links, as no file is ever changed in place."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in other._listed() - self._listed():
            if not name.startswith("."):  # a lock, or an unfinished file
                with contextlib.suppress(OSError):  # what cannot be taken is made again
                    _link_or_copy(other.folder / name, self.folder / name)

    def remove_unused(self) -> None:
        """Deletes every file that this process has not asked for. Only a run's own cache may be cleared like this."""
        used_keys = set(map(_key, self._used))
        for name in self._listed():
            if _key(name) not in used_keys:
                with contextlib.suppress(OSError):  # tidying is not worth a job, as when NFS keeps a file that is open
                    (self.folder / name).unlink()

    def _make_unclaimed(self, names: list[str], make: Maker, is_done: Callable[[epath.Path], bool]) -> bool:
        """Makes those of the files that no other process is making. Says whether there were any."""
        self.folder.mkdir(parents=True, exist_ok=True)
        claims: dict[str, contextlib.ExitStack] = {}
        found_any = False

        def claimed() -> Iterator[str]:
            nonlocal found_any
            for name in names:
                claims[name] = contextlib.ExitStack()
                is_ours = claims[name].enter_context(self._claim(name))
                found_any |= is_ours
                if is_ours and not is_done(self.path(name)):
                    yield name
                else:
                    claims.pop(name).close()

        try:
            for name in make(claimed()):
                claims.pop(name).close()
        finally:
            for claim in claims.values():
                claim.close()
        return found_any

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[bool]:
        """Gives False if another process is making that file. The system drops a lock when its process dies."""
        with contextlib.ExitStack() as stack:
            is_ours = True
            if files.is_local(self.folder):
                path = Path(self.folder, f".{name}.lock")
                try:
                    import fcntl

                    fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(path.unlink, missing_ok=True)
                except BlockingIOError:
                    is_ours = False
                except (OSError, ImportError):  # a file system without locks, another user's lock file, or Windows
                    pass
            yield is_ours

    def _missing(self, names: list[str]) -> list[str]:
        self._used.update(names)
        listed = self._listed()
        return [name for name in names if name not in listed]

    def _listed(self) -> set[str]:
        return {path.name for path in self.folder.iterdir()} if self.folder.exists() else set()

    def _remove_unfinished(self, names: list[str]) -> None:
        """Deletes what killed processes left of files that are now whole."""
        if files.is_local(self.folder):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # another process's, or another user's
                files.remove_partial(self.folder, set(names))


def _link_or_copy(source: epath.Path, target: epath.Path) -> None:
    if files.is_local(source) and files.is_local(target):
        with contextlib.suppress(OSError):  # another disk, or one without links
            Path(target).hardlink_to(source)
            return
    files.copy(source, target)


def _pauses() -> Iterator[float]:
    """How long to wait before each new look at what other processes are making."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(1.25 * pause, LONGEST_PAUSE_SECONDS)


def _key(name: str) -> str:
    """The hash in the name of a file, and in those of its lock and its unfinished copies."""
    return name.removeprefix(".").partition(".")[0]


def _exists(path: epath.Path) -> bool:
    return path.exists()
