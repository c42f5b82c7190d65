"""The loss of any module on a batch: cross-entropy with label smoothing, R-Drop, and the module's auxiliary losses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PyTree

from transformer_jax.data.batches import Batch
from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import Seeds, fold
from transformer_jax.kernels.int8 import Int8
from transformer_jax.kernels.label_scores import label_scores
from transformer_jax.kernels.loss import Loss, cross_entropy
from transformer_jax.layers.sown import ExpertLoad
from transformer_jax.models.interface import OutputLayer, forward
from transformer_jax.tasks.label_smoothing import smoothed_cross_entropy


class BatchLoss(NamedTuple):
    """A module's `Loss` on a batch, with its auxiliary losses in the objective, and the load of its experts."""

    objective: Float[Array, ""]
    log_loss: Float[Array, ""]
    log_probs: Float[Array, "batch length"]
    expert_load: ExpertLoad


def batch_loss(
    module: nn.Module,
    params: PyTree,
    batch: Batch,
    seeds: Seeds | None,
    *,
    vocab: int,
    smoothing: float,
    rdrop: float,
    row_kernels: bool,
    skip_unscored: bool = False,
) -> BatchLoss:
    """A module with an output layer gets the fused loss, and any other the plain one. They give the same numbers."""
    rows, length = batch.labels.shape
    passes = 2 if rdrop else 1
    inputs = batch.inputs
    if rdrop:  # every row runs twice, under different dropout
        inputs = {name: jnp.repeat(x, 2, axis=0) for name, x in inputs.items()}
        if seeds is not None:
            seeds = jnp.ravel(fold(seeds[:, None], jnp.arange(2)))

    def by_pass(x: Array) -> Array:
        """[rows * passes, ...] -> [rows, passes, ...]"""
        return x.reshape(rows, passes, *x.shape[1:])

    row_weights = jnp.repeat(batch.weights.sum(axis=1), passes)
    logits, auxiliary_loss, expert_load = forward(module, {"params": params}, inputs, seeds, row_weights=row_weights)
    _check_logits(module, logits, rows * passes, length, vocab)
    if not isinstance(logits, OutputLayer):
        loss = plain_loss(by_pass(logits), batch.labels, batch.weights, smoothing, rdrop)
    elif isinstance(logits.table, Int8):
        assert not smoothing and not rdrop, "a model in int8 is evaluated, and never trained"
        loss = _log_loss(logits, batch)
    else:
        features = by_pass(logits.features)
        loss = cross_entropy(
            features,
            logits.table,
            logits.bias,
            batch.labels,
            batch.weights,
            smoothing,
            rdrop,
            row_kernels,
            logits.soft_cap,
            skip_unscored,
        )
    objective = loss.objective
    if auxiliary_loss is not None:
        # It counts once for each unit of weight, so the losses of a batch's parts add up to their weighted mean.
        objective += auxiliary_loss * batch.weights.sum()
    return BatchLoss(objective, loss.log_loss, loss.log_probs, expert_load)


def _log_loss(logits: OutputLayer, batch: Batch) -> Loss:
    """The plain cross-entropy, with no gradient."""
    is_scored = batch.weights != 0
    log_probs = jnp.where(is_scored, label_scores(*logits, batch.labels, is_scored).log_probs, 0)
    log_loss = -(log_probs * batch.weights).sum()
    return Loss(log_loss, log_loss, log_probs)


def _check_logits(module: nn.Module, logits: Any, rows: int, length: int, vocab: int) -> None:
    """With too few logits, the labels beyond them would get a wrong loss and no error."""
    if isinstance(logits, OutputLayer):
        shape = (*logits.features.shape[:-1], len(logits.table))
    else:
        shape = getattr(logits, "shape", ())
    if shape[:-1] != (rows, length) or shape[-1] < vocab:
        found = f"has the shape {shape}" if shape else f"is a {type(logits).__name__}"
        raise InputError(
            f"{type(module).__name__} must give logits of the shape (rows, length, vocab_size), here "
            f"{(rows, length, vocab)}, but its result {found}"
        )


def plain_loss(
    logits: Float[Array, "rows passes length vocab"], labels: Array, weights: Array, smoothing: float, rdrop: float
) -> Loss:
    """The loss of logits that exist. With two passes it is their mean, plus the R-Drop term."""
    logits = logits.astype(jnp.float32)
    token_losses = smoothed_cross_entropy(logits, labels[:, None], smoothing).mean(axis=1)
    log_probs = -smoothed_cross_entropy(logits, labels[:, None], 0.0).mean(axis=1)
    if logits.shape[1] == 2:
        token_losses += rdrop / 4 * symmetric_kl_divergence(logits[:, 0], logits[:, 1])
    return Loss((token_losses * weights).sum(), -(log_probs * weights).sum(), log_probs)


def symmetric_kl_divergence(
    logits: Float[Array, "... vocab"], other_logits: Float[Array, "... vocab"]
) -> Float[Array, "..."]:
    """KL(p, q) + KL(q, p). R-Drop (Liang et al., 2021) adds it to make two passes under dropout agree."""
    log_p = jax.nn.log_softmax(logits)
    log_q = jax.nn.log_softmax(other_logits)
    return ((jnp.exp(log_p) - jnp.exp(log_q)) * (log_p - log_q)).sum(-1)
