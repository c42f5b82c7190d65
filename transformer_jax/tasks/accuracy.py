"""A classifier's accuracy and F1 on a whole corpus.

accuracy = correct / examples
F1       = the mean over the labels of 2 correct / (predicted + actual)
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from transformer_jax import cancelling
from transformer_jax.data.batches import Batch, OrderedBatches, device_batches
from transformer_jax.data.packed import PackedCorpus
from transformer_jax.tasks.label_smoothing import smoothed_cross_entropy
from transformer_jax.weights.padding import unpadded


class Counts(NamedTuple):
    """How often each label was the right one, was predicted, and was both."""

    actual: Float[np.ndarray, " labels"]
    predicted: Float[np.ndarray, " labels"]
    correct: Float[np.ndarray, " labels"]
    log_loss: float  # summed, in nats

    @property
    def loss(self) -> float:
        return float(self.log_loss / self.actual.sum())

    @property
    def accuracy(self) -> float:
        return float(self.correct.sum() / self.actual.sum())

    @property
    def macro_f1(self) -> float:
        """A label that is neither right nor predicted anywhere has no F1, and is left out of the mean."""
        mentions = self.predicted + self.actual
        occurs = mentions > 0
        return float(np.mean(2 * self.correct[occurs] / mentions[occurs]))


def count_predictions(module: nn.Module, params: PyTree, data: PackedCorpus, rows: int, mesh: Mesh) -> Counts:
    """Classifies `data` in batches of `rows` rows. The counts are the same on every host."""
    batches = OrderedBatches(data, rows)
    totals: list[Any] = [np.float64(0)] * len(Counts._fields)
    for batch in device_batches(batches, batches.steps, mesh):
        cancelling.check()
        with jax.set_mesh(mesh):
            sums = _batch_sums(module, params, batch)
        totals = list(map(np.add, totals, jax.device_get(sums)))
    return Counts(*totals)


@functools.partial(jax.jit, static_argnums=0)
def _batch_sums(module: nn.Module, params: PyTree, batch: Batch) -> tuple[Array, Array, Array, Array]:
    """The fields of `Counts` for one batch."""
    logits = jnp.asarray(module.apply({"params": unpadded(params)}, **batch.inputs), jnp.float32)
    actual = jax.nn.one_hot(batch.labels, logits.shape[-1]) * batch.weights[..., None]
    predicted = jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1]) * batch.weights[..., None]
    log_loss = (smoothed_cross_entropy(logits, batch.labels, 0.0) * batch.weights).sum()
    return actual.sum(axis=(0, 1)), predicted.sum(axis=(0, 1)), (actual * predicted).sum(axis=(0, 1)), log_loss
