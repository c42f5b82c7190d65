"""The linear map that the other layers build on."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.kernels.int8 import Int8
from transformer_jax.weights.matmul import matmul


class Dense(nn.Dense):
    """x W + b, through our `matmul`. It is an `nn.Dense`, so that interceptors which look for those find it."""

    @nn.compact
    def __call__(self, inputs: Float[Array, "... n"]) -> Float[Array, "... features"]:
        kernel = kernel_param(self, self.kernel_init, (inputs.shape[-1], self.features))
        y = matmul(jnp.asarray(inputs, self.dtype), kernel)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,))
            y += jnp.expand_dims(jnp.asarray(bias, y.dtype), range(y.ndim - 1))
        return y


def kernel_param(module: nn.Module, initializer: nn.initializers.Initializer, shape: tuple[int, ...]) -> Any:
    """The module's parameter "kernel". Flax would refuse an `Int8`, whose arrays have other shapes than the matrix."""
    kernel: Any = module.get_variable("params", "kernel")
    if isinstance(kernel, Int8) and kernel.shape == shape:
        return kernel
    return module.param("kernel", initializer, shape)


def dense(features: int, use_bias: bool, dtype: DTypeLike, starts_at_zero: bool = False) -> Dense:
    """A layer with float32 parameters and a matmul in `dtype`. One that starts at zero switches its branch off."""
    kernel_init = nn.initializers.zeros if starts_at_zero else nn.initializers.xavier_uniform()
    return Dense(features, use_bias=use_bias, dtype=dtype, kernel_init=kernel_init)
