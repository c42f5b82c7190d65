"""The fused loss: the output layer and its cross-entropy, a chunk of tokens at a time.

For each token, with p = softmax(logits) and label smoothing s:

    loss     = (1 - s) * -log p[label] + s * mean(-log p)
    gradient = p - s / vocab - (1 - s) * one_hot(label)

A batch's logits are often its largest array. Here they never exist all at once: one sweep over the chunks makes each
chunk's logits, its loss and its gradients, and then drops the logits. `tasks.loss.plain_loss` is the plain reference.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.kernels import rows
from transformer_jax.kernels.rows import choice
from transformer_jax.kernels.token_chunks import TokenChunks
from transformer_jax.parallel import sharding

VOCABULARY_MULTIPLE = 128  # matrix units and tensor parallelism want round sizes

PerToken = Float[Array, "shards passes tokens"]
Logits = Float[Array, "shards passes tokens padded_vocab"]


class Loss(NamedTuple):
    """The loss of a batch, in float32. All three can be differentiated, and what is not used is not computed."""

    objective: Float[Array, ""]  # what training minimises: the weighted sum over tokens, with smoothing and R-Drop
    log_loss: Float[Array, ""]  # the weighted sum of -log_probs, for perplexity
    log_probs: Float[Array, "batch length"]  # of each label, whatever its weight. With two passes, their mean


def cross_entropy(
    features: Float[Array, "batch passes length width"],
    table: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"] | None,
    labels: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    smoothing: float = 0.0,
    rdrop: float = 0.0,
    row_kernels: bool = False,
    soft_cap: float | None = None,
    skip_unscored: bool = False,
) -> Loss:
    """The loss of the logits `z = features @ table.T + bias`, or with a soft cap of `cap * tanh(z / cap)`.

    With two passes under different dropout, it is their mean plus R-Drop's `rdrop / 4 * (KL(p, q) + KL(q, p))`.
    With `row_kernels`, a Pallas kernel does the softmax while a gradient is taken, where it can.
    With `skip_unscored`, tokens of weight 0 get no logits. Their `log_probs` are then 0, and the weights are constants.
    """
    placement = _kernel_placement(features, table, bias, smoothing) if row_kernels and not soft_cap else None
    options = _Options(smoothing, rdrop, soft_cap, placement, skip_unscored)
    if not skip_unscored:
        return _cross_entropy(features, table, bias, labels, weights, options)
    loss = _cross_entropy(features, table, bias, labels, lax.stop_gradient(weights), options)
    return loss._replace(log_probs=jnp.where(weights != 0, loss.log_probs, 0))  # some shared a chunk with scored ones


class _Options(NamedTuple):
    smoothing: float
    rdrop: float
    soft_cap: float | None
    placement: rows.Placement | None  # where the Pallas kernel runs, or None for plain JAX
    skip_unscored: bool


def _kernel_placement(features: Array, table: Array, bias: Array | None, smoothing: float) -> rows.Placement | None:
    """None unless the Pallas kernel can compute this loss, and is the faster."""
    batch, passes, length, _ = features.shape
    if passes != 1 or bias is not None or not rows.takes_vocabulary(len(table)):
        return None
    placement = rows.place(features, batch, length)
    if placement is None:
        return None
    if placement.mesh and placement.mesh.shape["tensor"] > 1:  # the kernel needs all of a token's logits
        return None
    return placement if choice.loss_is_faster(cross_entropy, features, len(table), smoothing) else None


# One chunk.


class _Chunk(NamedTuple):
    """The losses of each token of a chunk, and the gradient of their weighted sum."""

    objective: PerToken
    log_loss: PerToken
    d_logits: Logits


def _chunk_loss(
    logits: Logits, is_token: Bool[Array, " padded_vocab"] | None, labels: Array, weights: PerToken, options: _Options
) -> _Chunk:
    """The two equations at the top of this file, in float32. `is_token` is None if the vocabulary has no padding."""
    smoothing = options.smoothing
    passes = logits.shape[1]
    padded_vocab = logits.shape[-1]
    vocab = padded_vocab if is_token is None else is_token.sum()

    if options.soft_cap:
        tanh = jnp.tanh(logits / options.soft_cap)
        logits = options.soft_cap * tanh
    masked = logits if is_token is None else jnp.where(is_token, logits, -jnp.inf)
    peak = masked.max(-1, keepdims=True)
    exp = jnp.exp(masked - peak)
    total = exp.sum(-1, keepdims=True)
    p = exp * (1 / total)
    log_total = (peak + jnp.log(total))[..., 0]

    labels = jnp.broadcast_to(labels, logits.shape[:3])
    log_loss = log_total - _at_labels(logits, labels)
    # The logits of the vocabulary's padding are zero, so they add nothing to this sum.
    loss = (1 - smoothing) * log_loss + smoothing * (log_total - logits.sum(-1) / vocab)
    gradient = p - smoothing / vocab - jnp.where(jnp.arange(padded_vocab) == labels[..., None], 1 - smoothing, 0)

    if passes == 2:  # R-Drop. Reversing that axis gives each pass the other's values
        gap = logits - logits[:, ::-1]
        mean_gap = (p * gap).sum(-1, keepdims=True)  # summed over the two passes, the symmetric KL divergence
        loss += options.rdrop / 2 * mean_gap[..., 0]
        gradient += options.rdrop / 2 * (p * (gap - mean_gap + 1) - p[:, ::-1])
    if options.soft_cap:
        gradient *= 1 - tanh**2
    return _Chunk(loss, log_loss, gradient * weights[..., None])


def _at_labels(logits: Logits, labels: Array) -> PerToken:
    """Each token's logit for its label. A TPU is slow to gather single elements, so it sums a masked row."""
    return lax.platform_dependent(
        logits,
        labels[..., None],
        tpu=lambda x, at: jnp.where(jnp.arange(x.shape[-1]) == at, x, 0).sum(-1),
        default=lambda x, at: jnp.take_along_axis(x, at, axis=-1, mode="clip")[..., 0],
    )


