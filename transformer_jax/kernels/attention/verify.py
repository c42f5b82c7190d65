"""Compares an attention kernel with the XLA path on this machine, before training relies on it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from transformer_jax.kernels import trial
from transformer_jax.kernels.attention.api import dot_product_attention
from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.ranges import Pattern
from transformer_jax.kernels.attention.selection import candidates

TRIAL_LENGTH = 640  # more than one block in every kernel


class Choice(NamedTuple):
    name: str
    reason: str


def verified_choice(
    requested: str, *, dtype: DTypeLike, head_dim: int, length: int, dropout: bool | float, dense_bias: bool
) -> Choice:
    """The implementation for packed rows of `length` tokens, after comparing it with the XLA path on a small case.

    If the outputs or gradients differ, or the kernel does not compile, the result is a path that is right, and its
    reason says what happened. Call it outside `jit`.
    """
    call = Call(jnp.dtype(dtype).name, 2, length, length, 2, 1, head_dim, head_dim, Pattern(True, None, "self"))
    call = call._replace(dropout_rate=float(dropout), bias=dense_bias)
    name = candidates(requested, call)[0].implementation
    if name == "xla":
        return Choice(name, "no fused kernel serves this")
    fault = _fault(name, call)
    return Choice("xla", fault) if fault else Choice(name, "it matches the XLA path on a small case")


def output_and_gradients(
    attend: Callable[..., Array], q: Array, k: Array, v: Array, cotangent: Array, **options: Any
) -> tuple[Array, ...]:
    """`attend(q, k, v, **options)` and its gradients for q, k and v."""
    out, pull = jax.vjp(functools.partial(attend, **options), q, k, v)
    return out, *pull(cotangent)


def _fault(name: str, needs: Call) -> str | None:
    """What goes wrong when an implementation runs a small case on one device, or None."""
    length = int(np.clip(needs.queries, 16, TRIAL_LENGTH))
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (
        rng.standard_normal((2, length, heads, needs.head_dim)).astype(jnp.dtype(needs.dtype)) for heads in (2, 1, 1, 2)
    )
    # A row of three segments and padding, and a row that is one segment.
    ends = [length // 7, length // 2, length - 3]
    ids = np.stack([(np.digitize(np.arange(length), ends) + 1) % 4, np.ones(length)]).astype(np.int32)

    def run(implementation: str, *arrays: Any) -> tuple[Array, ...]:
        attend = functools.partial(
            dot_product_attention,
            causal=True,
            segment_ids=ids,
            dropout_rate=0.25 if needs.dropout_rate else 0.0,
            dropout_seeds=jnp.array([1, 2], jnp.uint32),
            implementation=implementation,
        )
        return jax.jit(functools.partial(output_and_gradients, attend))(*arrays)

    exact = [x.astype(np.float32) for x in (q, k, v, cotangent)]
    return trial.fault(f"{name} attention", lambda: run(name, q, k, v, cotangent), lambda: run("xla", *exact))
