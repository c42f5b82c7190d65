"""Runs the chosen kernel on each device's arrays."""

import functools
from typing import NamedTuple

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
    """Whether XLA may store all the scores: they are few, or one side is so short that they grow linearly."""
    return queries * keys <= 512**2 or min(queries, keys) <= 128


def attend(x: Operands, kernel: Kernel, layout: Layout | None, options: Options) -> Array:
    """Computes attention with `kernel`. Here `x.seeds` has one seed a row, from which each head gets its own."""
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
        attend_by_xla = dense.attend if kernel.variant == "dense" else blockwise.attend
        visible_keys = None if x.ranges is None else x.ranges.keys
        return attend_by_xla(x.q, x.k, x.v, visible_keys, x.seeds, x.mask, x.bias, **options._asdict())
    module = registry.module(kernel.implementation)
    if kernel.implementation == "cudnn":
        return module.attend(x.q, x.k, x.v, x.ranges, scale=options.scale, mask=x.mask, variant=kernel.variant)
    return module.attend(x.q, x.k, x.v, x.ranges, x.seeds, **options._asdict(), variant=kernel.variant)
