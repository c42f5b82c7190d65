"""How likely each label is under an output layer, without all the logits at once and without gradients.

    log p[label] = z[label] - log(sum(exp(z)))

The tokens are taken in chunks. On a CPU the vocabulary is cut into tiles too, so that the logits stay in the cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.kernels.int8 import Int8, int8_matmul
from transformer_jax.kernels.token_chunks import TokenChunks, on_one_cpu
from transformer_jax.parallel import sharding

CPU_TILE_VOCABULARY = 2048


class LabelScores(NamedTuple):
    """What a model makes of each token's label."""

    log_probs: Float[Array, "batch length"]
    is_greedy: Bool[Array, "batch length"]  # whether no token is likelier


class _Tile(NamedTuple):
    """What one tile of the vocabulary says of each token."""

    log_total: Array  # the log of the sum of its exponentiated logits
    peak: Array  # its largest logit, before any soft cap
    at_label: Array  # the label's logit, likewise, or -inf if another tile has it


def plain_label_scores(logits: Float[Array, "batch length vocab"], labels: Int[Array, "batch length"]) -> LabelScores:
    """From logits that exist. It is the plain reference for `label_scores`."""
    logits = logits.astype(jnp.float32)
    at_label = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return LabelScores(at_label - jax.nn.logsumexp(logits, axis=-1), at_label >= logits.max(axis=-1))


def label_scores(
    features: Float[Array, "batch length width"],
    table: Float[Array, "vocab width"] | Int8,
    bias: Float[Array, " vocab"] | None,
    soft_cap: float | None,
    labels: Int[Array, "batch length"],
    is_scored: Bool[Array, "batch length"],
) -> LabelScores:
    """From the logits `z = features @ table.T + bias`, or with a soft cap `cap * tanh(z / cap)`.

    The results mean nothing for tokens that are not scored, as most of those get no logits.
    """
    batch, length, _ = features.shape
    vocab = len(table)
    tile_size = min(vocab, CPU_TILE_VOCABULARY) if on_one_cpu() else vocab
    if not isinstance(table, Int8):
        table = sharding.constrain(table.astype(features.dtype), sharding.TABLE)

    def capped(logits: Array) -> Array:
        return soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits

    def score_tile(x: Array, labels: Array, first_id: Array) -> _Tile:
        start = jnp.minimum(first_id, vocab - tile_size)  # the last tile overlaps the one before, to be of one size
        ids = start + jnp.arange(tile_size)
        logits = sharding.constrain(_tile_logits(x, table, start, tile_size), sharding.LOGITS)
        if bias is not None:
            logits += lax.dynamic_slice_in_dim(bias, start, tile_size)
        return _Tile(
            log_total=jax.nn.logsumexp(jnp.where(ids >= first_id, capped(logits), -jnp.inf), axis=-1),
            peak=logits.max(axis=-1),
            at_label=jnp.where(ids == labels[..., None], logits, -jnp.inf).max(axis=-1),
        )

    def score_chunk(_: None, chunk: tuple[Array, Array]) -> tuple[None, LabelScores]:
        tiles = lax.map(lambda first_id: score_tile(*chunk, first_id), jnp.arange(0, vocab, tile_size))
        at_label = tiles.at_label.max(axis=0)
        log_probs = capped(at_label) - jax.nn.logsumexp(tiles.log_total, axis=0)
        return None, LabelScores(log_probs, at_label >= tiles.peak.max(axis=0))

    chunks = TokenChunks.of(batch, 1, length, vocab, is_scored)
    _, scores = chunks.scan(score_chunk, None, (chunks.split(features[:, None]), chunks.split_tokens(labels)))
    return LabelScores(chunks.join_tokens(scores.log_probs), chunks.join_tokens(scores.is_greedy) > 0)


def _tile_logits(x: Array, table: Array | Int8, start: Array, size: int) -> Array:
    if isinstance(table, Int8):
        return int8_matmul(x, table.T.part(first_output=start, outputs=size), jnp.float32)
    rows = lax.dynamic_slice_in_dim(table, start, size)
    return jnp.einsum("sptd,vd->sptv", x, rows, preferred_element_type=jnp.float32)
