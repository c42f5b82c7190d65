"""Hands each device's arrays to the kernel that was chosen."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.kernels.attention import blockwise, dense, meshes, registry
from transformer_jax.kernels.attention.call import Kernel
from transformer_jax.kernels.attention.meshes import Layout, Operands
from transformer_jax.kernels.attention.ranges import key_ranges
from transformer_jax.kernels.dropout import fold


class Options(NamedTuple):
    """The numbers that a kernel is compiled for."""

    scale: float
    dropout_rate: float
    soft_cap: float | None


def fits_one_block(queries: int, keys: int) -> bool:
    """Whether to skip the loops: the scores are few, or one side is so short that they are linear in the other."""
    return queries * keys <= 512**2 or min(queries, keys) <= 128


def attend(x: Operands, kernel: Kernel, layout: Layout | None, options: Options) -> Array:
    """Attention by that kernel. `x.seeds` has one seed a row."""
    if kernel == registry.XLA:
        kernel = Kernel("xla", "dense" if fits_one_block(x.q.shape[1], x.k.shape[1]) else "blockwise")
    return _attend(x, kernel, layout, options)


# Under jit, all the layers of a model share one trace and one lowering of each kernel.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _attend(x: Operands, kernel: Kernel, layout: Layout | None, options: Options) -> Array:
    if x.seeds is not None:
        x = x._replace(seeds=fold(x.seeds[:, None], jnp.arange(x.q.shape[2])))
    if x.ranges is None and kernel.implementation != "xla":
        x = x._replace(ranges=key_ranges(len(x.q), x.q.shape[1], x.k.shape[1]))
    # The compiler can split plain array code itself, and does better than a guess.
    if kernel == ("xla", "dense") and layout is not None and layout.guessed and not layout.mesh.explicit_axes:
        layout = None
    return meshes.on_shards(functools.partial(_on_one_device, kernel, options), x, layout)


def _on_one_device(kernel: Kernel, options: Options, x: Operands) -> Array:
    if kernel.implementation == "xla":
        path: Any = dense if kernel.variant == "dense" else blockwise
        return path.attend(x.q, x.k, x.v, x.ranges and x.ranges.keys, x.seeds, x.mask, x.bias, **options._asdict())
    attend = functools.partial(registry.module(kernel.implementation).attend, x.q, x.k, x.v, x.ranges)
    if kernel.implementation == "cudnn":
        return attend(scale=options.scale, mask=x.mask, variant=kernel.variant)
    return attend(x.seeds, **options._asdict(), variant=kernel.variant)
