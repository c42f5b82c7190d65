"""The experts on `jax.lax.ragged_dot`, which multiplies each group of rows by its own matrix."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from transformer_jax.kernels.experts.assignments import Assignments
from transformer_jax.kernels.experts.network import ExpertWeights, Projection, gated_hidden
from transformer_jax.kernels.int8 import Int8


def on_ragged_dot(
    x: Float[Array, "tokens width"], weights: ExpertWeights, assignments: Assignments, activation: str
) -> Float[Array, "tokens width"]:
    """The sum of each token's experts, in float32."""
    tokens, gates, counts = assignments
    pairs = len(tokens)
    # What a kernel leaves in the rows after the last group is not defined, in a result or in a gradient.
    is_used = jnp.arange(pairs) < counts.sum()

    def project(rows: Array, projection: Projection) -> Array:
        assert not isinstance(projection.kernel, Int8)
        y = lax.ragged_dot(jnp.where(is_used[:, None], rows, 0), projection.kernel, counts)
        if projection.bias is not None:
            y += jnp.repeat(projection.bias, counts, axis=0, total_repeat_length=pairs)
        return jnp.where(is_used[:, None], y, 0)

    rows = x[tokens]
    hidden = gated_hidden(tuple(project(rows, projection) for projection in weights.inner), gates, activation)
    outputs = project(hidden, Projection(weights.down))
    return jnp.zeros(x.shape, jnp.float32).at[tokens].add(outputs.astype(jnp.float32))
