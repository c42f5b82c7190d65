"""Our attention in the shape of the `attention_fn` that Flax's own modules take."""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from transformer_jax.kernels.attention.api import attention_weights, dot_product_attention
from transformer_jax.kernels.attention.ranges import key_ranges
from transformer_jax.kernels.dropout import dropout_seeds


def flax_attention_fn(
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: Int[ArrayLike, "*batch queries"] | None = None,
    kv_segment_ids: Int[ArrayLike, "*batch keys"] | None = None,
    prefix_lengths: Int[ArrayLike, " rows"] | None = None,
    implementation: str = "auto",
) -> Callable[..., Array]:
    """Builds an `attention_fn` for `flax.linen.MultiHeadDotProductAttention` or `flax.nnx.MultiHeadAttention`.

    The keywords are those of `dot_product_attention`. A mask described by them runs in the fused kernels; a `mask`
    passed to the module applies as well, and takes the XLA path. Unlike in Flax, a query that sees no key gives
    zeros, and each row and head has its own dropout mask whatever `broadcast_dropout` says.
    """

    def attention_fn(
        query: Float[Array, "*batch queries heads dim"],
        key: Float[Array, "*batch keys kv_heads dim"],
        value: Float[Array, "*batch keys kv_heads dim"],
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: PRNGKeyArray | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        is_causal: bool = False,
    ) -> Float[Array, "*batch queries heads dim"]:
        batch_shape = query.shape[:-3]
        rows = math.prod(batch_shape)
        q, k, v = (x.reshape(rows, *x.shape[-3:]).astype(dtype or x.dtype) for x in (query, key, value))
        if window is not None and mask is not None and q.shape[1] == 1 < k.shape[1]:
            raise ValueError("window cannot tell where a query stands in Flax's decoding cache: put it in the mask")
        seeds = None
        if dropout_rate and not deterministic:
            if dropout_rng is None:
                raise ValueError("attention dropout needs a dropout_rng")
            seeds = dropout_seeds(dropout_rng, rows)
        ids, kv_ids = (x if x is None else _merge_rows(x, batch_shape, 1) for x in (segment_ids, kv_segment_ids))
        mask_options: dict[str, Any] = {
            "causal": causal or is_causal,
            "window": window,
            "segment_ids": ids,
            "kv_segment_ids": kv_ids,
            "prefix_lengths": prefix_lengths,
        }
        dense_options: dict[str, Any] = {
            "mask": None if mask is None else _merge_rows(mask, batch_shape, 3).astype(bool),  # Flax's masks are floats
            "bias": None if bias is None else _merge_rows(bias, batch_shape, 3),
        }
        with _matmul_precision(precision):
            if module is not None:
                ranges = key_ranges(rows, q.shape[1], k.shape[1], **mask_options)
                weights = attention_weights(q, k, ranges, **dense_options)
                _sow(module, weights.reshape(*batch_shape, *weights.shape[1:]))
            out = dot_product_attention(
                q,
                k,
                v,
                **mask_options,
                **dense_options,
                dropout_rate=dropout_rate,
                dropout_seeds=seeds,
                implementation=implementation,
            )
        return out.reshape(*batch_shape, *out.shape[1:])

    return attention_fn


def _merge_rows(x: Any, batch_shape: tuple[int, ...], trailing: int) -> Any:
    """Merges the batch axes, of which Flax allows any number, into one. `x` has `trailing` axes after them."""
    if x.ndim <= trailing + 1 and len(batch_shape) == 1:
        return x
    rest = ((1,) * trailing + x.shape)[-trailing:]
    return jnp.broadcast_to(x, (*batch_shape, *rest)).reshape(-1, *rest)


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    first = precision[0] if isinstance(precision, tuple) else precision
    return jax.default_matmul_precision(jax.lax.Precision(first).name.lower())


def _sow(module: Any, weights: Array) -> None:
    nnx = sys.modules.get("flax.nnx")  # not imported here: it fails to load beside some versions of JAX
    collection = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)
