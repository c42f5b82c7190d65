"""Checking a user's edits of a model's config and weights. What was loaded has been checked already."""

from jaxtyping import PyTree

from transformer_jax.inference import weights
from transformer_jax.models import ModelConfig, ModuleFactory, param_shapes
from transformer_jax.storage.model_io import check_finite
from transformer_jax.storage.modules import checked_factory


class AsLoaded:
    """What a model's config and weights were when it was loaded. It keeps no array in memory."""

    def __init__(self, config: ModelConfig, params: PyTree) -> None:
        self._config = config
        self._shapes = weights.shapes_of(params)
        self._arrays = weights.weak_references(params)

    def now_in_memory(self, params: PyTree) -> None:
        """Takes these arrays for the loaded ones, which have been read from their files."""
        self._arrays = weights.weak_references(params)

    def check_edits(self, config: ModelConfig, params: PyTree, factory: ModuleFactory | None) -> None:
        """Refuses `params` that do not fit `config`, or are not finite."""
        shapes = self._shapes
        if config != self._config:
            shapes = weights.shapes_of(param_shapes(config, checked_factory(factory)))
        weights.check_shapes(params, shapes)
        check_finite(weights.replaced(params, self._arrays), "the model")
