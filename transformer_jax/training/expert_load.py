"""How evenly a step used the experts of a mixture."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.layers.sown import ExpertLoad


def load_figures(load: ExpertLoad) -> dict[str, Float[Array, ""]]:
    """The loads of the busiest and of the idlest expert in any layer, as multiples of an even share."""
    if not load:
        return {}
    relative = []
    for counts in load:
        even_share = counts.mean(axis=-1, keepdims=True)
        relative.append(jnp.where(even_share > 0, counts / even_share, 1).ravel())
    every_expert = jnp.concatenate(relative)
    return {"expert_load_max": every_expert.max(), "expert_load_min": every_expert.min()}
