"""The loop on the device that beam search and sampling share."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

# A model, as decoding sees it: from each beam's last token and a cache to the next logits and the next cache.
Step = Callable[[Int[Array, "batch beams"], Any], tuple[Float[Array, "batch beams vocab"], Any]]

State = TypeVar("State", bound=Any)  # has `done`, a flag for each row


def advance(extend: Callable[[State], State], state: State, until_done: ArrayLike, max_steps: ArrayLike) -> State:
    """Extends the state until `until_done` of its rows are done, but at most `max_steps` times."""

    def goes_on(carry: tuple[Array, State]) -> Array:
        steps, state = carry
        return (steps < max_steps) & (state.done.sum() < until_done)

    def take_step(carry: tuple[Array, State]) -> tuple[Array, State]:
        steps, state = carry
        return steps + 1, extend(state)

    _, state = lax.while_loop(goes_on, take_step, (jnp.int32(0), state))
    return state
