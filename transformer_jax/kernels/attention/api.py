"""The public attention function: checks its arguments and hands them to an implementation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer_jax.kernels.attention import blockwise, checks, cudnn, dense, meshes, selection
from transformer_jax.kernels.attention.meshes import Layout, Operands
from transformer_jax.kernels.attention.ranges import Ranges, key_ranges
from transformer_jax.kernels.dropout import Seeds, fold
from transformer_jax.sharding import compiler_sharded, mesh_of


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
    dropout_rate: float = 0.0,
    dropout_seeds: Seeds | None = None,
    implementation: str = "auto",
) -> Float[Array, "batch queries heads value_dim"]:
    """softmax(q k^T * scale + bias) v, over the keys that each query sees.

    A key is seen if every mask argument allows it. A query that sees none gives zeros, and zero gradients.

    Args:
        q: `[batch, queries, heads, dim]`.
        k: `[batch, keys, kv_heads, dim]`. Each of its heads serves `heads / kv_heads` adjacent query heads.
        v: `[batch, keys, kv_heads, value_dim]`.
        causal: Hides later keys. With unequal lengths, the last query is level with the last key.
        window: Hides keys `window` or more positions away, on either side.
        segment_ids: `[batch, queries]`. Equal ids see each other, and 0 is padding, which sees and is seen by
            nothing. Each id is one contiguous run, in any order of ids.
        kv_segment_ids: `[batch, keys]`, if they differ from `segment_ids`. Alone, it is a padding mask for the keys:
            every query sees those marked 1.
        prefix_lengths: With `causal`, how many keys at the start of a segment all of its queries see: a number,
            `[batch]`, or `[batch, keys]` with each segment's own length repeated along it.
        ranges: The result of `key_ranges`, in place of the five arguments above, to share among layers.
        mask: Boolean, broadcast to `[batch, heads, queries, keys]`; True is visible. The Pallas kernels take none.
        bias: Added to the scaled scores, and broadcast like `mask`. Only the XLA path takes one.
        scale: The default is `dim ** -0.5`.
        dropout_rate: The share of attention weights to drop.
        dropout_seeds: `[batch]` uint32, from `dropout_seeds(key, batch)`. Without them nothing is dropped. The same
            seeds drop the same weights in every implementation and on every mesh.
        implementation: "pallas" (our kernels for Hopper GPUs and TPUs), "cudnn", "xla" (any device), or "auto" for
            the fastest that can serve the call.

    Returns:
        `[batch, queries, heads, value_dim]`, in the common type of q, k and v. The softmax is in float32.

    Raises:
        ValueError: If the arguments do not fit together, or the implementation asked for cannot run.
    """
    checks.check_arrays(q, k, v)
    (batch, queries, _, dim), keys = q.shape, k.shape[1]
    checks.check_dropout(dropout_rate, dropout_seeds, batch)
    mask, bias = checks.checked_mask_and_bias(mask, bias, q, k)
    seeds = dropout_seeds if dropout_rate else None

    options: dict[str, Any] = {
        "window": window,
        "segment_ids": segment_ids,
        "kv_segment_ids": kv_segment_ids,
        "prefix_lengths": prefix_lengths,
    }
    at_most_causal = all(option is None for option in options.values())
    layout = meshes.find_layout(q, k, v)
    level = queries == keys and not meshes.splits_queries(layout)
    plain = ranges is None and at_most_causal and (level or not causal)
    if ranges is not None:
        if causal or not at_most_causal:
            raise ValueError("ranges replaces causal, window, segment ids and prefix_lengths: give them to key_ranges")
        checks.check_ranges(ranges, q, k)
    elif causal or not at_most_causal:
        ranges = key_ranges(batch, queries, keys, causal=causal, **options)

    dtype = jnp.result_type(q, k, v)
    needs = selection.Needs(
        dtype, dim, v.shape[3], queries, keys, seeds is not None, mask is not None, bias is not None, plain
    )
    with jax.sharding.use_abstract_mesh(mesh_of(q, k, v)):  # the mesh says which kind of device this is for
        name = selection.choose(implementation, needs).name
        if name == "pallas":
            name = str(selection.kernel_name())
    if name == "xla":
        name = "dense" if _fits_one_block(queries, keys) else "blockwise"
    elif name == "cudnn" and plain and mask is None:
        name, ranges = "cudnn-causal" if causal else "cudnn", None

    q, static_scale = _static_scale(q, scale)
    operands = Operands(q.astype(dtype), k.astype(dtype), v.astype(dtype), ranges, seeds, mask, bias)
    return _attend(operands, name, layout, static_scale, float(dropout_rate))


def attention_weights(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges | None = None,
    *,
    scale: float | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
) -> Float[Array, "batch heads queries keys"]:
    """The float32 weights that `dot_product_attention` gives the values, before dropout. Their size is quadratic."""
    checks.check_arrays(q, k, k)
    if ranges is not None:
        checks.check_ranges(ranges, q, k)
    mask, bias = checks.checked_mask_and_bias(mask, bias, q, k)
    q, static_scale = _static_scale(q, scale)
    return _weights(q, k, ranges, mask, bias, static_scale)


def _fits_one_block(queries: int, keys: int) -> bool:
    """Whether to skip the loops: the scores are few, or one side is so short that they are linear in the other."""
    return queries * keys <= 512**2 or min(queries, keys) <= 128


def _static_scale(q: Array, scale: Any) -> tuple[Array, float]:
    """Kernels are compiled for one scale, so a learned or traced one goes into q."""
    if isinstance(scale, jax.Array):
        return (q * scale).astype(q.dtype), 1.0
    return q, q.shape[3] ** -0.5 if scale is None else float(scale)


# Under jit, all the layers of a model share one trace and one lowering of each kernel.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _attend(x: Operands, name: str, layout: Layout | None, scale: float, dropout_rate: float) -> Array:
    if x.seeds is not None:
        x = x._replace(seeds=fold(x.seeds[:, None], jnp.arange(x.q.shape[2])))
    if x.ranges is None and name in ("gpu", "tpu"):
        x = x._replace(ranges=key_ranges(len(x.q), x.q.shape[1], x.k.shape[1]))

    def local(x: Operands) -> Array:
        if name.startswith("cudnn"):
            return cudnn.attend(x.q, x.k, x.v, x.ranges, scale=scale, causal=name == "cudnn-causal", mask=x.mask)
        if name in ("gpu", "tpu"):
            attend, arrays = selection.kernel(name).attend, (x.ranges, x.seeds)
        else:
            attend = dense.attend if name == "dense" else blockwise.attend
            arrays = (x.ranges and x.ranges.keys, x.seeds, x.mask, x.bias)  # type: ignore[assignment]
        return attend(x.q, x.k, x.v, *arrays, scale=scale, dropout_rate=dropout_rate)

    # The compiler can split plain array code itself, and does better than a guess.
    if name == "dense" and layout is not None and layout.guessed and not layout.mesh.explicit_axes:
        layout = None
    return meshes.on_shards(local, x, layout)


@functools.partial(jax.jit, static_argnums=5)
def _weights(q: Array, k: Array, ranges: Ranges | None, mask: Array | None, bias: Array | None, scale: float) -> Array:
    def weights(q: Array, k: Array, seen: Any, mask: Array | None, bias: Array | None) -> Array:
        return dense.softmax(dense.scores(q.swapaxes(1, 2), k.swapaxes(1, 2), seen, mask, bias, scale))

    batch, queries, heads, _ = jax.typeof(q).sharding.spec
    return compiler_sharded(weights, P(batch, heads, queries), q, k, ranges and ranges.keys, mask, bias)
