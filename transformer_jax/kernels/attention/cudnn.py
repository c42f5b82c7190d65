"""NVIDIA's fused attention, for GPUs and shapes that our own kernel does not serve best."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.ranges import Pattern, Ranges


def compute_capability() -> float:
    """That of this host's NVIDIA GPU, or 0 without one."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version.lower() else 0.0


def variants(call: Call) -> list[None]:
    """The settings worth timing, with the best guess first."""
    return [None]


def _is_plain(pattern: Pattern, queries: int, keys: int) -> bool:
    return pattern == Pattern() or (pattern == Pattern(causal=True) and queries == keys)


def unsupported(call: Call) -> str | None:
    """Why cuDNN cannot serve a call, or None if it can."""
    dtype, head_dim, lengths, dropout = call.dtype, call.head_dim, (call.queries, call.keys), call.dropout_rate
    masked = call.mask or not _is_plain(call.pattern, *lengths)
    if call.soft_cap:
        return "cuDNN has no soft cap"
    if compute_capability() < 8:
        return "cuDNN needs an NVIDIA GPU from Ampere on"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if head_dim % 8 or head_dim > 128:
        return f"cuDNN takes head sizes that are multiples of 8 up to 128, not {head_dim}"
    if dropout:
        return "cuDNN cannot draw our dropout masks"
    if min(lengths) == 1 or (masked and any(length % 2 for length in lengths)):
        return f"cuDNN needs lengths over 1, and even ones with a mask, not {lengths[0]} and {lengths[1]}"
    return None


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges,
    *,
    scale: float,
    variant: None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
) -> Float[Array, "batch queries heads dim"]:
    """Attention by cuDNN. `causal` is its own, for equal lengths; ranges have to become a dense mask."""
    causal = ranges.pattern.causal
    if mask is not None or not _is_plain(ranges.pattern, q.shape[1], k.shape[1]):
        covered = ranges.keys.covers(jnp.arange(k.shape[1]))[:, None]
        mask = covered if mask is None else mask & covered
    if mask is None:
        return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=causal, implementation="cudnn")
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], q.shape[1], k.shape[1]))
    # cuDNN has no defined result for a row that sees nothing. Show it every key, then discard what comes out.
    sees = mask.any(-1, keepdims=True)
    out = jax.nn.dot_product_attention(q, k, v, mask=mask | ~sees, scale=scale, implementation="cudnn")
    return jnp.where(sees.swapaxes(1, 2), out, 0)
