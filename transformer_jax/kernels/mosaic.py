"""What our Mosaic GPU kernels share: some arithmetic, the JAX that can build them, and a way to run on a CPU."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

OLDEST_JAX = (0, 11, 2)
OLDEST_INTERPRETER = (0, 12, 2)
LOG2E = math.log2(math.e)  # the hardware's exponential has base 2

_one_at_a_time = threading.Lock()  # the interpreter keeps its memory in globals


def divide(index: Array, size: int) -> tuple[Array, Array]:
    """`divmod` without its corrections for negative numbers."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def unbuildable() -> str | None:
    """Why this JAX cannot build the kernels, or None if it can."""
    return _outdated("the GPU kernel", OLDEST_JAX)


def uninterpretable() -> str | None:
    """Why `interpreted` cannot work with this JAX, or None if it can."""
    return _outdated("the GPU interpreter", OLDEST_INTERPRETER)


def _outdated(what: str, oldest: tuple[int, ...]) -> str | None:
    if jax.__version_info__ >= oldest:
        return None
    return f"{what} needs JAX {'.'.join(map(str, oldest))} or newer, not {jax.__version__}"


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Runs the kernels traced inside on the CPU, and raises an error if their memory accesses race."""
    if reason := uninterpretable():
        raise RuntimeError(reason)
    import jax.experimental.pallas.mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, on_race="raise")):
        try:
            yield
        finally:
            jax.effects_barrier()  # Dispatch is asynchronous: an error must surface here, not in later work.


def on_host(function: Callable[..., Any], like: Any, *arrays: Any) -> Any:
    """`function(*arrays)`, `interpreted` in a host callback. Its results have the shapes and types of `like`.

    JAX's interpreter runs neither on several devices at once nor under the gradient of `jax.checkpoint`. A callback
    does both, and hands each device's share to the interpreter in turn.
    """

    def callback(*arrays: Any) -> Any:
        with _one_at_a_time, jax.set_mesh(None), interpreted():
            return jax.device_get(function(*jax.device_get(arrays)))

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.pure_callback(callback, shapes, *arrays, vmap_method="sequential")
