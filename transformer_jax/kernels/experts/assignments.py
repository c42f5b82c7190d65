"""Sorting the pairs of a token and an expert by expert."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Assignments(NamedTuple):
    """Pairs of a token and an expert: the first expert's, then the second's, and so on. The rest are unused."""

    tokens: Int[Array, " pairs"]  # rising within each expert's part
    gates: Float[Array, " pairs"]
    counts: Int[Array, " experts"]


def sort_by_expert(choices: Int[Array, "tokens k"], gates: Float[Array, "tokens k"], experts: int) -> Assignments:
    """The pairs whose choice is from 0 to below `experts`. Any other is padding's, or for another device."""
    tokens, k = choices.shape
    keys = jnp.where(choices < 0, experts, choices).ravel()
    order = jnp.argsort(keys, stable=True)[: tokens * min(k, experts)]  # a token chooses an expert at most once
    counts = jnp.sum(keys[:, None] == jnp.arange(experts)[None], axis=0, dtype=jnp.int32)
    return Assignments(order // k, gates.ravel().at[order].get(unique_indices=True), counts)
