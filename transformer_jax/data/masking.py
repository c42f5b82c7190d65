"""BERT's corruption of a batch. It runs on the devices, from the rows' seeds, so it is the same on any mesh."""

import dataclasses

import jax.numpy as jnp

from transformer_jax.data.dataset import Batch
from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import Seeds, fold
from transformer_jax.models import ModelConfig
from transformer_jax.tokenizers.base import Tokenizer


@dataclasses.dataclass(frozen=True)
class Masking:
    mask_id: int
    vocab_size: int
    rate: float

    def __call__(self, batch: Batch, seeds: Seeds) -> Batch:
        """Scores a share `rate` of the text. Of those tokens 80% are masked, 10% swapped and 10% left alone."""
        token_seeds = fold(seeds[:, None], jnp.arange(batch.labels.shape[1]))
        pick, fate, swap = (fold(token_seeds, draw) >> 8 for draw in range(3))
        chosen = (pick < self.rate * 2**24) & (batch.weights > 0)
        corrupted = jnp.where(fate < 0.8 * 2**24, self.mask_id, (swap % self.vocab_size).astype(jnp.int32))
        tokens = jnp.where(chosen & (fate < 0.9 * 2**24), corrupted, batch.inputs["tokens"])
        return Batch(batch.inputs | {"tokens": tokens}, batch.labels, chosen * batch.weights)


def masking_for(model: ModelConfig, tokenizer: Tokenizer, rate: float = 0.15) -> Masking | None:
    """Only an encoder is trained and scored this way."""
    if model.kind != "encoder":
        return None
    if tokenizer.mask_id is None:
        raise InputError("a masked language model needs a tokenizer with a mask token")
    return Masking(tokenizer.mask_id, tokenizer.vocab_size, rate)
