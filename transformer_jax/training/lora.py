"""Training with LoRA: which parameters train, and the form in which the devices hold the frozen base."""

import dataclasses
import functools

import jax
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from transformer_jax.config.draft import with_values
from transformer_jax.config.schema import Config
from transformer_jax.models import ModuleFactory, initial_params, is_builtin, param_shapes
from transformer_jax.training.step import Trainer, TrainState, merge, split
from transformer_jax.weights import lora, low_rank
from transformer_jax.weights.padding import padded_like, unpadded
from transformer_jax.weights.partitioning import shardings_of
from transformer_jax.weights.placement import place
from transformer_jax.weights.roles import Role, roles

CPU_MICROBATCH_TOKENS = 256  # enough for a CPU's matmuls to run at full speed


def with_cpu_microbatches(config: Config, mesh: Mesh, rows: int, row_length: int) -> Config:
    """The config with as high a `train.accumulate` as costs a CPU no time.

    Activations are most of LoRA's memory, and its gradients are so small that summing them is free.
    """
    if jax.default_backend() != "cpu" or mesh.size > 1 or config.train.accumulate > 1:
        return config
    most = max(1, rows * row_length // CPU_MICROBATCH_TOKENS)
    accumulate = max(count for count in range(1, min(most, rows) + 1) if rows % count == 0)
    return with_values(config, {"train.accumulate": accumulate})


@dataclasses.dataclass(frozen=True)
class LoraSetup:
    """What `train.lora_rank` makes of a module's parameters."""

    config: Config
    module: ModuleFactory

    @property
    def rank(self) -> int:
        assert self.config.train.lora_rank
        return self.config.train.lora_rank

    @property
    def scale(self) -> float:
        alpha = self.config.train.lora_alpha or 2 * self.rank
        return alpha / self.rank

    def is_trainable(self, path: str) -> bool:
        """The factors train, and so does the whole head of a classifier."""
        is_classifier_head = self.config.model.head == "classifier" and path.startswith("head/")
        return lora.is_factor(path) or is_classifier_head

    def trainable_paths(self) -> list[str]:
        trainable, _ = split(jax.eval_shape(self.initial_params, jax.random.key(0)), self.is_trainable)
        return sorted(traverse_util.flatten_dict(trainable, sep="/"))

    def new_factors(self, key: PRNGKeyArray) -> PyTree:
        _, frozen = split(self._shapes, self.is_trainable)
        targets = [target.strip() for target in self.config.train.lora_targets.split(",") if target.strip()]
        return lora.new_factors(frozen, lora.target_paths(frozen, targets), self.rank, key)

    def initial_params(self, key: PRNGKeyArray) -> PyTree:
        """New factors on a random base. They have the shapes and types of a real run's parameters."""
        params = initial_params(self.config.model, key, self.module)
        whole, frozen = split(params, self.is_trainable)
        if self._is_builtin:
            frozen = jax.tree.map(self._as_held, frozen, roles(frozen))
        return merge(merge(whole, self.new_factors(key)), frozen)

    def for_module(self, params: PyTree) -> PyTree:
        """The parameters as the module takes them. A user's layers may not use our `matmul`, so they get arrays."""
        weights = lora.attached(params, self.scale)
        return weights if self._is_builtin else low_rank.merged(unpadded(weights))

    def _as_held(self, array: Array, role: Role) -> Array | tuple[Array, ...]:
        """A frozen weight in the form in which a step reads it, or else each step would make a copy of the base."""
        model = self.config.model
        if role.in_matmul:
            array = array.astype(model.compute_dtype)
        return tuple(array) if role.is_layer_matrix and not model.scan_layers else array

    @functools.cached_property
    def _shapes(self) -> PyTree:
        return param_shapes(self.config.model, self.module)

    @functools.cached_property
    def _is_builtin(self) -> bool:
        return is_builtin(self.module(self.config.model))


class FrozenBase:
    """The base of a LoRA run. Its weights move from their files to the devices, and the host keeps no copy."""

    def __init__(self, setup: LoraSetup, params: PyTree) -> None:
        self.setup = setup
        self._on_host = traverse_util.flatten_dict(params, sep="/")
        self._on_devices: PyTree = None

    def frozen(self, trainer: Trainer) -> PyTree:
        """The frozen part of the trainer's state."""
        if self._on_devices is None:
            self._on_devices = self._move(trainer.abstract_state.frozen)
        return self._on_devices

    def initial_state(self, trainer: Trainer) -> TrainState:
        """The state before the first step."""
        abstract = trainer.abstract_state
        whole, _ = split(abstract.trainable, lambda path: not lora.is_factor(path))
        layout = abstract.trainable, abstract.optimizer

        def start(whole: PyTree) -> tuple[PyTree, PyTree]:
            trainable = merge(unpadded(whole), self.setup.new_factors(jax.random.key(trainer.seed)))
            return padded_like((trainable, trainer.optimizer.init(trainable)), layout)

        trainable, optimizer = jax.jit(start, out_shardings=shardings_of(layout))(self._move(whole))
        return TrainState(trainable, self.frozen(trainer), optimizer)

    def _move(self, layout: PyTree) -> PyTree:
        """The weights that `layout` lists, on the devices."""
        moved = {}
        for path, like in traverse_util.flatten_dict(layout, sep="/").items():
            array = self._on_host.pop(path)
            moved[path] = place(tuple(array) if isinstance(like, tuple) else array, like)
        return traverse_util.unflatten_dict(moved, sep="/")
