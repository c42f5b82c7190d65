"""The experts' weights, and an expert's activation."""

from typing import NamedTuple

from jaxtyping import Array, Float

from transformer_jax.kernels.activations import ACTIVATIONS
from transformer_jax.kernels.int8 import Int8


class Projection(NamedTuple):
    """A linear map for each expert."""

    kernel: Float[Array, "experts inputs outputs"] | Int8
    bias: Float[Array, "experts outputs"] | None = None


class ExpertWeights(NamedTuple):
    """A feed-forward network for each expert."""

    inner: tuple[Projection, ...]  # the up projection, and in a gated network the gate's after it
    # Its bias is for the caller to add, once for all shards of ff_width.
    down: Float[Array, "experts ff_width width"] | Int8


def gated_hidden(
    projected: tuple[Float[Array, "rows ff_width"], ...], gates: Float[Array, " rows"], activation: str
) -> Float[Array, "rows ff_width"]:
    """The inner layer from its projections, times the router's gates.

    With the gates applied here, their gradient does not need the down projection's output.
    """
    hidden = ACTIVATIONS[activation](projected[-1])
    if len(projected) == 2:
        hidden *= projected[0]
    return (hidden * gates[:, None]).astype(hidden.dtype)
