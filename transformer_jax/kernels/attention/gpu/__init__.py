"""Fused attention for Hopper GPUs, in Pallas's Mosaic GPU dialect.

`tiles` holds what the kernels share, `forward` and `backward` the kernels, and `fused` joins them into one
differentiable function. They load on first use, as Mosaic GPU is slow to import and differs in older JAX.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.ranges import Ranges

MAX_HEAD_DIM = 128
OLDEST_JAX = (0, 11, 2)
OLDEST_INTERPRETER = (0, 12, 2)


def unsupported(dtype: DTypeLike, head_dim: int) -> str | None:
    """Why the kernel cannot take such inputs, or None if it can."""
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the GPU kernel takes bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if head_dim > MAX_HEAD_DIM:
        return f"the GPU kernel takes head sizes up to {MAX_HEAD_DIM}, not {head_dim}"
    return _outdated("the GPU kernel", OLDEST_JAX)


def uninterpretable() -> str | None:
    """Why `interpreted` cannot work with this JAX, or None if it can."""
    return _outdated("the GPU interpreter", OLDEST_INTERPRETER)


def _outdated(what: str, oldest: tuple[int, ...]) -> str | None:
    if jax.__version_info__ >= oldest:
        return None
    return f"{what} needs JAX {'.'.join(map(str, oldest))} or newer, not {jax.__version__}"


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges,
    seeds: UInt32[Array, "batch heads"] | None,
    *,
    scale: float,
    dropout_rate: float,
) -> Float[Array, "batch queries heads dim"]:
    """Differentiable attention over one device's arrays. A query that sees no key gives zeros."""
    if reason := unsupported(q.dtype, q.shape[-1]):
        raise ValueError(reason)
    from transformer_jax.kernels.attention.gpu import fused

    if seeds is None or not dropout_rate:
        seeds, dropout_rate = None, 0.0
    return fused.attend(q, k, v, ranges, seeds, float(scale), float(dropout_rate))


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Runs the kernels traced inside on the CPU, and raises an error if their memory accesses race.

    JAX's interpreter can run neither on several devices at once nor under the gradient of `jax.checkpoint`.
    """
    if reason := uninterpretable():
        raise RuntimeError(reason)
    import jax.experimental.pallas.mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, on_race="raise")):
        try:
            yield
        finally:
            jax.effects_barrier()  # Dispatch is asynchronous: an error must surface here, not in later work.
