"""Random arrays for trials."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

PERIOD = 262_147  # a prime, so that no two rows, heads or tiles hold the same numbers


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, mean: float = 0.0) -> np.ndarray:
    """Standard normal noise. It repeats, because drawing all of a real batch would take seconds."""
    return np.resize(rng.normal(mean, 1, PERIOD).astype(jnp.dtype(dtype)), shape)
