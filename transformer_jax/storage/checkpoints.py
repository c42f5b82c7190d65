"""Orbax checkpoints of the parameters and the optimizer state. A checkpoint counts only once it is whole."""

import collections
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
    """The steps that have a whole checkpoint, in order."""
    if not directory.exists():
        return []
    steps = (path for path in directory.iterdir() if path.name.isdecimal() and ocp.utils.is_checkpoint_finalized(path))
    return sorted(int(path.name) for path in steps)


def delete_except(directory: epath.Path, keep: Collection[int]) -> None:
    """Deletes the checkpoints of all other steps."""
    for step in saved_steps(directory):
        if step not in keep:
            path = directory / str(step)
            if files.is_local(path):  # a kill halfway through leaves nothing that looks like a checkpoint
                path.rename(path.with_name(f"{step}{DELETED}"))
            else:
                path.rmtree()
    for path in directory.glob(f"*{DELETED}"):
        path.rmtree()


class CheckpointWriter:
    """Saves checkpoints in the background, one at a time. Every host must make the same calls."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        # Orbax is given no policy, so it deletes nothing: it would do so without trying the new checkpoint first.
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(directory, options=options, item_names=ITEMS)
        self._thread = futures.ThreadPoolExecutor(1)
        self._pending: futures.Future | None = None
        self._outcomes: collections.deque[int | Exception] = collections.deque()  # on the first host alone

    def save(self, step: int, params: PyTree, optimizer: PyTree, keep: Collection[int]) -> None:
        """Starts a checkpoint. Once it is whole and opens, those other than it and `keep` are deleted."""
        self.wait()
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(params), optimizer=ocp.args.StandardSave(_never_empty(optimizer))
        )
        with self._writing():
            self._manager.save(step, args=items, force=True)
        self._pending = self._thread.submit(self._delete_when_saved, step, keep)

    def wait(self) -> None:
        """Waits for the checkpoint that is being saved, if any."""
        pending, self._pending = self._pending, None
        if pending:
            with self._writing():
                pending.result()

    def take_completed(self) -> int | None:
        """On the first host, the step of a checkpoint that has become whole since the last call.

        It raises if that checkpoint did not open, or an old one could not be deleted.
        """
        outcome = self._outcomes.popleft() if self._outcomes else None
        if isinstance(outcome, Exception):
            with self._writing():
                raise outcome
        return outcome

    def close(self) -> None:
        with self._writing(), self._thread, contextlib.closing(self._manager):
            self.wait()

    def _delete_when_saved(self, step: int, keep: Collection[int]) -> None:
        self._manager.wait_until_finished()
        if jax.process_index() != 0:
            return
        try:
            if not opens(self._directory, step):
                aside = set_aside(self._directory, step)
                raise ValueError(f"that of step {step} does not open, and is now {aside.name}")
            delete_except(self._directory, {step, *keep})
        except (OSError, ValueError) as error:
            self._outcomes.append(error)
        else:
            self._outcomes.append(step)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = "No space left on device" if "No space left" in str(error) else first_line(error)
            raise InputError(
                f"cannot save a checkpoint in {self._directory} ({cause}); the earlier ones are intact"
            ) from None


def _never_empty(tree: PyTree) -> PyTree:
    """Orbax cannot store a tree with no array in it, such as the state of plain SGD."""
    return tree if jax.tree.leaves(tree) else {"empty": 0}


def _this_host_alone() -> ocp.options.MultiprocessingOptions:
    """Makes a reader wait for no other host."""
    here = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})


def _reader() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=_this_host_alone())


def restore(directory: epath.Path, step: int, item: str, like: PyTree) -> PyTree:
    """One of a checkpoint's ITEMS, in the shapes and shardings of `like`, whatever mesh wrote it."""
    if not jax.tree.leaves(like):
        return like
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=_this_host_alone())
    with reading(directory / str(step)):
        return handler.restore(directory / str(step) / item, args=ocp.args.StandardRestore(abstract))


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
    """The float32 mean of some trees. They are summed in float64, one at a time."""
    total = jax.tree.map(lambda x: np.array(x, np.float64), next(trees))
    count = 1
    for tree in trees:
        jax.tree.map(lambda sum_, x: np.add(sum_, x, out=sum_), total, tree)
        count += 1
    return jax.tree.map(lambda sum_: np.asarray(sum_ / count, np.float32), total)
