"""NVIDIA's fused attention, in whichever of its modes expresses the mask.

whole_rows.py   rows that are unmasked, causal, causal with a window, or under a dense mask
ragged.py       the segments of packed and padded rows, as sequences of variable length
binding.py      calls the library for both
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.cudnn import binding, ragged, whole_rows
from transformer_jax.kernels.attention.cudnn.binding import Options
from transformer_jax.kernels.attention.ranges import Pattern, Ranges
from transformer_jax.kernels.devices import compute_capability

USUAL_SEGMENTS = 16  # in a row, where the job's data does not say
LONGEST_DENSE_MASK = 8192  # its size is quadratic
# On an H100, a dense mask took a third of the ragged mode's time on rows of 256, and seven times it on rows of 8,192.
RAGGED_OVERTAKES = 1024


class Variant(NamedTuple):
    """How the mask reaches cuDNN."""

    mode: Literal["built-in mask", "dense mask", "unpacked", "ragged"]
    segments: int | None = None  # the capacity of one ragged call, per row; more segments take further calls

    def __str__(self) -> str:
        return self.mode if self.segments is None else f"{self.mode}, {self.segments} segments a row"


BUILT_IN = Variant("built-in mask")
DENSE = Variant("dense mask")
UNPACKED = Variant("unpacked")  # the built-in causal mask, for rows that have ids but are expected to be one segment


def unsupported(call: Call) -> str | None:
    """Why cuDNN cannot serve a call, or None if it can."""
    capability = compute_capability()
    largest_head = 256 if capability == 9 else 128  # elsewhere, only the forward pass goes further
    if capability < 8:
        return "cuDNN needs an NVIDIA GPU from Ampere on"
    if call.dtype not in ("bfloat16", "float16"):
        return f"cuDNN takes bfloat16 or float16, not {call.dtype}"
    if call.head_dim % 8 or call.head_dim > largest_head:
        return f"cuDNN takes head sizes that are multiples of 8 up to {largest_head} on this GPU, not {call.head_dim}"
    if call.dropout_rate:
        return "cuDNN cannot draw our dropout masks"
    if call.soft_cap:
        return "cuDNN has no soft cap"
    if min(call.queries, call.keys) < 2:
        return f"cuDNN needs lengths over 1, not {call.queries} and {call.keys}"
    if not variants(call):
        return f"cuDNN would need a dense mask here, and {_dense_mask_unsupported(call)}"
    return binding.broken()


def variants(call: Call) -> list[Variant]:
    """The modes to time, with the best guess first."""
    dense = [] if _dense_mask_unsupported(call) else [DENSE]
    if call.mask or not _has_a_mode(call.pattern, call.queries, call.keys):
        return dense
    if call.pattern.segments == "none":
        return [BUILT_IN]
    unpacked = [UNPACKED] if call.pattern.causal and call.most_segments == 1 else []
    capacities = ragged.capacities(call, call.most_segments or USUAL_SEGMENTS) if _has_ragged_mode() else []
    packed = [Variant("ragged", capacity) for capacity in capacities]
    if max(call.queries, call.keys) >= RAGGED_OVERTAKES:
        return unpacked + packed + dense
    return unpacked + dense + packed


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges,
    *,
    scale: float,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    variant: Variant | None = None,
) -> Float[Array, "batch queries heads dim"]:
    """Differentiable attention over one device's arrays. A query that sees no key gives zeros.

    `variant` is one of the call's `variants`, by default the first.
    """
    pattern = ranges.pattern
    queries = q.shape[1]
    keys = k.shape[1]
    if variant is None:
        call = Call.of(q, k, v, pattern=pattern, mask=mask is not None)
        if reason := unsupported(call):
            raise ValueError(reason)
        variant = variants(call)[0]
    if variant == DENSE:
        if pattern != Pattern():
            covered = ranges.keys.covers(jnp.arange(keys))[:, None]
            mask = covered if mask is None else mask & covered
        # The mask says it all, but only the causal mode makes cuDNN skip the blocks above the diagonal.
        causal = pattern.causal and queries == keys and not pattern.irregular
        if mask is None:
            mask = jnp.ones((1, 1, 1, 1), bool)
        return whole_rows.attend_under_mask(q, k, v, mask, scale, causal)
    options = Options(scale, pattern.causal, _window(pattern, queries, keys))
    if variant == UNPACKED:
        return whole_rows.attend_unpacked(q, k, v, ranges, options)
    if variant.segments is None:  # BUILT_IN
        return whole_rows.attend(q, k, v, None, options)
    return ragged.attend(q, k, v, ranges, variant.segments, options)


def _window(pattern: Pattern, queries: int, keys: int) -> int | None:
    """The window, if it hides anything."""
    return pattern.window if pattern.window is not None and pattern.window < max(queries, keys) else None


def _has_a_mode(pattern: Pattern, queries: int, keys: int) -> bool:
    """Whether cuDNN can express the pattern without a dense mask.

    Its diagonal starts at each sequence's first query and first key, and XLA gives its window a left edge only.
    """
    if pattern.irregular:
        return False
    if pattern.causal:
        return queries == keys and pattern.segments != "cross"
    return _window(pattern, queries, keys) is None


def _has_ragged_mode() -> bool:
    """Whether cuDNN has its ragged mode here: on Hopper and data-centre Blackwells, and on the rest from 9.18.1."""
    return 9 <= compute_capability() < 12 or binding.library_version() >= 91801


def _dense_mask_unsupported(call: Call) -> str | None:
    if call.queries % 2 or call.keys % 2:
        return f"that takes even lengths, not {call.queries} and {call.keys}"
    if not call.mask and call.queries * call.keys > LONGEST_DENSE_MASK**2:
        return f"one of {call.queries} by {call.keys} is too large"
    return None
