"""For a user's loss: the forward pass of training, and the check that no auxiliary loss is dropped."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PyTree

from transformer_jax.data.batches import Batch
from transformer_jax.errors import InputError
from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.sown import AUXILIARY_LOSSES
from transformer_jax.models import interface


def forward(
    module: nn.Module, params: PyTree, batch: Batch, seeds: Seeds | None = None
) -> tuple[Float[Array, "batch length vocab"], Float[Array, ""]]:
    """A module's logits on a batch, and the sum of its auxiliary losses, for a `loss` of your own.

    With `seeds` it runs as in training: with dropout, and with Flax's "dropout" stream.
    """
    row_weights = batch.weights.sum(axis=1)
    outputs = interface.forward(module, {"params": params}, batch.inputs, seeds, fused=False, row_weights=row_weights)
    auxiliary_loss = jnp.zeros(()) if outputs.auxiliary_loss is None else outputs.auxiliary_loss
    return jnp.asarray(outputs.logits), auxiliary_loss


@contextlib.contextmanager
def collecting_auxiliary_losses(module: nn.Module, params: PyTree, batch: Batch, seeds: Seeds) -> Iterator[None]:
    """Refuses code inside that never collects the losses which the module sows. Flax would drop them in silence."""
    is_collected = False

    def watch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal is_collected
        if context.module.scope is not None:
            is_collected |= context.module.is_mutable_collection(AUXILIARY_LOSSES)
        return method(*args, **kwargs)

    with nn.intercept_methods(watch):
        yield
    if is_collected:
        return
    outputs = jax.eval_shape(lambda: interface.forward(module, {"params": params}, batch.inputs, seeds, fused=False))
    if outputs.auxiliary_loss is not None:
        raise InputError(
            "the module sows auxiliary losses, which loss= drops: get them with "
            "`logits, auxiliary_loss = tj.forward(module, params, batch, seeds)`, and add them to the result"
        )
