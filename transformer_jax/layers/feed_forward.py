"""The position-wise feed-forward network."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.layers.dense import dense
from transformer_jax.parallel import sharding


@jax.custom_jvp
def _relu(x: Array) -> Array:
    """On a GPU, XLA makes a ReLU part of the product before it only if nothing else reads that product."""
    return jax.nn.relu(x)


# XLA would rewrite `out > 0` to read the input again.
_relu.defjvps(lambda tangent, out, _: jnp.where(out == 0, 0, tangent))


def _gelu_tanh(x: Array) -> Array:
    """On a GPU, XLA makes this part of the product before it only if the gradient shares none of its terms."""
    gelu = functools.partial(jax.nn.gelu, approximate=True)
    return jax.checkpoint(gelu)(x) if jax.default_backend() == "gpu" else gelu(x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": _relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": _gelu_tanh,
    "silu": jax.nn.silu,
}


class FeedForward(nn.Module):
    """Equation 2, max(0, x W1 + b1) W2 + b2: `[batch, length, width]` -> the same shape.

    `gated=True` multiplies the activation by a second projection; with `activation="silu"` that is SwiGLU.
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
        self.gate = dense(self.ff_width, self.use_bias, self.dtype) if self.gated else None
        self.down = dense(self.width, self.use_bias, self.dtype, self.zero_output)

    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
        activate = ACTIVATIONS[self.activation]
        hidden = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(sharding.constrain(hidden, sharding.WIDE))
