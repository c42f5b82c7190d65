"""JAX's Splash attention: the vendor's kernel on TPUs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.ranges import Pattern, Ranges
from transformer_jax.kernels.devices import interpreting, kernel_name

LANES = 128  # every block is a multiple of this
BLOCKS = (1024, 512, 2048)  # the likeliest to win comes first
KEYS_PER_COMPUTE = 512  # a larger block of keys is loaded whole and computed in parts, so that its scores fit in VMEM


class Variant(NamedTuple):
    """The size of a block, and whether one backward kernel makes all three gradients."""

    queries: int
    keys: int
    fused_backward: bool = True

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}" + ("" if self.fused_backward else " unfused")


def unsupported(call: Call) -> str | None:
    """Why Splash cannot serve a call, or None if it can."""
    if kernel_name() != "tpu":
        return "Splash needs a TPU from v4 on"
    if call.dtype not in ("bfloat16", "float32"):
        return f"Splash takes bfloat16 or float32, not {call.dtype}"
    if call.dropout_rate:
        return "Splash has no dropout"
    if call.pattern.irregular:
        return "Splash takes no prefix, no window that changes, and no row that is split over devices"
    return None


def variants(call: Call) -> list[Variant]:
    """The variants to time, with the best guess first."""
    sizes = dict.fromkeys((_block_size(call.queries, min(size, 1024)), _block_size(call.keys, size)) for size in BLOCKS)
    fused = [Variant(*size) for size in sizes]
    if call.keys <= fused[0].keys:
        return fused
    # The fused kernel writes a gradient of q for every block of keys, even those that a window hides.
    unfused = fused[0]._replace(fused_backward=False)
    return [unfused, *fused] if call.pattern.window else [*fused, unfused]


def _block_size(length: int, largest: int) -> int:
    """The largest power of two up to `largest` that pads `length` by at most a quarter."""
    block = largest
    while block > LANES and -length % block > length // 4:
        block //= 2
    return block


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges,
    seeds: UInt32[Array, "batch heads"] | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None,
    variant: Variant,
) -> Float[Array, "batch queries heads dim"]:
    """Computes attention with Splash, from the pattern and the segment ids that the ranges were made of."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, queries, heads, _ = q.shape
    keys = k.shape[1]
    q = _padded(q * scale, variant.queries)
    k = _padded(k, variant.keys)
    v = _padded(v, variant.keys)
    mask = _mask(library, ranges.pattern, (q.shape[1], k.shape[1]), offset=keys - queries)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * heads),
        block_sizes=_block_sizes(library, variant),
        attn_logits_soft_cap=soft_cap,
        interpret=bool(interpreting.value),
    )
    ids = None
    if ranges.pattern.segments != "none" or k.shape[1] > keys:
        q_ids = _ids(ranges.segment_ids, ranges.keys.lo, variant.queries)
        kv_ids = _ids(ranges.kv_segment_ids, ranges.queries.lo, variant.keys)
        ids = library.SegmentIds(q_ids, kv_ids)
    out = jax.vmap(kernel)(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), ids)
    out = out.swapaxes(1, 2)[:, :queries]
    if ranges.pattern.segments == "none" and queries <= keys:
        return out
    # Splash lets padding see padding, and has no defined result for a query that sees nothing.
    return jnp.where((ranges.keys.lo < ranges.keys.hi)[:, :, None, None], out, 0)


def _padded(x: Array, block: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block)] + [(0, 0)] * (x.ndim - 2))


def _ids(given: Array | None, like: Array, block: int) -> Array:
    """Segment ids that also hide the padding up to a whole block. Without `given`, each row is one segment."""
    return _padded(jnp.ones_like(like) if given is None else given, block)


def _mask(library: Any, pattern: Pattern, shape: tuple[int, int], offset: int) -> Any:
    if pattern.window:
        distance = pattern.window - 1
        return library.LocalMask(shape, (distance, 0 if pattern.causal else distance), offset)
    return library.CausalMask(shape, offset) if pattern.causal else library.FullMask(shape)


def _block_sizes(library: Any, variant: Variant) -> Any:
    keys_per_compute = min(variant.keys, KEYS_PER_COMPUTE)
    sizes = functools.partial(
        library.BlockSizes,
        block_q=variant.queries,
        block_kv=variant.keys,
        block_kv_compute=keys_per_compute,
        block_q_dkv=variant.queries,
        block_kv_dkv=variant.keys,
        block_kv_dkv_compute=keys_per_compute,
    )
    if variant.fused_backward:
        return sizes(use_fused_bwd_kernel=True)
    return sizes(block_q_dq=variant.queries, block_kv_dq=keys_per_compute)