def _kernel_chunk_loss(
    logits: Logits, vocab: int, labels: Array, weights: PerToken, smoothing: float, placement: rows.Placement
) -> _Chunk:
    """`_chunk_loss` for one pass, in a Pallas kernel. The logits and their gradient stay in bfloat16."""
    from transformer_jax.kernels.rows.softmax_loss import losses_and_gradient

    kernel = functools.partial(losses_and_gradient, vocab=vocab, smoothing=smoothing)
    return _Chunk(*placement.run(kernel, P(sharding.LOGITS[0]), (logits, labels, weights)))


# All the chunks.


def _vocabulary_padding(vocab: int, uses_kernel: bool) -> int:
    if uses_kernel:
        return -vocab % rows.VOCABULARY_MULTIPLE
    return -vocab % VOCABULARY_MULTIPLE if vocab % 8 else 0  # a multiple of 8 is round enough to spare the copy


class _Sums(NamedTuple):
    """What each shard adds up over its chunks."""

    objective: Float[Array, " shards"]
    log_loss: Float[Array, " shards"]
    d_table: Float[Array, "shards width padded_vocab"]
    d_bias: Float[Array, "shards padded_vocab"]


class _Gradients(NamedTuple):
    """The gradients of the objective."""

    features: Array
    table: Array
    bias: Array | None
    weights: Array | None  # None where they are constant


