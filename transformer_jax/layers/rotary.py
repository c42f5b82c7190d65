"""Rotary positions (RoPE; Su et al., 2021), and the ways to stretch them over a longer context.

Each pair of a query's or key's columns is turned by the angle position * frequency, where the frequency of pair i is
base ** (-2i / head_dim). The score of a query and a key then depends only on the distance between them.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from transformer_jax.kernels import xla_hints
from transformer_jax.layers.positions import angles, frequencies

# A scaling's default `slow_turns` and `fast_turns`, from Llama 3.1 and from YaRN's paper.
USUAL_TURNS = {"llama3": (1.0, 4.0), "yarn": (1.0, 32.0)}


class Rotation(NamedTuple):
    """Rotary positions (RoPE), made by `rotary_positions`. Call it on queries or keys, to turn them.

    `[batch, length, heads, head_dim]` -> the same shape. Column i turns with column i + head_dim / 2.
    """

    cos: Float[Array, "batch length 1 half"]
    sin: Float[Array, "batch length 1 half"]

    def __call__(self, x: Float[Array, "batch length heads dim"]) -> Float[Array, "batch length heads dim"]:
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=-1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Rope:
    """The settings of one layer's rotary positions.

    A scaling divides frequencies by `factor`. "linear" (Chen et al., 2023) divides them all. "llama3" and "yarn"
    (Peng et al., 2023) divide those that make fewer than `slow_turns` turns over the `original_length`, leave alone
    those that make more than `fast_turns`, and blend the two in between.
    """

    head_dim: int
    base: float
    scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    factor: float = 1.0
    original_length: int | None = None
    slow_turns: float | None = None
    fast_turns: float | None = None
    gain: float | None = None  # multiplies the queries and the keys, under "yarn"

    def __post_init__(self) -> None:
        if self.head_dim % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.head_dim}")
        if self.scaling in USUAL_TURNS:
            slow, fast = self._turns
            if self.original_length is None:
                raise ValueError(f"rope_scaling={self.scaling} needs rope_original_length")
            if slow >= fast:
                raise ValueError(f"rope_slow_turns must be below rope_fast_turns, but they are {slow} and {fast}")
        if self.scaling == "yarn" and self.base <= 1:
            raise ValueError(f"rope_base must be above 1 for yarn, not {self.base}")

    def at(self, positions: Int[ArrayLike, "#batch length"]) -> Rotation:
        """The rotation of tokens at these positions."""
        plain = frequencies(self.head_dim, self.base)
        share = self._share_scaled(plain)
        turned = angles(positions, plain * (1 - share) + plain / self.factor * share)[..., None, :]
        rotation = Rotation(jnp.cos(turned), jnp.sin(turned))
        if self.scaling == "yarn":
            gain = self.gain or 1 + 0.1 * math.log(max(self.factor, 1))
            rotation = Rotation(rotation.cos * gain, rotation.sin * gain)
        return xla_hints.computed_once(rotation)  # every head of every layer reads it

    @property
    def _turns(self) -> tuple[float, float]:
        usual_slow, usual_fast = USUAL_TURNS[self.scaling]
        return self.slow_turns or usual_slow, self.fast_turns or usual_fast

    def _share_scaled(self, plain: Float[np.ndarray, " half"]) -> Float[np.ndarray, " half"] | float:
        """For each frequency, 1 if it is divided by the factor, 0 if it is left alone, or a blend."""
        if self.scaling in ("none", "linear"):
            return float(self.scaling == "linear")
        assert self.original_length
        slow, fast = self._turns
        turns = plain * self.original_length / (2 * math.pi)
        if self.scaling == "llama3":  # its blend is linear in the turns
            return np.clip((fast - turns) / (fast - slow), 0, 1)

        # YaRN's is linear in the pair's index, between whole pairs.
        def pair_that_makes(count: float) -> float:
            return self.head_dim / 2 * math.log(turns[0] / count, self.base)

        first = max(math.floor(pair_that_makes(fast)), 0)
        last = min(math.ceil(pair_that_makes(slow)), self.head_dim - 1)
        return np.clip((np.arange(len(plain)) - first) / ((last - first) or 0.001), 0, 1)


def rotary_positions(positions: Int[ArrayLike, "#batch length"], head_dim: int, base: float = 10_000.0) -> Rotation:
    """Rotary positions (RoPE) for tokens at `positions`, `[batch, length]` or `[length]`.

    Give the result to `MultiHeadAttention` or `Block` as `rotation`, or call it on your own queries and keys,
    `[batch, length, heads, head_dim]`.
    """
    return Rope(head_dim, base).at(positions)
