"""Orbax checkpoints of the parameters and the optimizer state. A checkpoint counts only once it is whole."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from transformer_jax.errors import InputError, first_line
from transformer_jax.storage.native import reading

ITEMS = ("params", "optimizer")


def saved_steps(directory: epath.Path) -> list[int]:
    if not directory.exists():
        return []
    steps = (path for path in directory.iterdir() if path.name.isdecimal() and ocp.utils.is_checkpoint_finalized(path))
    return sorted(int(path.name) for path in steps)


class Checkpoints:
    """Saves in the background. Every host must make the same calls."""

    def __init__(self, directory: epath.Path, keep: int, also_keep: Collection[int] = ()) -> None:
        self.directory = directory
        policies = ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(keep), policies.CustomSteps(list(also_keep))])
        options = ocp.CheckpointManagerOptions(preservation_policy=kept, cleanup_tmp_directories=True)
        self.manager = ocp.CheckpointManager(directory, options=options, item_names=ITEMS)

    def save(self, step: int, params: PyTree, optimizer: PyTree) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in zip(ITEMS, (params, optimizer), strict=True)}
        with self._writing():
            self.manager.save(step, args=ocp.args.Composite(**items), force=True)

    def restore(self, step: int, params: PyTree, optimizer: PyTree) -> tuple[PyTree, PyTree]:
        """Reads into the shapes and shardings given, whatever mesh wrote it."""
        items = {name: ocp.args.StandardRestore(tree) for name, tree in zip(ITEMS, (params, optimizer), strict=True)}
        with reading(self.directory / str(step)):
            restored = self.manager.restore(step, args=ocp.args.Composite(**items))
        return restored["params"], restored["optimizer"]

    def close(self) -> None:
        with self._writing():
            self.manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = "No space left on device" if "No space left" in str(error) else first_line(error)
            raise InputError(
                f"cannot save a checkpoint in {self.directory} ({cause}); the earlier ones are intact"
            ) from None


def average_params(directory: epath.Path, steps: Sequence[int]) -> PyTree:
    """The mean of those checkpoints' parameters, read on this host alone."""
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    reader = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)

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
