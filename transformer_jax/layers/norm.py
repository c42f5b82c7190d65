"""Layer normalisation and its root-mean-square form."""

import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jaxtyping import Array, Float


class Norm(nn.Module):
    """LayerNorm (`kind="layer"`) or RMSNorm (`"rms"`) over the last axis, computed in float32."""

    kind: str = "layer"
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        y = x.astype(jnp.float32)
        if self.kind == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        y *= self.param("scale", nn.initializers.ones, x.shape[-1:])
        if self.kind == "layer":
            y += self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return y.astype(x.dtype)
