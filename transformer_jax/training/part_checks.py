"""Checks on a user's `Parts`: that they suit the settings, and that a run resumes with those that it began with.

Code is never stored. A run records only enough about each part to notice another.
"""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax import lax
from jaxtyping import Array, PyTree

from transformer_jax.config.schema import Config
from transformer_jax.errors import DifferentRunError, InputError
from transformer_jax.models import param_shapes
from transformer_jax.storage import modules
from transformer_jax.storage.native import Description, OptimizerRecord, PartsRecord
from transformer_jax.training.parts import Parts
from transformer_jax.training.step import split
from transformer_jax.weights.roles import Use, roles

log = logging.getLogger(__name__)

PROBE_RUN_LENGTH = 1_000_000  # fixed, so that a longer run's optimizer is still the same one
PROBE_STEPS = 8
PROBE_TOLERANCE = 0.02  # far above the rounding of another machine


def refuse_replaced_settings(chosen: Mapping[str, Any], parts: Parts) -> None:
    """Raises for a setting that the user chose and that one of their parts would silence."""
    for key, argument in parts.replaced_settings.items():
        if chosen.get(key):  # zero and none ask for nothing
            raise InputError(f"{key}={chosen[key]} would have no effect: {argument}= takes its place. Leave it out.")


def check_muon(config: Config, chosen: Mapping[str, Any], trainable: PyTree) -> None:
    """Muon is for the matrices of our stacked layers, and leaves all other parameters to Adam."""
    if config.optimizer.name != "muon" or any(role.is_layer_matrix for role in jax.tree.leaves(roles(trainable))):
        return
    reason = "no trainable parameter is a matrix of stacked layers"
    if "optimizer.name" in chosen:
        raise InputError(f"optimizer.name=muon would have no effect: {reason}. Use adamw, or pass optimizer=.")
    log.info(f"The optimizer is AdamW, and not the recipe's Muon: {reason}.")


def check_embedding_rate(chosen: Mapping[str, Any], trainable: PyTree) -> None:
    """Refuses a rate that the user chose for token tables, if none is trained."""
    rate = chosen.get("optimizer.embedding_rate", 1)
    if rate != 1 and not any(role.use is Use.TOKEN_TABLE for role in jax.tree.leaves(roles(trainable))):
        raise InputError(f"optimizer.embedding_rate={rate} would have no effect: no token table is trained")


def record_parts(parts: Parts, config: Config) -> PartsRecord:
    """What a run stores about its loss, its optimizer and its frozen parameters."""
    if config.train.lora_rank and parts.trainable:
        raise InputError("train.lora_rank and trainable= both say which parameters train: leave one of them out")
    loss = None if parts.loss is None else modules.describe(parts.loss)
    if parts.optimizer is None and parts.trainable is None:
        return PartsRecord(loss)
    trainable, frozen = split(param_shapes(config.model, parts.module), parts.is_trainable)
    frozen_paths = sorted(traverse_util.flatten_dict(frozen, sep="/"))
    _refuse_single_layers(parts, trainable, frozen)
    if not trainable:
        raise InputError(f"trainable= picks no parameter. Their paths are: {', '.join(frozen_paths)}")
    if parts.optimizer is None:
        return PartsRecord(loss, None, frozen_paths)
    optimizer = parts.optimizer_for(PROBE_RUN_LENGTH)
    record = OptimizerRecord(_state_digest(optimizer, trainable), _probe(optimizer, trainable))
    return PartsRecord(loss, record, frozen_paths)


def _refuse_single_layers(parts: Parts, *trees: PyTree) -> None:
    """An optimizer and an interceptor see paths with `layers_0`, so a user may well try them in `trainable` too."""
    for tree in trees:
        for path, array in traverse_util.flatten_dict(tree, sep="/").items():
            layers = range(len(array) if "/layers/" in path and array.ndim else 0)
            if len({parts.is_trainable(path.replace("/layers/", f"/layers_{layer}/")) for layer in layers}) > 1:
                raise InputError(
                    f"trainable= picks single layers, but {path} is one array for all of them. "
                    "To train only some, give an optimizer= that masks the others, such as with optax.partition."
                )


