"""The likeliest ways to extend a row's beams by one token, found without sorting the vocabulary.

In plain form:

    top_k(log_probs[:, :, None] + log_softmax(logits), k)       over all beams and tokens of a row
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.kernels import xla_hints
from transformer_jax.kernels.devices import target

TOP_K_BLOCK = 128  # tokens


class Candidates(NamedTuple):
    """Beams with one more token, likeliest first."""

    log_probs: Float[Array, "batch k"]  # all NaN in a row where a live beam's logits hold NaN or +inf
    parents: Int[Array, "batch k"]  # the beam that each extends
    tokens: Int[Array, "batch k"]


def best_candidates(
    logits: Float[Array, "batch beams vocab"],
    log_probs: Float[Array, "batch beams"],
    allowed: Bool[np.ndarray, " vocab"],
    k: int,
    normalise: bool = True,
) -> Candidates:
    """The k best candidates of each row. Tokens that are not `allowed` are left out of the softmax too.

    The vocabulary is cut into blocks. The k best candidates lie in the k blocks with the largest maxima.
    Unless it is to `normalise` them, the logits are taken for log-probabilities as they are.
    """
    batch, beams, vocab = logits.shape
    padding = -vocab % TOP_K_BLOCK
    blocks = jnp.pad(logits, ((0, 0), (0, 0), (0, padding))).reshape(batch, beams, -1, TOP_K_BLOCK)
    if padding and target().device_kind == "cpu":  # or each reader would pad the logits again, a number at a time
        blocks = xla_hints.computed_once(blocks)
    blocks_per_beam = blocks.shape[2]

    # Each reader of the logits masks them in a different way, so that XLA writes no masked copy for them to share.
    allowed = np.pad(allowed, (0, padding)).reshape(blocks_per_beam, TOP_K_BLOCK)
    mask_to_add = jnp.asarray(np.where(allowed, 0, -np.inf), jnp.float32)
    ceiling = jnp.asarray(np.where(allowed, np.inf, -np.inf), jnp.float32)

    # Without the barrier, the peak would take a second pass over the logits.
    block_maxima = lax.optimization_barrier(jnp.minimum(blocks, ceiling).max(-1))
    peak = block_maxima.max(-1)
    if normalise:
        log_total = peak + jnp.log(jnp.exp(blocks - peak[..., None, None] + mask_to_add).sum((2, 3)))
    else:
        log_total = jnp.where(peak < jnp.inf, 0, jnp.nan)
    is_live = (log_probs > -jnp.inf) & (peak != -jnp.inf)
    offsets = jnp.where(is_live, log_probs - log_total, -jnp.inf)  # a logit plus this is a candidate's log-probability

    block_scores = (block_maxima + offsets[..., None]).reshape(batch, -1)
    _, best_blocks = lax.top_k(block_scores, min(k, beams * blocks_per_beam))
    beam, block = jnp.divmod(best_blocks, blocks_per_beam)

    rows = jnp.arange(batch)[:, None]
    shortlist = blocks[rows, beam, block] + mask_to_add[block] + offsets[rows, beam][..., None]
    best_log_probs, best = lax.top_k(shortlist.reshape(batch, -1), k)
    block_rank, within_block = jnp.divmod(best, TOP_K_BLOCK)
    return Candidates(
        log_probs=jnp.where(jnp.isnan(offsets).any(-1, keepdims=True), jnp.nan, best_log_probs),
        parents=beam[rows, block_rank],
        tokens=jnp.minimum(block[rows, block_rank] * TOP_K_BLOCK + within_block, vocab - 1),
    )


def likeliest_token(logits: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
    """The argmax. A CPU finds a maximum far faster than its place, so there it first finds the best block."""
    if target().device_kind != "cpu":
        return logits.argmax(-1).astype(jnp.int32)
    batch, vocab = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % TOP_K_BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(batch, -1, TOP_K_BLOCK)
    block = blocks.max(-1).argmax(-1)
    within_block = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0].argmax(-1)
    return (block * TOP_K_BLOCK + within_block).astype(jnp.int32)
