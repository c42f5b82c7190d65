"""Fused attention for TPUs, in Pallas: one forward kernel, one for dq, and one for dk and dv.

Each kernel holds a tile of queries (or of keys) and steps over the blocks that the tile's ranges cover. The bounds
of that walk are prefetched into scalar memory, where they steer which block the pipeline loads next.

Scores are laid out [keys, queries]. All that belongs to a query (its range, maximum and sum) is then a row that
broadcasts over sublanes, and the three kernels share one way to mask and to drop.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.dense import LOWEST, reciprocal
from transformer_jax.kernels.attention.ranges import Ranges, Span, block_bounds
from transformer_jax.kernels.dropout import kept

if TYPE_CHECKING:
    from transformer_jax.kernels.attention.call import Call

LANES = 128
BLOCK = 512  # the largest whose scores and buffers fit v4's 16 MiB of VMEM

_interpreter = jax.make_user_context(False)


class _Config(NamedTuple):
    scale: float
    dropout_rate: float
    queries: int  # in a block
    keys: int
    interpret: Any


class _Step(NamedTuple):
    """What a kernel is told at each step of its grid."""

    first: Array  # whether the step begins the work on an output tile,
    last: Array  # ends it,
    active: Array  # and has a block to visit
    scores: Callable[[], Array]  # [keys, queries], minus infinity where hidden
    drop: Callable[[Array], Array]
    scale: float


def variants(call: "Call") -> list[None]:
    """The settings worth timing, with the best guess first."""
    return [None]


def unsupported(call: "Call") -> str | None:
    """Why the kernel cannot take these inputs, or None if it can."""
    dtype, head_dim = call.dtype, call.head_dim
    if call.soft_cap:
        return "the kernel has no soft cap"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        return f"the TPU kernel takes bfloat16 or float32, not {jnp.dtype(dtype).name}"
    if head_dim > LANES:
        return f"the TPU kernel takes head sizes up to {LANES}, not {head_dim}"
    return None


@contextlib.contextmanager
def interpreted(detect_races: bool = False) -> Iterator[None]:
    """Runs the kernels on the CPU.

    By default they become ordinary JAX loops. With `detect_races`, a two-core chip's memories and copies are
    simulated, which is much slower and does not work under the gradient of `jax.checkpoint`.
    """
    with _interpreter(pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2) if detect_races else True):
        yield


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
    variant: None = None,
    block: int = BLOCK,
) -> Float[Array, "batch queries heads dim"]:
    """softmax(q k^T * scale) v over the keys in each query's range."""
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    rate = 0.0 if seeds is None else dropout_rate
    config = _Config(scale, rate, _block_size(queries, block), _block_size(keys, block), _interpreter.value)
    seeds = jnp.zeros((batch, heads), jnp.uint32) if seeds is None else seeds

    def heads_first(x: Array, block: int) -> Array:
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, -x.shape[1] % block), (0, -dim % 64)))

    q, k, v = heads_first(q, config.queries), heads_first(k, config.keys), heads_first(v, config.keys)
    return _attend(config, q, k, v, ranges, seeds)[:, :, :queries, :dim].swapaxes(1, 2)


def _block_size(length: int, largest: int) -> int:
    """The multiple of 128 that covers `length` in the fewest blocks, with the least padding."""
    return pl.cdiv(length, pl.cdiv(length, largest) * LANES) * LANES


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: _Config, q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array) -> Array:
    return _forward(config, q, k, v, ranges, seeds)[0]


def _forward(config: _Config, q: Array, k: Array, v: Array, ranges: Ranges, seeds: Array) -> tuple[Array, Any]:
    batch, heads, queries, dim = q.shape
    out, logsumexp = _launch(
        _forward_kernel,
        config,
        ranges,
        seeds,
        inputs=[("query", q), ("key", k), ("key", v)],
        outputs=[
            ("query^T", (batch, heads, dim, queries), q.dtype),
            ("query^T", (batch, heads, 1, queries), "float32"),
        ],
        scratch=[(dim, config.queries), (1, config.queries), (1, config.queries)],
    )
    out = out.swapaxes(2, 3)
    return out, (q, k, v, ranges, seeds, out, logsumexp)


