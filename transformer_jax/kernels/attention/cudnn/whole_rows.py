"""cuDNN on whole rows: with no mask, with one of its built-in ones, or with a dense one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from transformer_jax.kernels.attention import blockwise
from transformer_jax.kernels.attention.cudnn import binding
from transformer_jax.kernels.attention.cudnn.binding import Options
from transformer_jax.kernels.attention.ranges import Ranges


def attend_under_mask(
    q: Array, k: Array, v: Array, mask: Bool[Array, "#batch #heads #queries #keys"], scale: float, causal: bool
) -> Array:
    """Attention under a dense mask. A query that sees no key gives zeros."""
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], q.shape[1], k.shape[1]))
    # cuDNN has no defined result for a query that sees nothing. Show it every key, then discard what comes out.
    sees_a_key = mask.any(-1, keepdims=True)
    out = attend(q, k, v, binding.as_bias(mask | ~sees_a_key, q.dtype), Options(scale, causal))
    return jnp.where(sees_a_key.swapaxes(1, 2), out, 0)


def attend_unpacked(q: Array, k: Array, v: Array, ranges: Ranges, options: Options) -> Array:
    """Causal attention on rows that should each be one segment, followed by any padding.

    No token sees that padding, so the causal mask is all that it takes. Any other batch goes to XLA.
    """
    ids = ranges.segment_ids
    assert ids is not None
    is_token = ids != 0

    def by_cudnn(q: Array, k: Array, v: Array) -> Array:
        return jnp.where(is_token[:, :, None, None], attend(q, k, v, None, options), 0)

    @jax.checkpoint  # What one branch saves for its gradient, the other has to fill with zeros.
    def by_xla(q: Array, k: Array, v: Array) -> Array:
        return blockwise.attend(q, k, v, ranges.keys, None, None, None, scale=options.scale, dropout_rate=0.0)

    is_unpacked = jnp.all((ids == ids[:, :1]) | ~is_token)
    return jax.lax.cond(is_unpacked, by_cudnn, by_xla, q, k, v)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def attend(q: Array, k: Array, v: Array, bias: Array | None, options: Options) -> Array:
    """Attention in which every query sees some key. The bias gets no gradient."""
    return _forward(q, k, v, bias, options, for_backward=False)[0]


def _attend_forward(q: Array, k: Array, v: Array, bias: Array | None, options: Options) -> tuple[Array, tuple]:
    out, statistics = _forward(q, k, v, bias, options, for_backward=True)
    return out, (q, k, v, bias, statistics, out)


def _attend_backward(options: Options, residuals: tuple, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, bias, statistics, out = residuals
    backward = _vmap_as_batch(functools.partial(binding.backward, options=options))
    return *backward(q, k, v, bias, None, statistics, out, d_out), None


attend.defvjp(_attend_forward, _attend_backward)


def _forward(q: Array, k: Array, v: Array, bias: Array | None, options: Options, for_backward: bool) -> Any:
    forward = _vmap_as_batch(functools.partial(binding.forward, options=options, for_backward=for_backward))
    return forward(q, k, v, bias, None)


def _vmap_as_batch(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, which under `vmap` runs once, on the rows of all the examples. Each array's first axis is its rows."""
    mappable = jax.custom_batching.custom_vmap(lambda *arrays: kernel(*arrays))

    @mappable.def_vmap
    def rule(examples: int, mapped: list[Any], *arrays: Any) -> tuple[Any, Any]:
        batch = arrays[0].shape[-4]

        def join(is_mapped: bool, x: Array) -> Array:
            shape = x.shape[2:] if is_mapped else x.shape[1:]
            return jnp.broadcast_to(x, (examples, batch, *shape)).reshape(-1, *shape)

        results = mappable(*jax.tree.map(join, tuple(mapped), arrays))
        results = jax.tree.map(lambda x: x.reshape(examples, batch, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return mappable
