"""Learning-rate schedules. The paper's, equation 3, is

    rate = width ** -0.5 * min(step ** -0.5, step * warmup ** -1.5) = peak * min(step / warmup, sqrt(warmup / step))

The second form is the one that runs, as the other schedules share its warm-up and its peak.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from transformer_jax.config.schema import OptimizerConfig


def paper_learning_rate(step: float, width: int, warmup: float) -> float:
    """Equation 3 of the paper: the rate rises linearly for `warmup` steps, then falls as 1 / sqrt(step)."""
    return width**-0.5 * min(step**-0.5, step * warmup**-1.5)


TRAPEZOID_DECAY = 0.7  # the share of the run over which the rate falls to zero
COSINE_FLOOR = 0.1  # the share of the peak at which the rate ends


def schedule(config: OptimizerConfig, width: int, steps: int) -> Callable[[ArrayLike], Array]:
    """The learning rate as a function of the step, counted from 1, in a run of `steps` steps.

    Each schedule is a linear warm-up to a peak, then a decay. "paper" with the default peak is equation 3.
    """
    warmup = config.warmup * steps if config.warmup < 1 else config.warmup
    warmup = max(1.0, warmup)
    peak = config.learning_rate or paper_learning_rate(step=warmup, width=width, warmup=warmup)

    def decay(step: Array) -> Array:
        match config.schedule:
            case "paper":
                return jnp.sqrt(warmup / step)
            case "trapezoid":
                return (steps + 1 - step) / (TRAPEZOID_DECAY * steps)
            case "linear":
                return (steps + 1 - step) / max(steps + 1 - warmup, 1)
            case "cosine":
                progress = jnp.clip((step - warmup) / max(steps - warmup, 1), 0, 1)
                return COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + jnp.cos(jnp.pi * progress)) / 2
            case "constant":
                return jnp.ones(())

    def learning_rate(step: ArrayLike) -> Array:
        step = jnp.asarray(step, jnp.float32)
        return peak * jnp.minimum(step / warmup, jnp.minimum(decay(step), 1))

    return learning_rate
