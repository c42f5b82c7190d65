"""Layer normalisation and its root-mean-square form."""

from flax import linen as nn
from jaxtyping import Array, Float

from transformer_jax.kernels.dropout import Seeds
from transformer_jax.kernels.norm import Hidden, add_norm, normalize


class Norm(nn.Module):
    """LayerNorm (`kind="layer"`) or RMSNorm (`"rms"`) over the last axis, computed in float32."""

    kind: str = "layer"
    epsilon: float = 1e-5
    row_kernels: bool = False

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return normalize(x, *self._scale_and_bias(x.shape[-1]), self.epsilon)

    def of_sum(
        self, x: Hidden, branch: Hidden | None = None, seeds: Seeds | None = None, rate: float = 0.0
    ) -> tuple[Hidden, Hidden]:
        """x + dropout(branch), or without a branch x, and its norm. Only this form can use the row kernels."""
        scale, bias = self._scale_and_bias(x.shape[-1])
        return add_norm(x, branch, scale, bias, seeds, epsilon=self.epsilon, rate=rate, row_kernels=self.row_kernels)

    @nn.compact
    def _scale_and_bias(self, width: int) -> tuple[Array, Array | None]:
        scale = self.param("scale", nn.initializers.ones, (width,))
        return scale, self.param("bias", nn.initializers.zeros, (width,)) if self.kind == "layer" else None
