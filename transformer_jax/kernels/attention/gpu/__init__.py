"""FlashAttention for Hopper GPUs, in Pallas's Mosaic GPU dialect. `blockwise.py` has the algorithm in plain JAX.

    forward.py       the forward kernel
    backward.py      the two backward kernels
    fused.py         joins them into one differentiable function
    tiles.py         what they share: the launch, the pipelined loop over blocks, and the matmuls
    scores.py        the scale and the soft cap
    variant.py       the block sizes
    interpreter.py   runs all this on a CPU

The kernels load on first use, as Mosaic GPU is slow to import and differs in older JAX.
"""

from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.call import Call
from transformer_jax.kernels.attention.gpu.variant import Variant
from transformer_jax.kernels.attention.ranges import Ranges
from transformer_jax.kernels.mosaic import interpreted, unbuildable, uninterpretable

__all__ = ["Variant", "attend", "interpreted", "uninterpretable", "unsupported", "variants"]

MAX_HEAD_DIM = 256
MAX_SOFT_CAP = 1000  # the cap multiplies the rounding error of its tanh


def unsupported(call: Call) -> str | None:
    """Why the kernel cannot serve a call, or None if it can."""
    if call.dtype not in ("bfloat16", "float16"):
        return f"the GPU kernel takes bfloat16 or float16, not {call.dtype}"
    if call.head_dim > MAX_HEAD_DIM:
        return f"the GPU kernel takes head sizes up to {MAX_HEAD_DIM}, not {call.head_dim}"
    if call.soft_cap and call.soft_cap > MAX_SOFT_CAP:
        return f"the GPU kernel takes soft caps up to {MAX_SOFT_CAP}, not {call.soft_cap}"
    return unbuildable()


def variants(call: Call) -> list[Variant]:
    """The block sizes to time, with the best guess first.

    Short rows cannot fill a larger pipeline. With heads over 64, its shared memory would leave a program alone on its
    multiprocessor, and the tensor cores idle during its softmax.
    """
    if call.head_dim > 64 or min(call.queries, call.keys) <= 128:
        return [Variant()]
    return [Variant(), Variant(block=128), Variant(stages=3)]


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    ranges: Ranges,
    seeds: UInt32[Array, "batch heads"] | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None = None,
    variant: Variant | None = None,
) -> Float[Array, "batch queries heads dim"]:
    """Differentiable attention over one device's arrays. A query that sees no key gives zeros."""
    if reason := unsupported(Call.of(q, k, v, soft_cap=soft_cap)):
        raise ValueError(reason)
    from transformer_jax.kernels.attention.gpu import fused, scores, tiles

    if seeds is None or not dropout_rate:
        seeds = None
        dropout_rate = 0.0
    options = tiles.Options(scores.Scoring(float(scale), soft_cap), float(dropout_rate), variant or Variant())
    return fused.attend(q, k, v, ranges, seeds, options)
