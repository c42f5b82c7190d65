"""The parts of a run that a user may bring, and the `Trainer` that is made of them and of a config."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.config.schema import Config, section_keys
from transformer_jax.data.batches import Batch
from transformer_jax.data.corpus import Corpus
from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.sown import ExpertLoad
from transformer_jax.models import ModuleFactory, build, initial_params, interface
from transformer_jax.models.model_config import ZERO_VECTOR
from transformer_jax.tasks import BatchLoss, Task, task_for
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.training.lora import LoraSetup
from transformer_jax.training.optimizers import make_optimizer, may_overflow, updates_made
from transformer_jax.training.own_loss import collecting_auxiliary_losses
from transformer_jax.training.per_layer import per_layer
from transformer_jax.training.schedules import schedule
from transformer_jax.training.start_row import keeping_zero_row
from transformer_jax.training.step import Scalar, Trainer

LossFunction = Callable[[nn.Module, PyTree, Batch, Seeds], BatchLoss | Scalar]
Optimizer: TypeAlias = optax.GradientTransformation | optax.MultiSteps


@dataclasses.dataclass(frozen=True)
class Parts:
    """The arguments of `tj.train` that replace a part of the run. The defaults leave all to the config."""

    module: ModuleFactory = build
    loss: LossFunction | None = None
    optimizer: Optimizer | Callable[[int], Optimizer] | None = None
    trainable: Callable[[str], bool] | None = None

    def __post_init__(self) -> None:
        if not (self.loss is None or interface.takes(self.loss, "module", "params", "batch", "seeds")):
            raise InputError(f"loss must be a function of (module, params, batch, seeds), not {self.loss!r}")
        if not (self.trainable is None or callable(self.trainable)):
            raise InputError(f"trainable must be a function of a parameter's path, not {self.trainable!r}")

    def is_trainable(self, path: str) -> bool:
        return self.trainable is None or bool(self.trainable(path))

    @property
    def replaced_settings(self) -> dict[str, str]:
        """The settings that these parts leave with nothing to do, each with the argument that replaces it."""
        replaced: dict[str, str] = {}
        if self.optimizer is not None:
            replaced |= dict.fromkeys(section_keys("optimizer"), "optimizer")
        if self.loss is not None:
            replaced |= dict.fromkeys(("train.label_smoothing", "train.rdrop"), "loss")
        return replaced

    def optimizer_for(self, steps: int) -> optax.GradientTransformationExtraArgs:
        """The user's optimizer, for a run of that many steps."""
        optimizer: Any = self.optimizer
        if inspect.isfunction(optimizer) and str(optimizer.__module__).startswith("optax."):
            # It would take the number of steps for its learning rate.
            raise InputError(f"optimizer is optax.{optimizer.__name__} itself: call it, with a learning rate")
        if callable(optimizer):
            optimizer = optimizer(steps)
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(
                "optimizer must be an Optax transformation, such as optax.adam(1e-3), or a function from the number "
                f"of steps to one, not {type(optimizer).__name__}"
            )
        return per_layer(optax.with_extra_args_support(optimizer))


def training_task(config: Config, tokenizer: Tokenizer, corpus: Corpus | None = None) -> Task:
    """The config's task on a corpus, with its settings for the loss and for masking."""
    train = config.train
    return task_for(
        config.model,
        tokenizer,
        label_smoothing=train.label_smoothing,
        rdrop=train.rdrop,
        mask_rate=train.mask_rate,
        corpus=corpus,
    )


def make_trainer(config: Config, task: Task, steps: int, mesh: Mesh, parts: Parts) -> Trainer:
    """The trainer for a run of `steps` steps."""
    module = parts.module(config.model)
    lora = LoraSetup(config, parts.module) if config.train.lora_rank else None
    initialise = functools.partial(initial_params, config.model, module=parts.module)

    def loss(params: PyTree, batch: Batch, seeds: Seeds) -> tuple[Scalar, ExpertLoad]:
        if lora:
            params = lora.for_module(params)
        if parts.loss is None:
            result = task.loss(module, params, batch, seeds)
            return result.objective, result.expert_load
        return _weighted_sum(parts.loss, module, params, batch, seeds), ()

    rate = schedule(config.optimizer, config.model.width, steps)

    def learning_rate(optimizer_state: PyTree) -> Scalar | None:
        if parts.optimizer is None:
            return rate(updates_made(optimizer_state))
        return _injected_learning_rate(optimizer_state)

    if parts.optimizer is None:
        optimizer = make_optimizer(config.optimizer, rate, config.model.compute_dtype)
    else:
        optimizer = parts.optimizer_for(steps)
    optimizer = optax.with_extra_args_support(optimizer)
    if config.model.start_token != ZERO_VECTOR:
        optimizer = keeping_zero_row(optimizer, config.model.start_token)
    return Trainer(
        initialise=lora.initial_params if lora else initialise,
        augment=task.augment,
        loss=loss,
        optimizer=optimizer,
        may_overflow=parts.optimizer is not None or may_overflow(config.optimizer),
        learning_rate=learning_rate,
        is_trainable=lora.is_trainable if lora else parts.is_trainable,
        mesh=mesh,
        seed=config.train.seed,
        accumulate=config.train.accumulate,
    )


def _weighted_sum(mean_loss: LossFunction, module: nn.Module, params: PyTree, batch: Batch, seeds: Seeds) -> Scalar:
    """A microbatch's part of the whole batch's loss, from a user's loss, which expects weights that sum to 1."""
    share = batch.weights.sum()
    # A microbatch with nothing to score counts for nothing, but must not make the user's loss divide by zero.
    weights = jnp.where(share > 0, batch.weights, 1)
    with collecting_auxiliary_losses(module, params, batch, seeds):
        result = mean_loss(module, params, batch._replace(weights=weights / weights.sum()), seeds)
    mean = result.objective if isinstance(result, BatchLoss) else result
    if getattr(mean, "shape", None) != ():
        found = f"an array of the shape {mean.shape}" if hasattr(mean, "shape") else type(mean).__name__
        raise InputError(f"loss must return one number, the mean weighted by batch.weights, not {found}")
    return share * mean


def _injected_learning_rate(optimizer_state: PyTree) -> Scalar | None:
    """The rate that `optax.inject_hyperparams` has just used, if the state holds exactly one."""
    rates = [
        value
        for path, value in jax.tree.leaves_with_path(optimizer_state)
        if jax.tree_util.keystr(path).endswith(".hyperparams['learning_rate']")
    ]
    return rates[0] if len(rates) == 1 and rates[0].ndim == 0 else None
