"""The training step: one update, as a pure function of the state, a batch and the step's number.

It knows no model and no config. `training.parts.make_trainer` hands it all that it needs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from transformer_jax.data.batches import Batch
from transformer_jax.kernels.devices import compiler_options
from transformer_jax.kernels.dropout import Seeds, fold
from transformer_jax.kernels.tuning import Tuner
from transformer_jax.layers.sown import ExpertLoad
from transformer_jax.parallel import sharding
from transformer_jax.training.expert_load import load_figures
from transformer_jax.weights.padding import padded_like, unpadded, unwrapped
from transformer_jax.weights.partitioning import device_layout, shardings_of
from transformer_jax.weights.placement import place

Scalar = Float[Array, ""]

AUGMENT_SITE = -1  # gives `augment` seeds of its own, as dropout's sites count from 0


class TrainState(NamedTuple):
    """The parameters, in two trees that share no path, and the optimizer's state for the first of them."""

    trainable: PyTree
    frozen: PyTree
    optimizer: PyTree

    @property
    def params(self) -> PyTree:
        return merge(self.trainable, self.frozen)


class Metrics(NamedTuple):
    """What one step reports."""

    loss: Scalar  # per scored token
    gradient_norm: Scalar
    learning_rate: Scalar | None  # none where the optimizer does not tell
    is_skipped: Bool[Array, ""]  # the update was not finite, and the state is as it was before
    expert_load: dict[str, Scalar]  # by name, and empty for a dense model


TrainStep = Callable[[TrainState, Batch, ArrayLike], tuple[TrainState, Metrics]]


def split(params: PyTree, is_trainable: Callable[[str], bool]) -> tuple[PyTree, PyTree]:
    """The trainable and the frozen parameters, told apart by paths such as "decoder/layers/attention/out/kernel"."""
    by_path = traverse_util.flatten_dict(params, sep="/")
    trainable = {path: array for path, array in by_path.items() if is_trainable(path)}
    frozen = {path: array for path, array in by_path.items() if path not in trainable}
    return traverse_util.unflatten_dict(trainable, sep="/"), traverse_util.unflatten_dict(frozen, sep="/")


def merge(trainable: PyTree, frozen: PyTree) -> PyTree:
    """The inverse of `split`."""
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(trainable) | traverse_util.flatten_dict(frozen))


