"""The position-wise feed-forward network, equation 2 of the paper:

FFN(x) = max(0, x W1 + b1) W2 + b2
"""

import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.kernels.activations import ACTIVATIONS
from transformer_jax.layers.dense import dense
from transformer_jax.parallel import sharding


class FeedForward(nn.Module):
    """The feed-forward network of section 3.3: `[batch, length, width]` -> the same shape.

    Attributes:
        width: The size of the input and the output: the paper's d_model.
        ff_width: The inner layer's size: the paper's d_ff.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        gated: Multiplies the activation by a second projection. With "silu", that is SwiGLU.
        use_bias: Whether the projections have biases.
        zero_output: Starts the last projection at zero.
        dtype: The matmuls' precision. The parameters are float32.
    """

    width: int = 512
    ff_width: int = 2048
    activation: str = "relu"
    gated: bool = False
    use_bias: bool = True
    zero_output: bool = False
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.up = dense(self.ff_width, self.use_bias, self.dtype)
        if self.gated:
            self.gate = dense(self.ff_width, self.use_bias, self.dtype)
        self.down = dense(self.width, self.use_bias, self.dtype, self.zero_output)

    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
        activate = ACTIVATIONS[self.activation]
        hidden = activate(self.gate(x)) * self.up(x) if self.gated else activate(self.up(x))
        return self.down(sharding.constrain(hidden, sharding.FEED_FORWARD))