def _backward(config: _Config, saved: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, ranges, seeds, out, logsumexp = saved
    batch, heads, queries, dim = q.shape
    delta = (out.astype(jnp.float32) * d_out).sum(-1)[:, :, None]  # each query's sum of weight * d_weight
    inputs = [("query", q), ("key", k), ("key", v), ("query", d_out), ("query^T", logsumexp), ("query^T", delta)]
    launch = functools.partial(_launch, config=config, ranges=ranges, seeds=seeds, inputs=inputs)
    (dq,) = launch(
        _dq_kernel, outputs=[("query^T", (batch, heads, dim, queries), q.dtype)], scratch=[(dim, config.queries)]
    )
    dk, dv = launch(_dkv_kernel, outputs=[("key", k.shape, k.dtype)] * 2, scratch=[(config.keys, dim)] * 2)
    return dq.swapaxes(2, 3), dk, dv, None, None


_attend.defvjp(_forward, _backward)


def _forward_kernel(step: _Step, q: Any, k: Any, v: Any, out: Any, logsumexp: Any, *scratch: Any) -> None:
    summed, top, total = scratch

    @pl.when(step.first)
    def _() -> None:
        _fill(0, summed, total)
        _fill(LOWEST, top)

    @pl.when(step.active)
    def _() -> None:
        scores = step.scores()
        new_top = jnp.maximum(top[...], scores.max(0, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top[...] - new_top)
        summed[...] = summed[...] * fade + _dot(v[...], step.drop(weights).astype(v.dtype), 0, 0)
        total[...] = total[...] * fade + weights.sum(0, keepdims=True)
        top[...] = new_top

    @pl.when(step.last)
    def _() -> None:
        out[...] = (summed[...] * reciprocal(total[...])).astype(out.dtype)
        logsumexp[...] = top[...] + jnp.log(jnp.maximum(total[...], 1))


def _dq_kernel(step: _Step, q: Any, k: Any, v: Any, d_out: Any, logsumexp: Any, delta: Any, *results: Any) -> None:
    dq, summed = results
    pl.when(step.first)(lambda: _fill(0, summed))

    @pl.when(step.active)
    def _() -> None:
        _, d_scores = _weights_and_gradient(step, v, d_out, logsumexp, delta)
        summed[...] += _dot(k[...], d_scores, 0, 0)

    @pl.when(step.last)
    def _() -> None:
        dq[...] = (summed[...] * step.scale).astype(dq.dtype)


def _dkv_kernel(step: _Step, q: Any, k: Any, v: Any, d_out: Any, logsumexp: Any, delta: Any, *results: Any) -> None:
    dk, dv, dk_summed, dv_summed = results
    pl.when(step.first)(lambda: _fill(0, dk_summed, dv_summed))

    @pl.when(step.active)
    def _() -> None:
        weights, d_scores = _weights_and_gradient(step, v, d_out, logsumexp, delta)
        dk_summed[...] += _dot(d_scores, q[...], 1, 0)
        dv_summed[...] += _dot(step.drop(weights).astype(v.dtype), d_out[...], 1, 0)

    @pl.when(step.last)
    def _() -> None:
        dk[...], dv[...] = (dk_summed[...] * step.scale).astype(dk.dtype), dv_summed[...].astype(dv.dtype)


def _weights_and_gradient(step: _Step, v: Any, d_out: Any, logsumexp: Any, delta: Any) -> tuple[Array, Array]:
    """A block's softmax weights, computed again, and the gradient of its scores."""
    weights = jnp.exp(step.scores() - logsumexp[...])
    return weights, (weights * (step.drop(_dot(v[...], d_out[...], 1, 1)) - delta[...])).astype(v.dtype)


def _dot(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    # At the default precision a TPU would round float32 inputs to bfloat16.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), precision, jnp.float32)


def _fill(value: float, *refs: Any) -> None:
    for ref in refs:
        ref[...] = jnp.full(ref.shape, value, ref.dtype)


def _walk(ranges: Span, tile: int, block: int) -> tuple[Array, Array]:
    """For each tile, the first block that it needs and how many: `[batch * tiles]`, as scalar memory pads rows."""
    lo, hi = block_bounds(ranges, tile)
    return (lo // block).ravel(), ((hi + block - 1) // block - lo // block).ravel()


def _launch(
    kernel: Callable[..., None],
    config: _Config,
    ranges: Ranges,
    seeds: Array,
    inputs: list[tuple[str, Array]],
    outputs: list[tuple[str, tuple[int, ...], DTypeLike]],
    scratch: list[tuple[int, int]],
) -> list[Array]:
    """Runs `kernel(step, *inputs, *outputs, *scratch)` on every block that holds a visible score.

    The inputs begin with q and k. Each array is tagged with what its last two axes are: "query" for
    [queries, dim], "query^T" for [dim, queries] and "key" for [keys, dim].
    """
    (_, q), (_, k) = inputs[:2]
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    group = heads // kv_heads
    # A tile of keys gathers from all the heads that share it. A tile of queries has one head.
    by_keys = outputs[0][0] == "key"
    if by_keys:
        first, count = _walk(ranges.queries, config.keys, config.queries)
        grid = (batch, kv_heads, keys // config.keys, group)
    else:
        first, count = _walk(ranges.keys, config.queries, config.keys)
        grid = (batch, heads, queries // config.queries, 1)
    steps = jnp.maximum(count.max(), 1)  # the grid is as long as the longest walk, not as the row

    def locate(row: Any, head: Any, tile: Any, member: Any, step: Any, first: Any, count: Any, _: Any) -> Any:
        # Past the end of its walk a tile stays on its last block, which the pipeline does not load again.
        at = row * grid[2] + tile
        block = first[at] + jnp.minimum(step, jnp.maximum(count[at] - 1, 0))
        if by_keys:
            return row, head * group + member, head, block, tile
        return row, head, lax.div(head, jnp.int32(group)), tile, block

    def spec(kind: str, shape: tuple[int, ...]) -> pl.BlockSpec:
        def index(*where: Any) -> tuple[Any, ...]:
            row, head, kv_head, i, j = locate(*where)
            return {
                "query": (row, head, i, 0),
                "query^T": (row, head, 0, i),
                "key": (row, kv_head, j, 0),
                "range": (row, 0, 0, i),
            }[kind]

        rows = {"query": config.queries, "key": config.keys}.get(kind)
        return pl.BlockSpec((None, None, *((rows, shape[3]) if rows else (shape[2], config.queries))), index)

    def body(first: Any, count: Any, seeds: Any, lo: Any, hi: Any, q: Any, k: Any, *refs: Any) -> None:
        *_, tile, member, step = where = [pl.program_id(axis) for axis in range(5)]
        row, head, _, i, j = locate(*where, first, count, seeds)  # type: ignore[call-arg]

        def key_index() -> Array:
            return j * config.keys + lax.broadcasted_iota(jnp.int32, (config.keys, config.queries), 0)

        def scores() -> Array:
            key = key_index()
            return jnp.where((lo[...] <= key) & (key < hi[...]), _dot(k[...], q[...], 1, 1) * config.scale, -jnp.inf)

        def drop(x: Array) -> Array:
            if not config.dropout_rate:
                return x
            query = i * config.queries + lax.broadcasted_iota(jnp.int32, (1, config.queries), 1)
            seed = jnp.full(query.shape, seeds[row * heads + head]).astype(jnp.uint32)
            keep = kept(seed, query, key_index(), config.dropout_rate)
            return jnp.where(keep, x * (1 / (1 - config.dropout_rate)), 0.0)

        begins, ends = (member == 0) & (step == 0), (member == grid[3] - 1) & (step == pl.num_programs(4) - 1)
        kernel(_Step(begins, ends, step < count[row * grid[2] + tile], scores, drop, config.scale), q, k, *refs)

    inputs = [("range", jnp.pad(x, ((0, 0), (0, queries - x.shape[1])))[:, None, None]) for x in ranges.keys] + inputs
    varying = jax.typeof(q).manual_axis_type  # a caller's shard_map asks over which devices the results differ
    return pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying) for _, shape, dtype in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(*grid, steps),
            in_specs=[spec(kind, x.shape) for kind, x in inputs],
            out_specs=[spec(kind, shape) for kind, shape, _ in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",) * 2),
        interpret=config.interpret,
        name=f"attention{kernel.__name__}",
    )(first, count, seeds.astype(jnp.int32).ravel(), *(x for _, x in inputs))