def _sweep(
    features: Array, table: Array, bias: Array | None, labels: Array, weights: Array, options: _Options
) -> tuple[Loss, _Gradients]:
    """The losses and their gradients, made while each chunk's logits are at hand.

    The compiler drops what nobody asks for, such as the gradient of a frozen table.
    """
    batch, passes, length, width = features.shape
    vocab = len(table)
    chunks = TokenChunks.of(batch, passes, length, vocab, is_scored=weights != 0 if options.skip_unscored else None)
    padding = _vocabulary_padding(vocab, uses_kernel=options.placement is not None)
    is_token = jnp.arange(vocab + padding) < vocab if padding else None
    padded_table = sharding.constrain(jnp.pad(table.astype(features.dtype), ((0, padding), (0, 0))), sharding.TABLE)

    def add_chunk(sums: _Sums, inputs: tuple[Array, Array, Array]) -> tuple[_Sums, Any]:
        x, labels, weights = inputs
        logits = sharding.constrain(jnp.einsum("sptd,vd->sptv", x, padded_table), sharding.LOGITS)
        if options.placement:
            chunk = _kernel_chunk_loss(logits, vocab, labels, weights, options.smoothing, options.placement)
        else:
            logits = logits.astype(jnp.float32)
            if bias is not None:
                logits += jnp.pad(bias, (0, padding))
            chunk = _chunk_loss(logits, is_token, labels, weights, options)

        objective = (chunk.objective * weights).sum((1, 2))
        log_loss = (chunk.log_loss * weights).sum((1, 2))
        d_logits = chunk.d_logits.astype(x.dtype)
        d_table = jnp.einsum("sptd,sptv->sdv", x, d_logits, preferred_element_type=jnp.float32)
        terms = _Sums(objective, log_loss, sharding.constrain(d_table, sharding.TABLES), chunk.d_logits.sum((1, 2)))
        sums = jax.tree.map(jnp.add, sums, terms)
        d_x = jnp.einsum("sptv,vd->sptd", d_logits, padded_table)
        return sums, (d_x, chunk.objective, chunk.log_loss)

    zero = jnp.zeros(chunks.shards)
    zeros = _Sums(
        objective=zero,
        log_loss=zero,
        d_table=jnp.zeros((chunks.shards, width, vocab + padding)),
        d_bias=jnp.zeros((chunks.shards, vocab + padding)),
    )
    pass_weights = weights / passes
    inputs = chunks.split(features), chunks.split_tokens(labels), chunks.split_tokens(pass_weights)
    shard_sums, (d_features, objectives, log_losses) = chunks.scan(add_chunk, zeros, inputs)
    sums = jax.tree.map(lambda x: x.sum(0), shard_sums)

    gradients = _Gradients(
        bias=None if bias is None else sums.d_bias[:vocab].astype(bias.dtype),
        weights=chunks.join_tokens(objectives).astype(weights.dtype),
        features=chunks.join(d_features),
        table=sums.d_table.T[:vocab].astype(table.dtype),
    )
    return Loss(sums.objective, sums.log_loss, -chunks.join_tokens(log_losses)), gradients


# Differentiation.


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _cross_entropy(
    features: Array, table: Array, bias: Array | None, labels: Array, weights: Array, options: _Options
) -> Loss:
    """Where no gradient is taken, the Pallas kernel would only waste work on one."""
    losses, _ = _sweep(features, table, bias, labels, weights, options._replace(placement=None))
    return losses


def _forward(*arguments: Any) -> tuple[Loss, Any]:
    *primals, options = arguments
    arrays = custom_vjp_primal_tree_values(primals)
    features, table, bias, labels, weights = arrays
    losses, gradients = _sweep(features, table, bias, labels, weights, options)
    weights_vary = primals[-1].perturbed
    return losses, (gradients if weights_vary else gradients._replace(weights=None), arrays)


def _backward(options: _Options, saved: Any, cotangent: Loss) -> tuple:
    """The objective's gradients need only scaling. Those of the log-probabilities take a second sweep."""
    gradients, arrays = saved
    terms = []
    if _is_used(cotangent.objective):
        terms.append(jax.tree.map(lambda gradient: gradient * cotangent.objective, gradients))
    if _is_used(cotangent.log_loss) or _is_used(cotangent.log_probs):
        term = _log_prob_gradients(arrays, cotangent, options)
        terms.append(term._replace(weights=None) if gradients.weights is None else term)

    def add(like: Array, *parts: Array) -> Array:
        return functools.reduce(jnp.add, parts).astype(like.dtype)

    total = jax.tree.map(add, gradients, *terms)
    return total.features, total.table, total.bias, None, total.weights


def _log_prob_gradients(arrays: Any, cotangent: Loss, options: _Options) -> _Gradients:
    """`log_loss` and `log_probs` together are a plain cross-entropy, in which their cotangents weigh the tokens."""
    features, table, bias, labels, weights = arrays
    d_log_loss = cotangent.log_loss if _is_used(cotangent.log_loss) else 0.0
    d_log_probs = cotangent.log_probs if _is_used(cotangent.log_probs) else 0.0
    token_weights = d_log_loss * weights.astype(jnp.float32) - d_log_probs
    losses, gradients = _sweep(features, table, bias, labels, token_weights, options._replace(smoothing=0.0, rdrop=0.0))
    return gradients._replace(weights=-d_log_loss * losses.log_probs)


def _is_used(cotangent: Any) -> bool:
    return not isinstance(cotangent, SymbolicZero)


_cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)
