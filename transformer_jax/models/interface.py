"""What training and decoding ask of a module, ours or a user's own. Nothing here knows a `ModelConfig`.

A module is any Linen module whose call gives logits `[batch, length, vocab]`. Its inputs come by name:

    one sequence    __call__(tokens, segment_ids, dropout_seeds=None)
    a translator    __call__(source, target, source_segment_ids, target_segment_ids, dropout_seeds=None)

That is enough to train and to decode. Further methods make either faster:

    the fused loss      hidden(the same inputs) -> [batch, length, width]
                        output_layer(hidden) -> OutputLayer
    a cache             prefill(tokens, lengths, steps) -> logits [batch, vocab], cache     for a language model
                        start(source, segment_ids, beams, steps) -> cache                   for a translator
                        step(tokens [batch, beams], cache) -> logits [batch, beams, vocab], cache

`steps` is the number of new tokens for which the cache needs room.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from transformer_jax.errors import InputError, first_line
from transformer_jax.kernels.dropout import Seeds
from transformer_jax.kernels.int8 import Int8
from transformer_jax.layers.sown import AUXILIARY_LOSSES, EXPERT_LOAD, ExpertLoad, RowLosses


class OutputLayer(NamedTuple):
    """The logits `features @ table.T + bias`, not yet multiplied out. A `soft_cap` makes them cap * tanh(z / cap)."""

    features: Float[Array, "batch length width"]
    table: Float[Array, "vocab width"] | Int8
    bias: Float[Array, " vocab"] | None = None
    soft_cap: float | None = None


class Outputs(NamedTuple):
    """The logits of one forward pass, and what its layers sowed."""

    logits: Float[Array, "batch length vocab"] | OutputLayer
    auxiliary_loss: Float[Array, ""] | None  # the sum of all that was sown into "losses", if anything was
    expert_load: ExpertLoad = ()  # the number of tokens that each expert got


def takes(function: Any, *arguments: Any, **keywords: Any) -> bool:
    """Whether something can be called with such arguments."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def example_inputs(sequences: int) -> dict[str, Array]:
    """The smallest inputs with which a module on one sequence, or a translator on two, can be initialised."""
    names = ["tokens", "segment_ids"]
    if sequences == 2:
        names = ["source", "target", "source_segment_ids", "target_segment_ids"]
    return {name: jnp.ones((1, 1), jnp.int32) for name in names}


def initial_params(module: nn.Module, key: PRNGKeyArray, inputs: Mapping[str, Any]) -> PyTree:
    """A module's parameters as plain dicts of arrays. `inputs` are those of any batch."""
    try:
        variables = module.init(key, **inputs, mutable="params")
    except (errors.ScopeCollectionNotFound, errors.ScopeVariableNotFoundError) as error:
        raise InputError(
            f"{type(module).__name__} keeps variables outside 'params', such as batch statistics, "
            f"which cannot be trained or saved: {first_line(error)}"
        ) from None
    return nn.meta.unbox(variables["params"])


def forward(
    module: nn.Module,
    variables: PyTree,
    inputs: Mapping[str, Any],
    dropout_seeds: Seeds | None = None,
    fused: bool = True,
    row_weights: Float[Array, " batch"] | None = None,
) -> Outputs:
    """Runs a module on a batch. With seeds it runs as in training, and also has Flax's "dropout" stream.

    If `fused`, a module that has an output layer gives that in place of its logits. `row_weights` say how much each
    row counts in the auxiliary losses that rows have on their own. By default all count the same.
    """

    def call(module: Any) -> Any:
        if fused and has_output_layer(module):
            return OutputLayer(*module.output_layer(module.hidden(**inputs, dropout_seeds=dropout_seeds)))
        return module(**inputs, dropout_seeds=dropout_seeds)

    rngs = None if dropout_seeds is None else {"dropout": jax.random.key(dropout_seeds[0])}
    logits, sown = module.apply(variables, method=call, rngs=rngs, mutable=[AUXILIARY_LOSSES, EXPERT_LOAD])
    losses = jax.tree.leaves(sown.get(AUXILIARY_LOSSES), is_leaf=lambda node: isinstance(node, RowLosses))
    terms = [
        loss.mean(row_weights) if isinstance(loss, RowLosses) else jnp.sum(loss, dtype=jnp.float32) for loss in losses
    ]
    return Outputs(logits, sum(terms[1:], terms[0]) if terms else None, tuple(jax.tree.leaves(sown.get(EXPERT_LOAD))))


def has_output_layer(module: nn.Module) -> bool:
    """Whether `output_layer` stands for the module's call. It does not in a subclass that changes only the call."""
    for cls in type(module).__mro__:
        if "output_layer" in vars(cls):
            return hasattr(module, "hidden")
        if "__call__" in vars(cls) or "logits" in vars(cls):
            return False
    return False
