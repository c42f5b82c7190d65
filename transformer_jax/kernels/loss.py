"""The output projection and its cross-entropy, a chunk of tokens at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from transformer_jax import sharding

VOCABULARY_MULTIPLE = 128  # matrix units and tensor parallelism want round sizes


class Losses(NamedTuple):
    """Weighted sums over tokens, in float32."""

    objective: Float[Array, ""]  # with smoothing and R-Drop; the only one that has a gradient
    log_loss: Float[Array, ""]  # plain, for perplexity


def cross_entropy(
    features: Float[Array, "batch passes length width"],
    table: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"] | None,
    labels: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    smoothing: float = 0.0,
    rdrop: float = 0.0,
) -> Losses:
    """The loss of the logits `features @ table.T + bias`, which never exist all at once.

    Smoothing spreads over all the vocabulary. With two passes under different dropout, the loss is their mean plus
    `rdrop / 4 * (KL(p, q) + KL(q, p))`.
    """
    return _cross_entropy(features, table, bias, labels, weights, smoothing, rdrop)


def _chunk_count(tokens: int, vocab: int) -> int:
    """A CPU wants a chunk's logits in its cache. An accelerator wants few, large products."""
    logits_per_chunk = 2**21 if jax.default_backend() == "cpu" else 2**28
    devices = max(jax.sharding.get_abstract_mesh().size, 1)
    return max(2, min(tokens // devices // 256, -(-tokens * vocab // devices // logits_per_chunk)))


def _chunk_loss(
    logits: Array, real: Array | None, labels: Array, weights: Array, smoothing: float, rdrop: float
) -> tuple[Losses, Array]:
    """The losses of float32 logits `[batch, passes, length, vocab]`, and the objective's gradient."""
    passes, size = logits.shape[1], logits.shape[-1]
    vocab = size if real is None else real.sum()
    masked = logits if real is None else jnp.where(real, logits, -jnp.inf)
    peak = masked.max(-1, keepdims=True)
    exp = jnp.exp(masked - peak)
    total = exp.sum(-1, keepdims=True)
    p, log_total = exp * (1 / total), (peak + jnp.log(total))[..., 0]

    labels, weights = jnp.broadcast_to(labels[:, None], logits.shape[:3]), weights[:, None] / passes
    log_loss = log_total - jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]
    # The logits of padding rows are zero, so they add nothing to this sum.
    loss = (1 - smoothing) * log_loss + smoothing * (log_total - logits.sum(-1) / vocab)
    gradient = p - smoothing / vocab - jnp.where(jnp.arange(size) == labels[..., None], 1 - smoothing, 0)
    if passes == 2:
        gap = logits - logits[:, ::-1]
        mean_gap = (p * gap).sum(-1, keepdims=True)  # summed over the two passes, the symmetric KL divergence
        loss += rdrop / 2 * mean_gap[..., 0]
        gradient += rdrop / 2 * (p * (gap - mean_gap + 1) - p[:, ::-1])
    return Losses((loss * weights).sum(), (log_loss * weights).sum()), gradient * weights[..., None]


def _sweep(
    features: Array, table: Array, bias: Array | None, labels: Array, weights: Array, smoothing: float, rdrop: float
) -> tuple[Losses, tuple[Array, Array, Array | None]]:
    """The gradients are made while each chunk's logits are at hand. XLA drops them where nobody asks."""
    (batch, passes, length, width), vocab, dtype = features.shape, len(table), features.dtype
    padding = -vocab % (VOCABULARY_MULTIPLE if vocab % 8 else 1)
    real = jnp.arange(vocab + padding) < vocab if padding else None
    rows = jnp.pad(table.astype(dtype), ((0, padding), (0, 0)))
    chunks = min(_chunk_count(batch * passes * length, vocab), length)

    def split(x: Array, axis: int) -> Array:
        """Every chunks-th position, so that each chunk lies on all devices of a context axis."""
        x = jnp.pad(x, [(0, -length % chunks if i == axis else 0) for i in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, chunks, *x.shape[axis + 1 :]), axis + 1, 0)

    def add_chunk(sums: tuple[Losses, Array, Array], chunk: tuple[Array, Array, Array]) -> tuple[tuple, Array]:
        x = chunk[0]
        logits = sharding.constrain(jnp.einsum("bpld,vd->bplv", x, rows), sharding.LOGITS).astype(jnp.float32)
        logits = logits if bias is None else logits + jnp.pad(bias, (0, padding))
        losses, gradient = _chunk_loss(logits, real, *chunk[1:], smoothing, rdrop)
        rounded = gradient.astype(dtype)
        d_table = jnp.einsum("bplv,bpld->vd", rounded, x, preferred_element_type=jnp.float32)
        sums = jax.tree.map(jnp.add, sums, (losses, d_table, gradient.sum((0, 1, 2))))
        return sums, jnp.einsum("bplv,vd->bpld", rounded, rows)

    zeros = Losses(jnp.zeros(()), jnp.zeros(())), jnp.zeros(rows.shape), jnp.zeros(len(rows))
    (losses, d_table, d_bias), d_features = lax.scan(
        add_chunk, zeros, (split(features, 2), split(labels, 1), split(weights, 1))
    )
    d_features = jnp.moveaxis(d_features, 0, 3).reshape(batch, passes, -1, width)[:, :, :length]
    d_bias = None if bias is None else d_bias[:vocab].astype(bias.dtype)
    return losses, (d_features, d_table[:vocab].astype(table.dtype), d_bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _cross_entropy(
    features: Array, table: Array, bias: Array | None, labels: Array, weights: Array, smoothing: float, rdrop: float
) -> Losses:
    return _sweep(features, table, bias, labels, weights, smoothing, rdrop)[0]


def _scale_gradients(_smoothing: float, _rdrop: float, gradients: tuple, cotangent: Losses) -> tuple:
    return *jax.tree.map(lambda g: (g * cotangent.objective).astype(g.dtype), gradients), None, None


_cross_entropy.defvjp(_sweep, _scale_gradients)
