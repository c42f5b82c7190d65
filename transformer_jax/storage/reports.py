"""Writing the small files that change between steps, such as metrics.jsonl, without making a step wait for a bucket."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from etils import epath

from transformer_jax import files
from transformer_jax.errors import InputError

UPLOAD_SECONDS = 10.0


class Reports:
    """Writes each report at once, as suits a disk. `check_lock` raises if this job may no longer write."""

    def __init__(self, check_lock: Callable[[], None]) -> None:
        self._check_lock = check_lock

    def write(self, path: epath.Path, content: bytes) -> None:
        self._check_lock()
        files.write(path, content)

    def append(self, path: epath.Path, content: bytes) -> None:
        """Adds to a report that was begun with `write`."""
        self._check_lock()
        with path.open("ab") as file:
            file.write(content)

    def flush(self) -> None:
        """Returns once all that was written is stored."""

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Within this block, a write may return before it is stored, and only `flush` reports a failure."""
        yield


class BucketReports(Reports):
    """Keeps the reports in memory, as an object cannot grow, and uploads those that have changed."""

    def __init__(self, check_lock: Callable[[], None]) -> None:
        super().__init__(check_lock)
        self._contents: dict[epath.Path, bytearray] = {}
        self._changed: set[epath.Path] = set()
        self._editing = threading.Lock()
        self._uploading = threading.Lock()
        self._is_in_background = False

    def write(self, path: epath.Path, content: bytes) -> None:
        with self._editing:
            self._contents[path] = bytearray(content)
            self._changed.add(path)
        self._after_change()

    def append(self, path: epath.Path, content: bytes) -> None:
        with self._editing:
            self._contents[path] += content
            self._changed.add(path)
        self._after_change()

    def flush(self) -> None:
        with self._uploading:
            with self._editing:
                due = {path: bytes(self._contents[path]) for path in self._changed}
            for path, content in due.items():
                super().write(path, content)
                with self._editing:
                    if self._contents[path] == content:
                        self._changed.remove(path)

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        is_done = threading.Event()
        uploader = threading.Thread(target=self._keep_uploading, args=[is_done], daemon=True)
        uploader.start()
        self._is_in_background = True
        try:
            yield
        finally:
            self._is_in_background = False
            is_done.set()
            uploader.join()
            self._try_to_flush()

    def _after_change(self) -> None:
        if not self._is_in_background:
            self.flush()

    def _keep_uploading(self, is_done: threading.Event) -> None:
        while not is_done.wait(UPLOAD_SECONDS):
            self._try_to_flush()

    def _try_to_flush(self) -> None:
        with contextlib.suppress(OSError, InputError):  # the next `flush` raises a fault that lasts
            self.flush()
