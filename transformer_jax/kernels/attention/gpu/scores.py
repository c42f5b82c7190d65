"""How the products q @ k.T become the exponents of the softmax.

    exponent = scale * product,  or under a soft cap  cap * tanh(scale * product / cap).

A *score* is the exponent without its outer factor. The kernels apply that factor together with the subtraction that
follows it, in one instruction.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from transformer_jax.kernels.mosaic import LOG2E


class Scoring(NamedTuple):
    """A positive scale, and the soft cap if there is one."""

    scale: float
    soft_cap: float | None

    @property
    def factor(self) -> float:
        """The factor that turns a score into an exponent of 2."""
        return (self.soft_cap or self.scale) * LOG2E

    def scores(self, products: Array) -> Array:
        if self.soft_cap is None:
            return products
        # The hardware's tanh is right to 11 bits, which under a cap of 50 would move a weight by 2%. Its exponential
        # and its inverse square root are right to 22, and tanh(x) = 1 - 2 / (1 + exp(2 x)).
        root = lax.rsqrt(1 + jnp.exp2(products * (2 * LOG2E * self.scale / self.soft_cap)))
        return 1 - 2 * root * root

    def soft_cap_gradient(self, d_exponents: Array, scores: Array) -> Array:
        """Takes a gradient back through the cap, to `scale * products`. Hidden scores are -inf, and get none."""
        if self.soft_cap is None:
            return d_exponents
        return d_exponents * jnp.maximum(1 - scores * scores, 0.0)
