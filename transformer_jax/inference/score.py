"""Loss and perplexity over a whole corpus."""

import functools
import logging
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from transformer_jax.data.corpus import Example
from transformer_jax.data.dataset import Batch, Dataset
from transformer_jax.data.masking import Masking, masking_for
from transformer_jax.data.stream import device_batches
from transformer_jax.kernels.dropout import fold
from transformer_jax.models import ModelConfig, build
from transformer_jax.tasks.sources import SourceReader
from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

LARGEST_EXPONENT = math.log(sys.float_info.max)


class Likelihood(NamedTuple):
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _batch_loss(
    config: ModelConfig, masking: Masking | None, variables: PyTree, batch: Batch, first_row: Array
) -> tuple:
    if masking:
        batch = masking(batch, fold(jnp.uint32(0), first_row + jnp.arange(len(batch.labels))))
    losses: Any = build(config).apply(variables, *batch, method="loss")
    return losses.log_loss, batch.weights.sum()


def likelihood(variables: PyTree, dataset: Dataset, rows: int, mesh: Mesh) -> Likelihood:
    """Every token counts once on any mesh. A masked model is scored on a fixed 15% of them."""
    starts, masking = range(0, len(dataset), rows), masking_for(dataset.model, dataset.tokenizer)
    batches = device_batches(dataset, (start + np.arange(rows) for start in starts), mesh)
    total = np.zeros(2)
    for start, batch in zip(starts, batches, strict=True):
        with jax.set_mesh(mesh):
            total += jax.device_get(_batch_loss(dataset.model, masking, variables, batch, np.int32(start)))
    return Likelihood(float(total[0]), round(total[1]), dataset.store.summary.text_bytes)


def scorable_pairs(
    config: ModelConfig, tokenizer: Tokenizer, reader: SourceReader, pairs: Sequence[Example]
) -> list[Example]:
    """All but the paragraphs that the model takes only a sentence at a time: a likelihood needs its pair whole."""

    def is_too_long(source: str, target: str) -> bool:
        if len(reader.read(source)) < 2:
            return False
        source_ids = tokenizer.as_source(tokenizer.encode([tokenizer.clean_source(reader.prefix + source)])[0])
        target_ids = tokenizer.as_target(tokenizer.encode_targets([target])[0])
        return max(len(source_ids), len(target_ids)) > config.max_length

    too_long = [is_too_long(*pair.texts) for pair in pairs]
    if any(too_long):
        log.warning(
            f"Perplexity leaves out {sum(too_long):,} pair(s) of several sentences that the model cannot take in one "
            f"piece, the first in {pairs[too_long.index(True)].where}. BLEU and chrF count them."
        )
    return [pair for pair, left_out in zip(pairs, too_long, strict=True) if not left_out]