def check_same_parts(parts: Parts, config: Config, stored: Description, run_name: str) -> None:
    """Refuses to resume a run with another module, loss, optimizer or trainable subset."""
    assert stored.run
    difference = _module_difference(parts, config, stored, run_name)
    difference = difference or _difference(stored.run.parts, record_parts(parts, config))
    if difference:
        advice = "To resume it, call tj.train with the module, loss, optimizer and trainable that it began with."
        raise DifferentRunError(run_name, difference, f"{advice} Or choose another folder.")


def _module_difference(parts: Parts, config: Config, stored: Description, run_name: str) -> str | None:
    before = stored.module
    now = modules.record_module(parts.module, config.model)
    if before is None:
        return None if now is None else f"it began with no module=, and this call has {now.name}"
    if now is None:
        return f"it began with its own module, {before.name}, which is not given"
    if mismatch := modules.first_mismatch(before.shapes, now.shapes):
        return f"it began with the module {before.name}, and this one's parameters differ ({mismatch})"
    if now.name != before.name:
        log.warning(f"{run_name} began with the module {before.name}, and goes on with {now.name}.")
    return None


def _difference(before: PartsRecord, now: PartsRecord) -> str | None:
    if before.loss != now.loss:
        default = "the task's own"
        return f"its loss= was {before.loss or default} and is now {now.loss or default}"
    if changed := sorted({*before.frozen} ^ {*now.frozen}):
        was = "frozen" if changed[0] in before.frozen else "trained"
        return f"its trainable= left {changed[0]} {was}, and this call does not"
    if before.optimizer is None:
        return None if now.optimizer is None else "it began with the config's optimizer, and this call has optimizer="
    if now.optimizer is None:
        return "it began with its own optimizer=, which is not given"
    if before.optimizer.state != now.optimizer.state:
        return "its optimizer= kept a state of another structure"
    sizes = before.optimizer.update_sizes, now.optimizer.update_sizes
    if all(sizes) and not np.allclose(*sizes, rtol=PROBE_TOLERANCE, atol=0):
        return "its optimizer= took steps of another size, as another learning rate does"
    return None


def _state_digest(optimizer: optax.GradientTransformation, trainable: PyTree) -> str:
    arrays = jax.tree.leaves_with_path(jax.eval_shape(optimizer.init, trainable))
    layout = [(jax.tree_util.keystr(path, simple=True, separator="/"), x.shape, str(x.dtype)) for path, x in arrays]
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]


def _probe(optimizer: optax.GradientTransformationExtraArgs, trainable: PyTree) -> list[float]:
    """The norms of an optimizer's first updates as it minimises a sum of squares, on tiny stand-in parameters.

    Optax keeps hyperparameters in closures, so only their effect can be compared.
    """

    def loss(params: PyTree) -> Array:
        return optax.tree.norm(params, squared=True)

    def step(carry: tuple[PyTree, PyTree], _: None) -> tuple[tuple[PyTree, PyTree], Array]:
        params, state = carry
        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state, params, value=value, grad=gradients, value_fn=loss)
        return (params, state), optax.tree.norm(updates)  # never applied, so that no rounding error can grow

    def run() -> Array:
        params = jax.tree.map(lambda x: jnp.ones([min(size, 2) for size in x.shape]), trainable)
        return lax.scan(step, (params, optimizer.init(params)), length=PROBE_STEPS)[1]

    try:
        with jax.default_matmul_precision("highest"):
            sizes = np.asarray(jax.jit(run)())
    except Exception:  # an optimizer may depend on the true shapes; any other fault of it shows in training
        return []
    return sizes.tolist() if np.isfinite(sizes).all() else []
