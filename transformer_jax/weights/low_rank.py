"""LoRA's kind of weight (Hu et al., 2021): a frozen matrix and a trained update of low rank.

x (W + scale * A B) = x W + (scale * x A) B
"""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """The matrix `base + scale * a @ b`, which `matmul` never forms. In a stack, each array has a layer axis."""

    base: Float[Array, "*layers n m"]  # it comes first, as Flax checks the shape of a parameter's first array
    a: Float[Array, "*layers n rank"]
    b: Float[Array, "*layers rank m"]
    scale: float = dataclasses.field(metadata={"static": True})

    def merged(self) -> Float[Array, "*layers n m"]:
        """The same matrix as one float32 array, on the host or the devices as its parts are."""
        matrix = (self.scale * self.a) @ self.b
        matrix += self.base.astype(np.float32, copy=False)
        return matrix


def merged(params: PyTree) -> PyTree:
    """The parameters with a plain array in place of each `LowRank`."""

    def is_low_rank(weight: object) -> bool:
        return isinstance(weight, LowRank)

    return jax.tree.map(lambda weight: weight.merged() if is_low_rank(weight) else weight, params, is_leaf=is_low_rank)
