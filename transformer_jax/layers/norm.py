"""Layer normalisation and its root-mean-square form:

LayerNorm(x) = (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias
RMSNorm(x) = x / sqrt(mean(x ** 2) + epsilon) * scale
"""

from flax import linen as nn
from jaxtyping import Array, Float

from transformer_jax.kernels.dropout import Seeds
from transformer_jax.kernels.norm import Hidden, add_norm, normalize


class Norm(nn.Module):
    """LayerNorm (`variant="layer"`) or RMSNorm (`"rms"`) over the last axis, computed in float32."""

    variant: str = "layer"
    epsilon: float = 1e-5
    row_kernels: bool = False  # whether `add_and_normalize` may use the fused GPU kernel

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        scale, bias = self._scale_and_bias(x.shape[-1])
        return normalize(x, scale, bias, self.epsilon)

    def add_and_normalize(
        self, x: Hidden, branch: Hidden | None = None, seeds: Seeds | None = None, dropout_rate: float = 0.0
    ) -> tuple[Hidden, Hidden]:
        """The sum x + dropout(branch), and its norm. Without a branch, the sum is x."""
        scale, bias = self._scale_and_bias(x.shape[-1])
        rate = 0.0 if branch is None else dropout_rate
        return add_norm(x, branch, scale, bias, seeds, epsilon=self.epsilon, rate=rate, row_kernels=self.row_kernels)

    @nn.compact
    def _scale_and_bias(self, width: int) -> tuple[Array, Array | None]:
        scale = self.param("scale", nn.initializers.ones, (width,))
        if self.variant == "rms":
            return scale, None
        return scale, self.param("bias", nn.initializers.zeros, (width,))
