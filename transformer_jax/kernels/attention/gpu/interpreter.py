"""The GPU kernel in JAX's CPU interpreter. It runs in a host callback, so that whole models can use it on a mesh."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.kernels import mosaic
from transformer_jax.kernels.attention import gpu
from transformer_jax.kernels.attention.ranges import Ranges

Keywords = tuple[tuple[str, Any], ...]  # those of `gpu.attend`, in a form that can be hashed

unsupported = gpu.unsupported
variants = gpu.variants


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Only checks that the interpreter is there: each callback switches it on for itself."""
    if reason := gpu.uninterpretable():
        raise RuntimeError(reason)
    yield


def attend(
    q: Array,
    k: Array,
    v: Array,
    ranges: Ranges,
    seeds: Array | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None = None,
    variant: gpu.Variant | None = None,
) -> Array:
    """`gpu.attend`, interpreted."""
    options = {"scale": scale, "dropout_rate": dropout_rate, "soft_cap": soft_cap, "variant": variant}
    return _attend(tuple(options.items()), (q, k, v), ranges, seeds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Keywords, qkv: tuple[Array, ...], ranges: Ranges, seeds: Array | None) -> Array:
    return _on_host(options, qkv[0], qkv, ranges, seeds, None)


def _attend_forward(options: Keywords, qkv: tuple[Array, ...], ranges: Ranges, seeds: Array | None) -> tuple:
    return _attend(options, qkv, ranges, seeds), (qkv, ranges, seeds)


def _attend_backward(options: Keywords, residuals: tuple, d_out: Array) -> tuple:
    qkv, ranges, seeds = residuals
    return _on_host(options, qkv, qkv, ranges, seeds, d_out), None, None


_attend.defvjp(_attend_forward, _attend_backward)


def _on_host(options: Keywords, like: Any, *arrays: Any) -> Any:
    results = mosaic.on_host(functools.partial(_output_or_gradients, options), like, *arrays)
    # The zeros tell a caller's shard_map over which devices the results differ.
    return jax.tree.map(lambda result, x: result + jnp.zeros_like(x), results, like)


@functools.partial(jax.jit, static_argnums=0)
def _output_or_gradients(options: Keywords, qkv: Any, ranges: Ranges, seeds: Any, d_out: Any) -> Any:
    def kernel(q: Array, k: Array, v: Array) -> Array:
        return gpu.attend(q, k, v, ranges, seeds, **dict(options))

    if d_out is None:
        return kernel(*qkv)
    _, pull_back = jax.vjp(kernel, *qkv)
    return pull_back(d_out)
