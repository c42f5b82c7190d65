"""A model's likelihood of a whole corpus, from which come its validation loss and its perplexity."""

import functools
import math
import sys
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from transformer_jax import cancelling
from transformer_jax.data.batches import Batch, OrderedBatches, device_batches
from transformer_jax.data.packed import PackedCorpus
from transformer_jax.kernels.dropout import fold
from transformer_jax.weights.padding import unpadded

if TYPE_CHECKING:
    from transformer_jax.tasks.task import Task

LARGEST_EXPONENT = math.log(sys.float_info.max)


class Likelihood(NamedTuple):
    """How well a model predicts a whole corpus."""

    log_loss: float  # summed, in nats, without smoothing
    tokens: int
    text_bytes: int

    @property
    def loss(self) -> float:
        return self.log_loss / max(self.tokens, 1)

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > LARGEST_EXPONENT else math.exp(self.loss)

    @property
    def bits_per_byte(self) -> float:
        return self.log_loss / math.log(2) / self.text_bytes


def likelihood(
    task: "Task", module: nn.Module, params: PyTree, data: PackedCorpus, rows: int, mesh: Mesh
) -> Likelihood:
    """Scores `data` in batches of `rows` rows. Every token counts once, and a masked model's are the same each time."""
    task = task.for_evaluation().for_data(data)
    batches = OrderedBatches(data, rows)
    log_loss = tokens = 0.0
    for step, batch in zip(batches.steps, device_batches(batches, batches.steps, mesh), strict=True):
        cancelling.check()
        with jax.set_mesh(mesh):
            sums = _batch_sums(task, module, params, batch, np.int32(batches.first_row(step)))
        batch_log_loss, batch_tokens = jax.device_get(sums)
        log_loss += float(batch_log_loss)
        tokens += float(batch_tokens)
    return Likelihood(log_loss, round(tokens), data.store.summary.text_bytes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _batch_sums(task: "Task", module: nn.Module, params: PyTree, batch: Batch, first_row: Array) -> tuple[Array, Array]:
    row_seeds = fold(jnp.uint32(0), first_row + jnp.arange(len(batch.labels)))
    batch = task.augment(batch, row_seeds)
    return task.loss(module, unpadded(params), batch).log_loss, batch.weights.sum()