def _stays_finite(before: PyTree, after: PyTree) -> Bool[Array, ""]:
    """Whether all that was finite still is. An optimizer may start from an infinity, as a plateau schedule does."""
    checks = jax.tree.map(lambda old, new: (jnp.isfinite(new) | ~jnp.isfinite(old)).all(), before, after)
    return jnp.stack(jax.tree.leaves(checks)).all()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """Makes a training state on a mesh, and compiles the step that updates it."""

    initialise: Callable[[PRNGKeyArray], PyTree]  # gives the parameters
    augment: Callable[[Batch, Seeds], Batch]  # the task's random change to a batch, such as masking
    loss: Callable[[PyTree, Batch, Seeds], tuple[Scalar, ExpertLoad]]  # summed over the tokens, by `batch.weights`
    optimizer: optax.GradientTransformationExtraArgs
    may_overflow: bool  # whether the optimizer might make something that is not finite of a gradient that is
    learning_rate: Callable[[PyTree], Scalar | None]  # that of the update which gave an optimizer's state, for reports
    is_trainable: Callable[[str], bool]
    mesh: Mesh
    seed: int
    accumulate: int  # how many microbatches a batch is split into

    def gradients(self, params: PyTree, batch: Batch, step: ArrayLike) -> tuple[tuple[Scalar, PyTree], ExpertLoad]:
        """The whole batch's loss per scored token with its gradient for the trainable parameters, and its load."""
        trainable, frozen = split(params, self.is_trainable)

        def loss_and_gradients(batch: Batch, seeds: Seeds) -> tuple[tuple[Scalar, PyTree], ExpertLoad]:
            def loss_at(trainable: PyTree) -> tuple[Scalar, ExpertLoad]:
                return self.loss(merge(trainable, frozen), batch, seeds)

            (loss, load), gradients = jax.value_and_grad(loss_at, has_aux=True)(trainable)
            return (loss, gradients), load

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, trainable)
        return self._sum_over_microbatches(loss_and_gradients, zeros, batch, step)

    def _sum_over_microbatches(
        self,
        function: Callable[[Batch, Seeds], tuple[PyTree, ExpertLoad]],
        zeros: PyTree,
        batch: Batch,
        step: ArrayLike,
    ) -> tuple[PyTree, ExpertLoad]:
        """The sums of `function`'s two results over a step's microbatches. `zeros` has the shapes of the first."""
        batch, seeds = self._prepare(batch, step)
        if self.accumulate == 1:
            return function(batch, seeds)

        def add_microbatch(total: PyTree, microbatch: tuple[Batch, Seeds]) -> tuple[PyTree, ExpertLoad]:
            term, load = function(*microbatch)
            return jax.tree.map(jnp.add, total, term), load

        # A microbatch takes every n-th row, so that it lies on all the devices.
        microbatches = jax.tree.map(
            lambda x: x.reshape(-1, self.accumulate, *x.shape[1:]).swapaxes(0, 1), (batch, seeds)
        )
        total, loads = lax.scan(add_microbatch, zeros, microbatches)
        return total, tuple(load.sum(axis=0) for load in loads)

    def _prepare(self, batch: Batch, step: ArrayLike) -> tuple[Batch, Seeds]:
        """The batch as the loss gets it, with weights that sum to 1, and a dropout seed for each row."""
        step_seed = fold(jnp.uint32(self.seed), step)
        seeds = fold(step_seed, jnp.arange(len(batch.labels)))
        batch = self.augment(batch, fold(seeds, AUGMENT_SITE))
        return batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1)), seeds

    def update(self, state: TrainState, batch: Batch, step: Array) -> tuple[TrainState, Metrics]:
        """One training step. If its loss, gradient or update is not finite, it leaves the state as it is."""
        (loss, gradients), load = self.gradients(state.params, batch, step)
        gradients = lax.with_sharding_constraint(gradients, unwrapped(self.shardings.trainable))

        def loss_at(trainable: PyTree) -> Scalar:
            # A line search differentiates this. The loss that `gradients` gives would need second derivatives for it.
            microbatch_loss: Callable = functools.partial(self.loss, merge(trainable, state.frozen))
            if self.accumulate > 1:  # or its gradient would hold the activations of all the microbatches at once
                microbatch_loss = jax.checkpoint(microbatch_loss)
            return self._sum_over_microbatches(microbatch_loss, jnp.zeros(()), batch, step)[0]

        # Optax's names for what a plateau schedule or a line search needs. Other optimizers ignore them.
        extra = {"value": loss, "grad": gradients, "value_fn": loss_at}
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.trainable, **extra)
        before = state.trainable, state.optimizer
        after = optax.apply_updates(state.trainable, updates), optimizer

        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(loss) & jnp.isfinite(gradient_norm)
        if self.may_overflow:  # this takes another pass over the state
            is_finite &= _stays_finite(before, after)
        metrics = Metrics(loss, gradient_norm, self.learning_rate(optimizer), ~is_finite, load_figures(load))
        # A choice for each element becomes part of the optimizer's kernels. `lax.cond` would copy the state.
        trainable, optimizer = jax.tree.map(functools.partial(jnp.where, is_finite), after, before)
        return TrainState(trainable, state.frozen, optimizer), metrics

    def compile(self, batch: Batch, tuner: Tuner | None = None) -> TrainStep:
        """`update` for batches of this shape. It consumes the state that it is given.

        Without a tuner, each kernel is the best guess.
        """
        by_row = NamedSharding(self.mesh, sharding.ROWS)
        replicated = NamedSharding(self.mesh, PartitionSpec())
        abstract_batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row), batch)
        abstract_step = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated)

        @functools.partial(jax.jit, donate_argnums=0, out_shardings=(self.shardings, replicated))
        def update(state: TrainState, *arguments: Any) -> tuple[TrainState, Metrics]:
            updated, metrics = self.update(unpadded(state), *arguments)
            return padded_like(updated, state)._replace(frozen=state.frozen), metrics

        trace = functools.partial(update.trace, self.abstract_state, abstract_batch, abstract_step)
        with jax.set_mesh(self.mesh):
            traced = tuner.traced(trace) if tuner else trace()
            return traced.lower().compile(compiler_options())

    def initial_state(self, params: PyTree | None = None) -> TrainState:
        """The state before the first step, from these parameters or new ones. No device holds more than its part."""
        if params is not None:  # in float32, as a pretrained model's 16 bits would round small updates away
            params = place(params, self.abstract_state.params)

        @functools.partial(jax.jit, donate_argnums=0, out_shardings=self.shardings)
        def start(params: PyTree | None) -> TrainState:
            return padded_like(self._initial_state(unpadded(params)), self.abstract_state)

        return start(params)

    def _initial_state(self, params: PyTree | None = None) -> TrainState:
        if params is None:
            params = self.initialise(jax.random.key(self.seed))
        trainable, frozen = split(params, self.is_trainable)
        return TrainState(trainable, frozen, self.optimizer.init(trainable))

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shape and type of each array of the state, as `update` sees it."""
        return jax.eval_shape(self._initial_state)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The shape, type and sharding of each array of the state, as the devices hold it. Some may be `Padded`."""
        return device_layout(self.state_shapes, self.mesh)

    @functools.cached_property
    def shardings(self) -> TrainState:
        return shardings_of(self.abstract_state)
