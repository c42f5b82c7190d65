"""The output projection and its cross-entropy, a chunk of tokens at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from transformer_jax.kernels import rows
from transformer_jax.kernels.rows import choice
from transformer_jax.parallel import sharding

VOCABULARY_MULTIPLE = 128  # matrix units and tensor parallelism want round sizes


class Losses(NamedTuple):
    """Weighted sums over tokens, in float32."""

    objective: Float[Array, ""]  # with smoothing and R-Drop
    log_loss: Float[Array, ""]  # plain, for perplexity


def cross_entropy(
    features: Float[Array, "batch passes length width"],
    table: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"] | None,
    labels: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    smoothing: float = 0.0,
    rdrop: float = 0.0,
    row_kernels: bool = False,
) -> Losses:
    """The loss of the logits `features @ table.T + bias`, which never exist all at once.

    Smoothing spreads over all the vocabulary. With two passes under different dropout, the loss is their mean plus
    `rdrop / 4 * (KL(p, q) + KL(q, p))`. With `row_kernels`, a kernel does the softmax under a gradient, where it can.
    """
    batch, passes, length, _ = features.shape
    fits = passes == 1 and bias is None and rows.takes_vocabulary(len(table))
    placement = rows.place(features, batch, length) if row_kernels and fits else None
    if placement and placement.mesh and placement.mesh.shape["tensor"] > 1:  # the kernel needs all of a token's logits
        placement = None
    if placement and not choice.loss_is_faster(cross_entropy, features, len(table), smoothing):
        placement = None
    return _cross_entropy(features, table, bias, labels, weights, _Options(smoothing, rdrop, placement))


class _Options(NamedTuple):
    smoothing: float
    rdrop: float
    placement: rows.Placement | None  # of the kernel


def _chunk_count(tokens: int, vocab: int) -> int:
    """For one device's tokens. A CPU wants the logits in its cache; an accelerator wants few, large products."""
    real_cpu = jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1
    count = max(2, min(tokens // 256, -(-tokens * vocab // (2**21 if real_cpu else 2**28))))
    # Chunks that divide the tokens need no padded copy of the features, and fill a matrix unit's tiles.
    return count if real_cpu else next((n for n in range(count, 2 * count) if tokens % (128 * n) == 0), count)


def _chunk_loss(
    logits: Array, real: Array | None, labels: Array, weights: Array, smoothing: float, rdrop: float
) -> tuple[Losses, Array]:
    """Each token's losses and the objective's gradient, from float32 logits `[shards, passes, tokens, vocab]`."""
    passes, size = logits.shape[1], logits.shape[-1]
    vocab = size if real is None else real.sum()
    masked = logits if real is None else jnp.where(real, logits, -jnp.inf)
    peak = masked.max(-1, keepdims=True)
    exp = jnp.exp(masked - peak)
    total = exp.sum(-1, keepdims=True)
    p, log_total = exp * (1 / total), (peak + jnp.log(total))[..., 0]

    labels = jnp.broadcast_to(labels, logits.shape[:3])
    log_loss = log_total - _at_labels(logits, labels)
    # The logits of padding rows are zero, so they add nothing to this sum.
    loss = (1 - smoothing) * log_loss + smoothing * (log_total - logits.sum(-1) / vocab)
    gradient = p - smoothing / vocab - jnp.where(jnp.arange(size) == labels[..., None], 1 - smoothing, 0)
    if passes == 2:
        gap = logits - logits[:, ::-1]
        mean_gap = (p * gap).sum(-1, keepdims=True)  # summed over the two passes, the symmetric KL divergence
        loss += rdrop / 2 * mean_gap[..., 0]
        gradient += rdrop / 2 * (p * (gap - mean_gap + 1) - p[:, ::-1])
    return Losses(loss, log_loss), gradient * weights[..., None]


def _at_labels(logits: Array, labels: Array) -> Array:
    """Each token's logit for its label. A TPU is slow to gather single elements, so it sums a masked row."""
    return lax.platform_dependent(
        logits,
        labels[..., None],
        tpu=lambda x, at: jnp.where(jnp.arange(x.shape[-1]) == at, x, 0).sum(-1),
        default=lambda x, at: jnp.take_along_axis(x, at, axis=-1, mode="clip")[..., 0],
    )


def _fused_chunk_loss(
    logits: Array, vocab: int, labels: Array, weights: Array, smoothing: float, placement: rows.Placement
) -> tuple[Losses, Array]:
    """`_chunk_loss` for one pass, in a kernel. The logits and their gradient stay in bfloat16."""
    from transformer_jax.kernels.rows.softmax_loss import losses_and_gradient

    kernel = functools.partial(losses_and_gradient, vocab=vocab, smoothing=smoothing)
    *losses, gradient = placement.run(kernel, P(sharding.LOGITS[0]), (logits, labels, weights))
    return Losses(*losses), gradient


class _Gradients(NamedTuple):
    """Of the objective."""

    features: Array
    table: Array
    bias: Array | None
    weights: Array | None  # None where they are constant


def _sweep(
    features: Array, table: Array, bias: Array | None, labels: Array, weights: Array, options: _Options
) -> tuple[Losses, _Gradients]:
    """The gradients are made while each chunk's logits are at hand. XLA drops them where nobody asks."""
    (batch, passes, length, width), vocab, dtype = features.shape, len(table), features.dtype
    smoothing, rdrop, placement = options
    padding = -vocab % (rows.VOCABULARY_MULTIPLE if placement else VOCABULARY_MULTIPLE if vocab % 8 else 1)
    real = jnp.arange(vocab + padding) < vocab if padding else None
    padded = sharding.constrain(jnp.pad(table.astype(dtype), ((0, padding), (0, 0))), sharding.TABLE)
    # Each device sums its own tokens' gradients over all chunks, so that they cross the network once.
    down, across = sharding.token_shards(batch, length)
    shards, tokens = down * across, batch * length // (down * across)
    chunks = _chunk_count(passes * tokens, vocab)

    def split(x: Array) -> Array:
        """[batch, passes, length, n] -> [chunks, shards, passes, tokens, n]"""
        x = x.reshape(down, batch // down, x.shape[1], across, length // across, -1).transpose(0, 3, 2, 1, 4, 5)
        x = jnp.pad(x.reshape(shards, x.shape[2], tokens, -1), ((0, 0), (0, 0), (0, -tokens % chunks), (0, 0)))
        return jnp.moveaxis(x.reshape(*x.shape[:2], chunks, -1, x.shape[3]), 2, 0)

    def join(x: Array) -> Array:
        """The inverse of `split`."""
        x = jnp.moveaxis(x, 0, 2).reshape(shards, passes, -1, x.shape[-1])[:, :, :tokens]
        x = x.reshape(down, across, passes, batch // down, length // across, -1)
        return x.transpose(0, 3, 2, 1, 4, 5).reshape(batch, passes, length, -1)

    def add_chunk(sums: tuple[Losses, Array, Array], chunk: tuple[Array, ...]) -> tuple[Any, Any]:
        x, labels, weights = chunk
        logits = sharding.constrain(jnp.einsum("sptd,vd->sptv", x, padded), sharding.LOGITS)
        if placement:
            losses, gradient = _fused_chunk_loss(logits, vocab, labels, weights, smoothing, placement)
        else:
            logits = logits.astype(jnp.float32)
            logits = logits if bias is None else logits + jnp.pad(bias, (0, padding))
            losses, gradient = _chunk_loss(logits, real, labels, weights, smoothing, rdrop)
        weighted = Losses(*((loss * weights).sum((1, 2)) for loss in losses))
        rounded = gradient.astype(dtype)
        d_table = jnp.einsum("sptd,sptv->sdv", x, rounded, preferred_element_type=jnp.float32)
        terms = weighted, sharding.constrain(d_table, sharding.TABLES), gradient.sum((1, 2))
        sums = jax.tree.map(jnp.add, sums, terms)
        return sums, (jnp.einsum("sptv,vd->sptd", rounded, padded), losses.objective[..., None])

    zero = jnp.zeros(shards)
    zeros: Any = Losses(zero, zero), jnp.zeros((shards, width, len(padded))), jnp.zeros((shards, len(padded)))
    per_token = (split(x[:, None, :, None])[..., 0] for x in (labels, weights / passes))
    sums, (d_features, token_losses) = lax.scan(add_chunk, zeros, (split(features), *per_token))
    losses, d_table, d_bias = jax.tree.map(lambda x: x.sum(0), sums)
    d_bias = None if bias is None else d_bias[:vocab].astype(bias.dtype)
    d_weights = join(token_losses)[..., 0].mean(1).astype(weights.dtype)
    return losses, _Gradients(join(d_features), d_table.T[:vocab].astype(table.dtype), d_bias, d_weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _cross_entropy(
    features: Array, table: Array, bias: Array | None, labels: Array, weights: Array, options: _Options
) -> Losses:
    return _sweep(features, table, bias, labels, weights, options._replace(placement=None))[0]


def _forward(*arguments: Any) -> tuple[Losses, Any]:
    *primals, options = arguments
    features, table, bias, labels, weights = arrays = custom_vjp_primal_tree_values(primals)
    losses, gradients = _sweep(features, table, bias, labels, weights, options)
    if not primals[-1].perturbed:
        gradients = gradients._replace(weights=None)
    return losses, (gradients, arrays)


def _backward(options: _Options, saved: Any, cotangent: Losses) -> tuple:
    """Scales the objective's gradients. Those of `log_loss` take a second sweep, only if something depends on it."""
    gradients, (features, table, bias, labels, weights) = saved
    terms = [(gradients, cotangent.objective)]
    if not isinstance(cotangent.log_loss, SymbolicZero):
        _, plain = _sweep(features, table, bias, labels, weights, options._replace(smoothing=0.0, rdrop=0.0))
        terms.append((plain, cotangent.log_loss))

    def total(name: str) -> Array | None:
        if (like := getattr(gradients, name)) is None:
            return None
        parts = (getattr(g, name) * share for g, share in terms if not isinstance(share, SymbolicZero))
        return functools.reduce(jnp.add, parts).astype(like.dtype)

    return total("features"), total("table"), total("bias"), None, total("weights")


_cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)
