"""Compares an attention kernel with the XLA path on this machine, before training relies on it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from transformer_jax.kernels import trial
from transformer_jax.kernels.attention.api import dot_product_attention
from transformer_jax.kernels.attention.selection import LONGEST_CUDNN_MASK, Choice, Needs, choose, obstacle

TRIAL_LENGTH = 640  # more than one block in every kernel


def verified_choice(
    requested: str, *, dtype: DTypeLike, head_dim: int, length: int, dropout: bool | float, dense_bias: bool
) -> Choice:
    """The implementation for packed rows of `length` tokens, after comparing it with the XLA path on a small case.

    If the outputs or gradients differ, or the kernel does not compile, the result is a path that is right, and its
    reason says what happened. Call it outside `jit`.
    """
    needs = Needs(dtype, head_dim, head_dim, length, length, bool(dropout), bias=dense_bias)
    choice = choose(requested, needs)
    if choice.name == "xla":
        return choice
    fault = _fault(choice.name, needs)
    if fault is None:
        return Choice(choice.name, f"{choice.reason}; it matches the XLA path on a small case")
    cudnn_is_next = choice.name == "pallas" and length <= LONGEST_CUDNN_MASK and not obstacle("cudnn", needs)
    return Choice("cudnn" if cudnn_is_next and _fault("cudnn", needs) is None else "xla", fault)


def output_and_gradients(
    attend: Callable[..., Array], q: Array, k: Array, v: Array, cotangent: Array, **options: Any
) -> tuple[Array, ...]:
    """`attend(q, k, v, **options)` and its gradients for q, k and v."""
    out, pull = jax.vjp(functools.partial(attend, **options), q, k, v)
    return out, *pull(cotangent)


def _fault(name: str, needs: Needs) -> str | None:
    """What goes wrong when an implementation runs a small case on one device, or None."""
    length = int(np.clip(needs.queries, 16, TRIAL_LENGTH))
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (
        rng.standard_normal((2, length, heads, needs.head_dim)).astype(needs.dtype) for heads in (2, 1, 1, 2)
    )
    # A row of three segments and padding, and a row that is one segment.
    ends = [length // 7, length // 2, length - 3]
    ids = np.stack([(np.digitize(np.arange(length), ends) + 1) % 4, np.ones(length)]).astype(np.int32)

    def run(implementation: str, *arrays: Any) -> tuple[Array, ...]:
        attend = functools.partial(
            dot_product_attention,
            causal=True,
            segment_ids=ids,
            dropout_rate=0.25 if needs.dropout else 0.0,
            dropout_seeds=jnp.array([1, 2], jnp.uint32),
            implementation=implementation,
        )
        return jax.jit(functools.partial(output_and_gradients, attend))(*arrays)

    exact = [x.astype(np.float32) for x in (q, k, v, cotangent)]
    return trial.fault(f"{name} attention", lambda: run(name, q, k, v, cotangent), lambda: run("xla", *exact))
