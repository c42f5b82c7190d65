"""The public attention functions. They check their arguments, choose a kernel and run it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer_jax.kernels.attention import checks, dense, dispatch, meshes
from transformer_jax.kernels.attention.autotune import choose_kernel
from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.meshes import Layout, Operands
from transformer_jax.kernels.attention.ranges import Pattern, Ranges, Span, key_ranges
from transformer_jax.kernels.dropout import Seeds
from transformer_jax.parallel.sharding import compiler_sharded, mesh_of


def dot_product_attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: Int[ArrayLike, "batch queries"] | None = None,
    kv_segment_ids: Int[ArrayLike, "batch keys"] | None = None,
    prefix_lengths: Int[ArrayLike, "..."] | None = None,
    ranges: Ranges | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_seeds: Seeds | None = None,
    implementation: str = "auto",
) -> Float[Array, "batch queries heads value_dim"]:
    """Scaled dot-product attention: softmax(q k^T * scale + bias) v, over the keys that are visible to each query.

    A key is visible if every mask argument allows it. A query that sees no key gives zeros, and zero gradients.

    Args:
        q: `[batch, queries, heads, dim]`.
        k: `[batch, keys, kv_heads, dim]`. Each of its heads serves `heads / kv_heads` adjacent query heads.
        v: `[batch, keys, kv_heads, value_dim]`.
        causal: Hides later keys. With unequal lengths, the last query is aligned with the last key.
        window: Hides keys `window` or more positions away, on either side.
        segment_ids: `[batch, queries]`. Equal ids see each other, and 0 is padding, which sees nothing and is
            hidden. Each id is one contiguous run, in any order of ids.
        kv_segment_ids: `[batch, keys]`, if they differ from `segment_ids`. Alone, it is a padding mask for the keys:
            every query sees those marked 1.
        prefix_lengths: With `causal`, how many keys at the start of a segment all of its queries see: a number,
            `[batch]`, or `[batch, keys]` with each segment's own length repeated along it.
        ranges: The result of `key_ranges`, in place of the five arguments above, to share among layers.
        mask: Boolean, broadcast to `[batch, heads, queries, keys]`; True is visible. The Pallas kernels take none.
        bias: Added to the scaled scores, and broadcast like `mask`. Only the XLA path takes one.
        scale: The default is `dim ** -0.5`.
        soft_cap: Bounds the scaled scores, as `soft_cap * tanh(scores / soft_cap)`, before any bias or mask.
        dropout_rate: The share of attention weights to drop.
        dropout_seeds: `[batch]` uint32, from `dropout_seeds(key, batch)`. Without them nothing is dropped. The same
            seeds drop the same weights in every implementation and on every mesh.
        implementation: "pallas" (our kernels for Hopper GPUs and TPUs), "cudnn", "splash" (JAX's kernel for TPUs),
            "xla" (any device), or "auto". In training and in a loaded model, "auto" is the fastest on this chip, by
            timing; elsewhere it is the likeliest to be.

    Returns:
        `[batch, queries, heads, value_dim]`, in the common type of q, k and v. The softmax is in float32.

    Raises:
        ValueError: If the arguments do not fit together, or the implementation asked for cannot run.
    """
    checks.check_arrays(q, k, v)
    batch, queries = q.shape[:2]
    keys = k.shape[1]
    soft_cap = checks.checked_soft_cap(soft_cap)
    checks.check_dropout(dropout_rate, dropout_seeds, batch)
    mask, bias = checks.checked_mask_and_bias(mask, bias, q, k)
    seeds = dropout_seeds if dropout_rate else None

    mask_options: dict[str, Any] = {
        "window": window,
        "segment_ids": segment_ids,
        "kv_segment_ids": kv_segment_ids,
        "prefix_lengths": prefix_lengths,
    }
    has_mask_options = causal or any(option is not None for option in mask_options.values())
    if ranges is not None:
        if has_mask_options:
            raise ValueError("ranges replaces causal, window, segment ids and prefix_lengths: give them to key_ranges")
        checks.check_ranges(ranges, q, k)
    elif has_mask_options:
        ranges = key_ranges(batch, queries, keys, causal=causal, **mask_options)

    dtype = jnp.result_type(q, k, v)
    q, static_scale = _static_scale(q, scale)
    layout = meshes.find_layout(q, k, v)
    if ranges is not None and meshes.splits_queries(layout):
        ranges = ranges.as_irregular()
    operands = Operands(q.astype(dtype), k.astype(dtype), v.astype(dtype), ranges, seeds, mask, bias)
    options = dispatch.Options(static_scale, 0.0 if seeds is None else float(dropout_rate), soft_cap)
    with jax.sharding.use_abstract_mesh(mesh_of(q, k, v)):  # the mesh says which kind of device this is for
        kernel = choose_kernel(implementation, _describe_call(operands, layout, options))
        return dispatch.attend(operands, kernel, layout, options)


def _describe_call(x: Operands, layout: Layout | None, options: dispatch.Options) -> Call:
    """The call as one device will get it."""
    batch, queries, heads, kv_heads = meshes.shard_shape(layout, x.q, x.k)
    return Call(
        dtype=x.q.dtype.name,
        batch=batch,
        queries=queries,
        keys=x.k.shape[1],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=x.q.shape[3],
        value_dim=x.v.shape[3],
        pattern=Pattern() if x.ranges is None else x.ranges.pattern,
        dropout_rate=options.dropout_rate,
        soft_cap=options.soft_cap,
        mask=x.mask is not None,
        bias=x.bias is not None,
    )


def attention_weights(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges | None = None,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
) -> Float[Array, "batch heads queries keys"]:
    """The float32 weights that `dot_product_attention` gives the values, before dropout. Their size is quadratic."""
    checks.check_arrays(q, k, k)
    if ranges is not None:
        checks.check_ranges(ranges, q, k)
    mask, bias = checks.checked_mask_and_bias(mask, bias, q, k)
    q, static_scale = _static_scale(q, scale)
    return _weights(q, k, ranges, mask, bias, static_scale, checks.checked_soft_cap(soft_cap))


def _static_scale(q: Array, scale: Any) -> tuple[Array, float]:
    """q and a scale that is a Python number. Kernels are compiled for one scale, so a traced one goes into q."""
    if isinstance(scale, jax.Array):
        return (q * scale).astype(q.dtype), 1.0
    if scale is None:
        return q, q.shape[3] ** -0.5  # 1 / sqrt(d_k)
    return q, float(scale)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _weights(
    q: Array,
    k: Array,
    ranges: Ranges | None,
    mask: Array | None,
    bias: Array | None,
    scale: float,
    soft_cap: float | None,
) -> Array:
    def weights(q: Array, k: Array, visible_keys: Span | None, mask: Array | None, bias: Array | None) -> Array:
        scores = dense.scaled_scores(dense.heads_first(q), dense.heads_first(k), scale, soft_cap)
        return dense.softmax(dense.masked(scores, visible_keys, mask, bias))

    visible_keys = None if ranges is None else ranges.keys
    batch, queries, heads, _ = jax.typeof(q).sharding.spec
    return compiler_sharded(weights, P(batch, heads, queries), q, k, visible_keys, mask, bias)
