"""Orbax checkpoints of the parameters and the optimizer state. A checkpoint counts only once it is whole."""

import collections
import contextlib
import itertools
import math
from collections.abc import Collection, Iterator
from concurrent import futures
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.errors import InputError, first_line
from transformer_jax.storage.saved import reading
from transformer_jax.weights.lazy import matrix_stack_axes
from transformer_jax.weights.padding import is_padded, unwrapped

ITEMS = ("params", "optimizer")
DELETED = ".deleted"
COMMITTED = "commit_success.txt"  # Orbax's mark on a whole checkpoint in a bucket, where a folder cannot be renamed
EMPTY = "empty"
TRUE_SHAPES = "true_shapes"  # in an item's own metadata: the shape of each array that is stored with padding
LARGE_LAYER = 2**20  # elements. Such layers, or experts, are stored one by one, so that each can be read alone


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
                (path / COMMITTED).unlink(missing_ok=True)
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
        items = ocp.args.Composite(params=_save_arguments(params), optimizer=_save_arguments(_never_empty(optimizer)))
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


def _save_arguments(tree: PyTree) -> ocp.args.StandardSave:
    def chunking(array: jax.Array) -> ocp.SaveArgs:
        shape = np.shape(array)
        stacked_axes = range(matrix_stack_axes(shape))
        of_large_parts = [axis for axis in stacked_axes if math.prod(shape[axis + 1 :]) >= LARGE_LAYER]
        return ocp.SaveArgs(shard_axes=tuple(of_large_parts))

    padded = {path: list(node.shape) for path, node in by_path(tree).items() if is_padded(node)}
    arrays = unwrapped(tree)
    return ocp.args.StandardSave(arrays, jax.tree.map(chunking, arrays), {TRUE_SHAPES: padded} if padded else None)


def by_path(tree: PyTree) -> dict[str, Any]:
    """A tree's arrays, in order, under the paths that they have in a checkpoint."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_padded)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _never_empty(tree: PyTree) -> PyTree:
    """Orbax cannot store a tree with no array in it, such as the state of plain SGD."""
    return tree if jax.tree.leaves(tree) else {EMPTY: 0}


def _this_host_alone() -> ocp.options.MultiprocessingOptions:
    """Makes a reader wait for no other host."""
    here = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})


def _reader() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=_this_host_alone())


def stored_shapes(item: epath.Path) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays in the folder of one of a checkpoint's ITEMS, by path and without any padding."""
    metadata = _reader().metadata(item)
    shapes = {path: array.shape for path, array in by_path(metadata.tree).items()}
    shapes |= (metadata.custom_metadata or {}).get(TRUE_SHAPES, {})
    return {path: tuple(shape) for path, shape in shapes.items()}


def stored_structure(item: epath.Path) -> PyTree:
    """The tree in the folder of one of a checkpoint's ITEMS, as lists and dicts with a leaf for each array."""
    tree = _reader().metadata(item).tree
    return None if by_path(tree).keys() == {EMPTY} else tree


def open_store(item: epath.Path) -> tensorstore.KvStore:
    """The store of the chunks in the folder of one of a checkpoint's ITEMS."""
    base = {"driver": "file", "path": f"{item}/"} if files.is_local(item) else f"{item}/"
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()


def restore(directory: epath.Path, step: int, item: str, like: PyTree) -> PyTree:
    """One of a checkpoint's ITEMS, in the shapes, shardings and padding of `like`, whatever mesh wrote it."""
    if not jax.tree.leaves(like):
        return like
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), unwrapped(like))
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=_this_host_alone())
    folder = directory / str(step) / item
    with reading(directory / str(step)):
        stored = stored_shapes(folder)
        for path, array in by_path(like).items():
            if stored.get(path, array.shape) != array.shape:
                raise ValueError(f"{path} is stored as {stored[path]} and needed as {array.shape}")
        # Where the shapes still differ, it is by padding, which Orbax then adds or cuts off.
        arrays = handler.restore(folder, args=ocp.args.StandardRestore(abstract, strict=False))
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(arrays))


def opens(directory: epath.Path, step: int) -> bool:
    """Whether all of a checkpoint is there. It reads the indexes, and of each file of chunks only the last byte."""
    try:
        for item in (directory / str(step) / name for name in ITEMS):
            with reading(item):
                _reader().metadata(item)
                base = open_store(item).base
                assert base is not None
                ends: dict[str, int] = {}
                for file, end in _chunk_ends(base):
                    ends[file] = max(end, ends.get(file, 0))
                last_bytes = [tensorstore.ocdbt.dump(base, f"{file}:{end - 1}:1") for file, end in ends.items()]
                for last_byte in last_bytes:
                    last_byte.result()
    except InputError:
        return False
    return True


def _chunk_ends(base: tensorstore.KvStore) -> Iterator[tuple[str, int]]:
    """Yields the file that holds each chunk and the offset of its end, from the tree that is the store's index."""
    manifest = tensorstore.ocdbt.dump(base).result()
    nodes = [manifest["versions"][-1]["root"]]
    while nodes:
        for entry in tensorstore.ocdbt.dump(base, nodes.pop()["location"]).result()["entries"]:
            if "location" in entry:
                nodes.append(entry)
            elif "indirect_value" in entry:  # a small chunk lies in the index itself
                file, offset, length = entry["indirect_value"].rsplit(":", 2)
                yield file, int(offset) + int(length)


def set_aside(directory: epath.Path, step: int) -> epath.Path:
    """Renames a checkpoint, so that no run resumes from it or deletes it."""
    names = (directory / f"{step}.damaged{number or ''}" for number in itertools.count())
    aside = next(path for path in names if not path.exists())
    (directory / str(step)).rename(aside)
    return aside
