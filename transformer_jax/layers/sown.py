"""The Flax collections into which layers sow what training needs besides their output."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

AUXILIARY_LOSSES = "losses"  # any submodule may sow terms of the training loss here
EXPERT_LOAD = "expert_load"  # the number of tokens that each expert got: [experts], or in a stack [layers, experts]

ExpertLoad = tuple[Float[Array, "*layers experts"], ...]  # all that was sown there, which in a dense model is nothing


class RowLosses(NamedTuple):
    """An auxiliary loss that each row of a batch has on its own. The sum of `terms` is the mean over the rows.

    Training weighs each row by its scored tokens instead, so that it does not matter which rows share a microbatch.
    """

    terms: Float[Array, "*layers batch"]

    @classmethod
    def of(cls, by_row: Float[Array, " batch"]) -> "RowLosses":
        return cls(by_row / len(by_row))

    def mean(self, row_weights: Float[Array, " batch"] | None) -> Float[Array, ""]:
        """The weighted mean over the rows, summed over the layers."""
        rows = self.terms.shape[-1]
        if row_weights is None or len(row_weights) != rows:  # a user's module may have regrouped its rows
            return self.terms.sum()
        total = row_weights.sum()
        shares = row_weights / jnp.where(total > 0, total, 1)
        return rows * jnp.sum(self.terms.reshape(-1, rows).sum(0) * shares)
