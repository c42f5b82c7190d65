"""One update, as a pure function of the state, a batch and the step's number."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, PyTree

from transformer_jax.config.schema import Config
from transformer_jax.data.dataset import Batch
from transformer_jax.data.masking import Masking
from transformer_jax.kernels.devices import compiler_options
from transformer_jax.kernels.dropout import Seeds, fold
from transformer_jax.kernels.tuning import Tuner
from transformer_jax.models import build, initial_params
from transformer_jax.parallel import sharding
from transformer_jax.training.optimizers import make_optimizer, schedule
from transformer_jax.weights.partitioning import state_shardings


class TrainState(NamedTuple):
    params: PyTree
    optimizer: PyTree


class Metrics(NamedTuple):
    loss: Float[Array, ""]  # per scored token, with smoothing and R-Drop
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]


Update = Callable[[TrainState, Batch, ArrayLike], tuple[TrainState, Metrics]]


@dataclasses.dataclass(frozen=True)
class Trainer:
    config: Config
    steps: int
    mesh: Mesh
    masking: Masking | None = None

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self.config.optimizer, self.config.model, self.steps)

    def _initial_state(self, params: PyTree | None = None) -> TrainState:
        params = params or initial_params(self.config.model, jax.random.key(self.config.train.seed))
        return TrainState(params, self.optimizer.init(params))

    @functools.cached_property
    def shardings(self) -> TrainState:
        return jax.tree.map(lambda x: x.sharding, self.abstract_state)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        shapes = jax.eval_shape(self._initial_state)
        shardings = state_shardings(shapes, self.mesh)
        return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)

    def initial_state(self, params: PyTree | None = None) -> TrainState:
        """Born sharded: no device ever holds more than its part."""
        if params is not None:
            params = sharding.put(params, self.shardings.params)
        return jax.jit(self._initial_state, out_shardings=self.shardings)(params)

    def gradients(self, params: PyTree, batch: Batch, step: ArrayLike) -> tuple[Array, PyTree]:
        """The loss per scored token of the whole batch, and its gradient."""
        train = self.config.train
        seeds = fold(fold(jnp.uint32(train.seed), step), jnp.arange(len(batch.labels)))
        if self.masking:
            batch = self.masking(batch, fold(seeds, -1))
        batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1))

        @jax.value_and_grad
        def loss(params: PyTree, batch: Batch, seeds: Seeds) -> Array:
            arguments = *batch, train.label_smoothing, train.rdrop, seeds
            losses: Any = build(self.config.model).apply({"params": params}, *arguments, method="loss")
            return losses.objective

        if train.accumulate == 1:
            return loss(params, batch, seeds)
        # Every n-th row, so that each microbatch lies on all the devices.
        micro = jax.tree.map(lambda x: x.reshape(-1, train.accumulate, *x.shape[1:]).swapaxes(0, 1), (batch, seeds))
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        return lax.scan(lambda total, x: (jax.tree.map(jnp.add, total, loss(params, *x)), None), zeros, micro)[0]

    def _update(self, state: TrainState, batch: Batch, step: Array) -> tuple[TrainState, Metrics]:
        loss, gradients = self.gradients(state.params, batch, step)
        gradients = lax.with_sharding_constraint(gradients, self.shardings.params)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.params)
        rate = schedule(self.config.optimizer, self.config.model.width, self.steps)(step)
        metrics = Metrics(loss, optax.tree.norm(gradients), rate)
        return TrainState(optax.apply_updates(state.params, updates), optimizer), metrics

    def compile(self, batch: Batch, tuner: Tuner | None = None) -> Update:
        """The update for batches of this shape. It consumes the state that it is given.

        Without a tuner, each kernel is the best guess.
        """
        rows, everywhere = NamedSharding(self.mesh, sharding.ROWS), NamedSharding(self.mesh, PartitionSpec())
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows), batch)
        step = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
        update = jax.jit(self._update, donate_argnums=0, out_shardings=(self.shardings, everywhere))
        trace = functools.partial(update.trace, self.abstract_state, shapes, step)
        with jax.set_mesh(self.mesh):
            traced = tuner.traced(trace) if tuner else trace()
            return traced.lower().compile(compiler_options())
