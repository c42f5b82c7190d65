"""cuDNN's forward and backward kernels, through the two JAX primitives that become XLA's calls to them.

JAX's public function has no ragged mode. The private one around these primitives refuses it before Hopper, whatever
cuDNN's version, and fails under `vmap` with a mask. In JAX 0.10.2 it also misplaces the segments of grouped keys, and
computes a gradient for every mask.
"""

import functools
import importlib
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Options(NamedTuple):
    """What a kernel is compiled for, besides its shapes."""

    scale: float
    causal: bool = False
    window: int | None = None  # with `causal`: how many keys a query sees, its own included


class Segments(NamedTuple):
    """The sequences of a ragged call. Positions count through the whole batch, and ascend on both sides.

    The capacity is a multiple of the batch size, at least twice it. Unused entries come last, with length 0.
    """

    q_start: Int[Array, " capacity"]
    q_length: Int[Array, " capacity"]
    kv_start: Int[Array, " capacity"]
    kv_length: Int[Array, " capacity"]


def forward(
    q: Array, k: Array, v: Array, bias: Array | None, segments: Segments | None, options: Options, *, for_backward: bool
) -> tuple[Array, Array | None]:
    """The output, which is not written outside the segments, and the softmax's statistics if `for_backward`."""
    out, *statistics = _jax_cudnn()._dot_product_attention_fwd_p.bind(
        *_operands(q, k, v, bias, segments), **_parameters(bias, segments, options), is_training=for_backward
    )
    return _varying_like(q, out), statistics[0] if for_backward else None


def backward(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    segments: Segments | None,
    statistics: Array | None,
    out: Array,
    d_out: Array,
    options: Options,
) -> tuple[Array, ...]:
    """The gradients of q, k and v, which are not written outside the segments."""
    gradients = _jax_cudnn()._dot_product_attention_bwd_p.bind(
        *_operands(q, k, v, bias, segments), statistics, out, d_out, **_parameters(bias, segments, options)
    )
    return tuple(map(_varying_like, (q, k, v), gradients))


def as_bias(mask: Bool[Array, "*shape"], dtype: Any) -> Float[Array, "*shape"]:
    """A mask as cuDNN takes it: added to the scores."""
    return _jax_cudnn().combine_bias_and_mask(None, mask, dtype)


def library_version() -> int:
    """The version of cuDNN, such as 91801 for 9.18.1, or 0 without it."""
    try:
        return _jax_cudnn().check_cudnn_version()
    except RuntimeError:
        return 0


@functools.cache
def broken() -> str | None:
    """Why this JAX's primitives, which are private, cannot be called as they are here, or None if they can."""

    def forward_and_backward(x: Array, zeros: Array) -> tuple[Array, ...]:
        inputs = x, x, x, as_bias(jnp.ones((1, 1, 8, 8), bool), x.dtype), Segments(*[zeros] * 4)
        out, statistics = forward(*inputs, Options(1.0), for_backward=True)
        return backward(*inputs, statistics, out, out, Options(1.0))

    shapes = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16), jax.ShapeDtypeStruct((2,), jnp.int32)
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            jax.jit(forward_and_backward).trace(*shapes).lower(lowering_platforms=("cuda",))
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        return f"JAX {jax.__version__} has changed its interface to cuDNN: {error}"
    return None


def _jax_cudnn() -> Any:
    """JAX's module for cuDNN. It loads on first use, so that a JAX without it still serves the other kernels."""
    return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


def _operands(q: Array, k: Array, v: Array, bias: Array | None, segments: Segments | None) -> list[Array]:
    """The primitives' operands, in their order. An empty array stands for one that is absent."""
    lengths: list[Array | None] = [None, None]
    offsets: list[Array | None] = [None, None]
    if segments is not None:
        lengths = [x.reshape(len(q), -1) for x in (segments.q_length, segments.kv_length)]
        offsets = [_offsets(segments.q_start, q), _offsets(segments.kv_start, k)]
    page_tables = [None, None]
    return [jnp.zeros(0, q.dtype) if x is None else x for x in (q, k, v, bias, *lengths, *offsets, *page_tables)]


def _offsets(start: Int[Array, " capacity"], x: Array) -> Int[Array, "batch capacity_per_row+1"]:
    """Each segment's first element in `x`, and then the end of `x`. Only XLA reads the shape: cuDNN sees one list."""
    batch, _, heads, dim = x.shape
    return jnp.pad(start * (heads * dim), (0, batch), constant_values=x.size).reshape(batch, -1)


def _parameters(bias: Array | None, segments: Segments | None, options: Options) -> dict[str, Any]:
    fused = _jax_cudnn()
    if segments is None:
        mask_type = fused.MaskType.CAUSAL if options.causal else fused.MaskType.NO_MASK
    else:
        mask_type = fused.MaskType.PADDING_CAUSAL if options.causal else fused.MaskType.PADDING
    parameters = {
        "scale": options.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),  # whether there is a bias, and whether it needs a gradient
        "mask_type": mask_type,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": options.window,
    }
    if "score_mod" in inspect.signature(fused.dot_product_attention).parameters:  # not yet in JAX 0.11.2
        parameters |= {"score_mod_name": None, "score_mod_jaxpr": None}
    return parameters


def _varying_like(reference: Array, x: Array) -> Array:
    """`x`, marked for a caller's `shard_map` as varying over the same devices as `reference`."""
    return x + jnp.zeros_like(reference)
