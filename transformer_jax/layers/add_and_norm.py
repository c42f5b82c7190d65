"""Add & Norm: the residual connection and layer normalisation around each sublayer (sections 3.1 and 5.4).

Post-LN, the paper's    x = norm(x + dropout(sublayer(x)))
Pre-LN                  x = x + dropout(sublayer(norm(x)))
both, as in Gemma 2     x = x + dropout(output_norm(sublayer(norm(x))))

The arithmetic is `add` and `normalize`, in kernels/norm.py.
"""

import dataclasses
from collections.abc import Callable

from transformer_jax.kernels.dropout import Seeds
from transformer_jax.kernels.norm import Hidden, add
from transformer_jax.layers.norm import Norm


@dataclasses.dataclass(frozen=True)
class ResidualStream:
    """The `x` of the formulas above, on its way through a block.

    One kernel can do an addition and the norm that follows it. Under Pre-LN that norm is the next sublayer's, so the
    stream holds each addition back until then.
    """

    x: Hidden
    pre_norm: bool
    dropout_rate: float
    pending: Hidden | None = None  # the last sublayer's output, if it has not been added to x yet
    pending_seeds: Seeds | None = None  # of its dropout

    def add_and_norm(self, sublayer: Callable[[Hidden], Hidden], norm: Norm, seeds: Seeds | None) -> "ResidualStream":
        """The stream after one more sublayer. `seeds` are for the dropout on its output."""
        if not self.pre_norm:
            # norm(x + dropout(sublayer(x)))
            _, normalized = norm.add_and_normalize(self.x, sublayer(self.x), seeds, self.dropout_rate)
            return dataclasses.replace(self, x=normalized)
        # x + dropout(sublayer(norm(x))), where the last sublayer's addition is made now, and this one's later
        x, normalized = norm.add_and_normalize(self.x, self.pending, self.pending_seeds, self.dropout_rate)
        return dataclasses.replace(self, x=x, pending=sublayer(normalized), pending_seeds=seeds)

    def output(self) -> Hidden:
        """`x` with every sublayer's output added."""
        if self.pending is None:
            return self.x
        return add(self.x, self.pending, self.pending_seeds, self.dropout_rate)
