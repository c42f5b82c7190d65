"""Tries a kernel on this machine before training relies on it: we cannot test every chip that users have."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike

TOLERANCE = 0.02  # rounding to bfloat16 accounts for under 0.01


def fault(name: str, kernel: Callable[[], Sequence[ArrayLike]], plain: Callable[[], Sequence[ArrayLike]]) -> str | None:
    """What goes wrong when `kernel()` stands in for `plain()` on one device, or None. Call it outside `jit`."""
    with jax.set_mesh(None):
        with jax.default_matmul_precision("highest"):
            expected = plain()
        try:
            got = jax.block_until_ready(kernel())
        except Exception as error:  # each compiler has exceptions of its own
            return f"{name} failed on a small case ({type(error).__name__}: {str(error)[:300]})"
    difference = relative_error(got, expected)
    if difference < TOLERANCE:
        return None
    return f"{name} differs from the XLA path on a small case (relative error {difference:.2g})"


def relative_error(got: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
    """The largest |got - expected| / |expected| among pairs of arrays. It is NaN if any value is."""
    pairs = ((np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in zip(got, expected, strict=True))
    return float(np.max([np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30) for a, b in pairs]))
