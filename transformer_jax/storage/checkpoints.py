"""Orbax checkpoints of the parameters and the optimizer state. A checkpoint counts only once it is whole."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from concurrent import futures

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.errors import InputError, first_line
from transformer_jax.storage.native import reading

ITEMS = ("params", "optimizer")
DELETED = ".deleted"


def saved_steps(directory: epath.Path) -> list[int]:
    if not directory.exists():
        return []
    steps = (path for path in directory.iterdir() if path.name.isdecimal() and ocp.utils.is_checkpoint_finalized(path))
    return sorted(int(path.name) for path in steps)


def delete_except(directory: epath.Path, keep: Collection[int]) -> None:
    for step in saved_steps(directory):
        if step not in keep:
            path = directory / str(step)
            if files.is_local(path):  # a kill halfway through leaves nothing that looks like a checkpoint
                path.rename(path.with_name(f"{step}{DELETED}"))
            else:
                path.rmtree()
    for path in directory.glob(f"*{DELETED}"):
        path.rmtree()


class Checkpoints:
    """Saves in the background. Every host must make the same calls."""

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory
        # Orbax is given no policy, so it deletes nothing: it would do so without trying the new checkpoint first.
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(directory, options=options, item_names=ITEMS)
        self._thread = futures.ThreadPoolExecutor(1)
        self._pending: futures.Future | None = None
        self._failure: Exception | None = None

    def save(self, step: int, params: PyTree, optimizer: PyTree, keep: Collection[int]) -> None:
        """Once it is whole and opens, the checkpoints other than it and `keep` are deleted."""
        items = {name: ocp.args.StandardSave(tree) for name, tree in zip(ITEMS, (params, optimizer), strict=True)}
        with self._writing():
            self._wait()
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)
        self._pending = self._thread.submit(self._delete_when_saved, step, keep)

    def restore(self, step: int, params: PyTree, optimizer: PyTree) -> tuple[PyTree, PyTree]:
        """Reads into the shapes and shardings given, whatever mesh wrote it."""
        items = {name: ocp.args.StandardRestore(tree) for name, tree in zip(ITEMS, (params, optimizer), strict=True)}
        with reading(self.directory / str(step)):
            restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        return restored["params"], restored["optimizer"]

    def close(self) -> None:
        with self._writing(), self._thread, contextlib.closing(self._manager):
            self._wait()

    def raise_failure(self) -> None:
        """Raises, on the first host alone, if a checkpoint did not open or an old one could not be deleted."""
        failure, self._failure = self._failure, None
        if failure:
            with self._writing():
                raise failure

    def _delete_when_saved(self, step: int, keep: Collection[int]) -> None:
        self._manager.wait_until_finished()
        if jax.process_index() != 0:
            return
        try:
            if not opens(self.directory, step):
                raise ValueError(
                    f"that of step {step} does not open, and is now {set_aside(self.directory, step).name}"
                )
            delete_except(self.directory, {step, *keep})
        except (OSError, ValueError) as error:
            self._failure = error

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = "No space left on device" if "No space left" in str(error) else first_line(error)
            raise InputError(
                f"cannot save a checkpoint in {self.directory} ({cause}); the earlier ones are intact"
            ) from None


def _reader() -> ocp.PyTreeCheckpointHandler:
    """One that waits for no other host."""
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)


def opens(directory: epath.Path, step: int) -> bool:
    """Whether all of a checkpoint can be read. It holds one chunk of an array at a time."""
    try:
        for path in (directory / str(step) / item for item in ITEMS):
            with reading(path):
                _reader().metadata(path)
                base = {"driver": "file", "path": f"{path}/"} if files.is_local(path) else f"{path}/"
                store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
                for key in store.list().result():
                    store.read(key).result()
    except InputError:
        return False
    return True


def set_aside(directory: epath.Path, step: int) -> epath.Path:
    """Renames a checkpoint, so that no run resumes from it or deletes it."""
    names = (directory / f"{step}.damaged{number or ''}" for number in itertools.count())
    aside = next(path for path in names if not path.exists())
    (directory / str(step)).rename(aside)
    return aside


def average_params(directory: epath.Path, steps: Sequence[int]) -> PyTree:
    """The mean of those checkpoints' parameters, read on this host alone."""
    reader = _reader()

    def read(step: int) -> PyTree:
        path = directory / str(step) / "params"
        with reading(path):
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(path).tree)
            return reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))

    return read(steps[0]) if len(steps) == 1 else mean(map(read, steps))


def mean(trees: Iterator[PyTree]) -> PyTree:
    """Summed in float64, one tree at a time."""
    total, count = jax.tree.map(lambda x: np.array(x, np.float64), next(trees)), 1
    for tree in trees:
        total, count = jax.tree.map(lambda a, b: np.add(a, b, out=a), total, tree), count + 1
    return jax.tree.map(lambda x: (x / count).astype(np.float32), total)
