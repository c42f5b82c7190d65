"""The feed-forward network's activations, written so that a GPU computes them inside the matmul before them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_jvp
def _relu(x: Array) -> Array:
    """max(0, x). XLA makes it part of a matmul only if nothing else, such as the gradient, reads that matmul."""
    return jax.nn.relu(x)


# XLA would rewrite `out > 0` to read the input again.
_relu.defjvps(lambda tangent, out, _: jnp.where(out == 0, 0, tangent))


def _gelu_tanh(x: Array) -> Array:
    """GELU's tanh approximation. XLA makes it part of a matmul only if the gradient shares none of its terms."""
    gelu = functools.partial(jax.nn.gelu, approximate=True)
    if jax.default_backend() == "gpu":
        return jax.checkpoint(gelu)(x)
    return gelu(x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": _relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": _gelu_tanh,
    "silu": jax.nn.silu,
}
