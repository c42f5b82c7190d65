"""`tj.train` and `tj.load`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
from jax.sharding import Mesh

from transformer_jax.config.recipes import ConfigSource, read_draft
from transformer_jax.config.schema import MeshConfig, inference_dtype
from transformer_jax.errors import InputError
from transformer_jax.inference.checks import checked_path
from transformer_jax.inference.ensemble import Ensemble
from transformer_jax.inference.model import Model
from transformer_jax.models import ModuleFactory
from transformer_jax.parallel import hosts
from transformer_jax.parallel.mesh import AXES, make_mesh
from transformer_jax.storage.model_io import load_model, open_model
from transformer_jax.storage.modules import checked_factory
from transformer_jax.storage.saved import SavedModel
from transformer_jax.training.callbacks import Callback

if TYPE_CHECKING:
    from transformer_jax.training.parts import LossFunction, Optimizer

DTYPES = ("auto", "float32", "bfloat16", "int8")


def train(
    config: ConfigSource,
    workdir: str | os.PathLike,
    module: ModuleFactory | None = None,
    loss: "LossFunction | None" = None,
    optimizer: "Optimizer | Callable[[int], Optimizer] | None" = None,
    callbacks: Iterable[Callback] = (),
    trainable: Callable[[str], bool] | None = None,
) -> Model:
    """Trains a model in a run folder, or resumes the run that is there, and returns its finished model.

    Args:
        config: A recipe's name, the path of a config file, or a ConfigDict.
        workdir: The run folder.
        module: A function from the `ModelConfig` to a Linen module, in place of our Transformer.
        loss: A function `(module, params, batch, seeds)` that gives the mean loss, weighted by `batch.weights`.
        optimizer: An Optax transformation, or a function from the run's number of steps to one.
        callbacks: Instances of `Callback`.
        trainable: A function that is true for the path of each parameter to train, such as "embedding/tokens".

    Raises:
        TrainingInterrupted: Ctrl-C or SIGTERM stopped the run. It has a checkpoint, and the same call resumes it.
        InputError: A setting, a file or an argument is wrong, or the folder holds a different run.
    """
    draft = read_draft(config)
    workdir = checked_path(workdir, "the run folder")
    hosts.require_joined()
    with _root_logger_left_alone(), jax.set_mesh(None):  # the run has its own mesh, whatever the caller has set
        from transformer_jax.training import driver, parts  # Orbax is slow to import, and logs as it loads

        driver.train(draft, workdir, parts.Parts(checked_factory(module), loss, optimizer, trainable), callbacks)
    may_be_large = jax.device_count() > 1
    factory = checked_factory(module)
    saved = _open(workdir, factory, base=None, in_memory=not may_be_large)
    dtype = inference_dtype(draft.values["model.dtype"])
    return _model(saved, dtype, None, draft.values["kernels.tune"], factory)


def load(
    name: str | os.PathLike | Sequence[str | os.PathLike],
    dtype: str = "auto",
    mesh: Mapping[str, int] | None = None,
    tune: bool = True,
    module: ModuleFactory | None = None,
    base: str | os.PathLike | None = None,
) -> Model:
    """Opens a run folder, RUN@STEP, an exported folder, a Hugging Face or PEFT folder, or `hf:NAME`.

    Args:
        name: The model, or a list of translators with one vocabulary, which then work as an `Ensemble`.
        dtype: That of the matmuls: "float32", "bfloat16", or "auto" for bfloat16 on accelerators only.
            "int8" rounds the matrices to 8 bits as they are read, and computes all else as "auto" does.
        mesh: Sizes for training's axes, as in `{"tensor": 4}`, to use all devices. The default is one device.
            On a mesh, the first call moves the weights from their files to the devices, and no host holds them all.
        tune: Whether an accelerator's kernels are checked and timed at each new shape of input.
        module: A function from the `ModelConfig` to a Linen module that the weights fit. A model that was trained with
            its own module needs it.
        base: Where the base of a LoRA run or a PEFT adapter is, if it has moved.
    """
    if isinstance(name, list | tuple):
        members = [load(member, dtype, mesh, tune, module, base) for member in name]
        return members[0] if len(members) == 1 else Ensemble(members, names=list(map(str, name)))
    if dtype not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    devices = None if mesh is None else _mesh_from(mesh)
    factory = checked_factory(module)
    base = None if base is None else checked_path(base, "the base")
    name = checked_path(name, "the model")
    if dtype == "int8":
        with _root_logger_left_alone():
            return _model(open_model(name, module=factory, base=base, for_later=False), dtype, devices, tune, factory)
    saved = _open(name, factory, base, in_memory=mesh is None)
    return _model(saved, dtype, devices, tune, factory)


def _open(name: str, factory: ModuleFactory, base: str | None, in_memory: bool) -> SavedModel:
    with _root_logger_left_alone():
        return (load_model if in_memory else open_model)(name, module=factory, base=base)


def _model(saved: SavedModel, dtype: str, mesh: Mesh | None, tune: bool, factory: ModuleFactory) -> Model:
    is_int8 = dtype == "int8"
    config = dataclasses.replace(saved.config, dtype="auto" if is_int8 else dtype)  # type: ignore[arg-type]
    return Model(dataclasses.replace(saved, config=config), mesh, tune, factory, is_int8)


def _mesh_from(sizes: Mapping[str, int]) -> Mesh:
    if not isinstance(sizes, Mapping):
        raise InputError(f'a mesh gives the size of each axis, as {{"tensor": 4}} does, and cannot be {sizes!r}')
    if wrong := [axis for axis in sizes if axis not in AXES]:
        raise InputError(f"a mesh has no axis {wrong[0]!r}: its axes are {', '.join(AXES)}")
    try:
        axes = MeshConfig(**sizes)
    except ValueError as error:
        raise InputError(f"mesh.{error}") from None
    return make_mesh(**dataclasses.asdict(axes))


@contextlib.contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """Orbax logs through absl, which configures a root logger that has no handler. So that one gets a stand-in."""
    stand_in = logging.NullHandler() if logging.root.handlers else logging.lastResort
    assert stand_in
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
