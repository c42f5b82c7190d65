"""A branch's own copy of its parent's checkpoint, and of the reports up to it."""

import collections
import contextlib
import logging
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.parallel import hosts
from transformer_jax.storage import checkpoints
from transformer_jax.storage.model_io import split_step
from transformer_jax.storage.native import reading
from transformer_jax.storage.run import RunFolder
from transformer_jax.training import branching, fit, skipping
from transformer_jax.training.job import Job
from transformer_jax.training.reporting import json_lines
from transformer_jax.training.step import Trainer
from transformer_jax.weights.padding import is_padded

log = logging.getLogger(__name__)


def inherit(job: Job, trainer: Trainer, run: RunFolder) -> None:
    """Gives a branch its first checkpoint. Every host reads and writes its own shards, and the parent is only read."""
    assert job.description.run
    name = job.config.train.branch_from
    folder_name, step = split_step(job.description.run.absolute_names[branching.SETTING])
    assert step
    if step >= job.steps:
        raise InputError(f"a branch from {name} has no step to take in a run of {job.steps:,}: raise train.steps")
    parent = RunFolder(folder_name)
    abstract = trainer.abstract_state
    fit.check_state_fits(abstract)

    def read() -> tuple[PyTree, PyTree]:
        params = checkpoints.restore(parent.checkpoints, step, "params", like=job.stored_params(abstract))
        return params, _restore_optimizer(parent, step, abstract.optimizer, name)

    params, optimizer = hosts.on_all(read)
    optimizer = _with_own_hyperparameters(optimizer, trainer)
    hosts.on_leader(lambda: _copy_reports(parent, step, run))  # first, so that the checkpoint is never without them
    with contextlib.closing(checkpoints.CheckpointWriter(run.checkpoints)) as writer:
        writer.save(step, params, optimizer, keep=())
        writer.wait()
        hosts.on_leader(writer.take_completed)
    log.info(f"Branching from {name}, with its optimizer's state and its place in the data.")


def _copy_reports(parent: RunFolder, step: int, run: RunFolder) -> None:
    if parent.kernels.exists():  # other kernels would round differently
        files.copy(parent.kernels, run.kernels)
    skipping.write_skipped(run, skipping.read_skipped(parent, step))
    files.write(run.metrics, json_lines(parent.read_metrics(step)))


def _restore_optimizer(parent: RunFolder, step: int, like: PyTree, name: str) -> PyTree:
    """The parent's optimizer state in the structure of `like`.

    A clip or a weight decay has no arrays of its own, but adding one moves the others to new places in their chain.
    """
    with reading(parent.checkpoints / str(step)):
        stored = checkpoints.stored_structure(parent.checkpoints / str(step) / "optimizer")
    stored_keys = _keys(checkpoints.by_path(stored))
    leaves, structure = jax.tree.flatten(like, is_leaf=is_padded)
    wanted = dict(zip(_keys(checkpoints.by_path(like)), leaves, strict=True))
    if unmatched := sorted({*stored_keys} ^ wanted.keys()):
        raise InputError(
            f"optimizer= keeps another state than the optimizer of {name}: only one of them has {unmatched[0][0]}. "
            f"To start from its weights alone, use train.init_from={name}."
        )
    as_stored = jax.tree.unflatten(jax.tree.structure(stored), [wanted[key] for key in stored_keys])
    restored = checkpoints.restore(parent.checkpoints, step, "optimizer", like=as_stored)
    arrays = dict(zip(stored_keys, jax.tree.leaves(restored, is_leaf=is_padded), strict=True))
    return jax.tree.unflatten(structure, [arrays[key] for key in wanted])


def _keys(paths: Iterable[str]) -> list[tuple[str, int]]:
    """Names for arrays that ignore their places in chains. "1/count" and "3/count" are the first and second "count"."""
    seen: collections.Counter[str] = collections.Counter()
    keys = []
    for path in paths:
        name = "/".join(part for part in path.split("/") if not part.isdecimal())
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _with_own_hyperparameters(state: PyTree, trainer: Trainer) -> PyTree:
    """`optax.inject_hyperparams` keeps a rate in the state, where the parent's would silence the branch's."""
    arrays = checkpoints.by_path(state)
    shardings = {path: array.sharding for path, array in arrays.items() if "hyperparams" in path.split("/")}
    if not shardings:
        return state

    def initial_values() -> dict[str, jax.Array]:
        zeros = jax.tree.map(jnp.zeros_like, trainer.state_shapes.trainable)
        initial = checkpoints.by_path(trainer.optimizer.init(zeros))
        return {path: initial[path] for path in shardings}

    arrays |= jax.jit(initial_values, out_shardings=shardings)()
    return jax.tree.unflatten(jax.tree.structure(state, is_leaf=is_padded), arrays.values())
