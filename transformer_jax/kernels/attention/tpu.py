"""FlashAttention for TPUs, in Pallas: a forward and a backward kernel. `blockwise.py` has the algorithm in plain JAX.

A step of the grid takes a *tile* of queries, for one head or several. The row's keys and values stay in VMEM from
step to step, and a loop inside the kernel visits only the *blocks* of them that the tile's ranges reach. So no step
idles, and no key is loaded twice. A block that every query of the tile sees whole is not masked.

The backward kernel loops in the same way. It finishes a tile's dq in one step, and sums dk and dv in VMEM until the
row ends. No output block is visited twice, and the order of every sum is fixed.

Keys that do not all fit in VMEM are cut into *chunks*. Each chunk gets a launch of its own, which takes up the
queries' results where the launch before left them.

Arrays are laid out [dim, length], which fills the lanes whatever the head size, and scores [keys, queries]. All that
belongs to a query (its range, maximum and sum) is then a row that broadcasts over sublanes.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.dense import LOWEST
from transformer_jax.kernels.attention.ranges import Pattern, Ranges, Span, block_bounds, span
from transformer_jax.kernels.dropout import COLUMN_STRIDE, kept, skip_rows

if TYPE_CHECKING:
    from transformer_jax.kernels.attention.call import Call

Ref = Any  # a kernel's view of an array in VMEM or SMEM

LANES = 128
MAX_HEAD_DIM = 256
MAX_HEADS = 8  # in a step: their code is unrolled
MAX_TILES = 2**15  # in a call: each takes 16 bytes of a chip's 1 MiB of SMEM
MAX_VARIANTS = 4  # to time for one call
LOG2E = math.log2(math.e)
MIB = 2**20

_interpreter = jax.make_user_context(False)


class Variant(NamedTuple):
    """How the work is cut up. Each size is a ceiling, so that any variant serves any shape."""

    tile: int  # queries in a step
    block: int  # keys in an iteration of the kernel's loop
    heads: int = 1  # query heads in a step
    chunk: int = 2**30  # keys in VMEM

    def __str__(self) -> str:
        return f"{self.tile}x{self.block}" + (f"x{self.heads}" if self.heads > 1 else "")


def unsupported(call: "Call") -> str | None:
    """Why the kernel cannot take a call, or None if it can."""
    if jnp.dtype(call.dtype) not in (jnp.bfloat16, jnp.float32):
        return f"the TPU kernel takes bfloat16 or float32, not {jnp.dtype(call.dtype).name}"
    if call.head_dim > MAX_HEAD_DIM:
        return f"the TPU kernel takes head sizes up to {MAX_HEAD_DIM}, not {call.head_dim}"
    if not variants(call):
        return f"{call.batch:,} rows of {call.queries:,} queries on one device overflow the TPU kernel's scalar memory"
    return None


def variants(call: "Call") -> list[Variant]:
    """The variants to time on the target chip, the best guess first."""
    sizes = _Sizes.of(call.batch, call.queries, call.keys, call.heads, call.kv_heads, call.head_dim, call.dtype)
    return _variants(sizes, call.pattern)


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
    variant: Variant | None = None,
) -> Float[Array, "batch queries heads dim"]:
    """Differentiable attention over one device's arrays: softmax(scores) v over the keys in each query's range.

    The scores are q k^T * scale, or with a soft cap, soft_cap * tanh(q k^T * scale / soft_cap).
    """
    batch, queries, heads, dim = q.shape
    _, keys, kv_heads, _ = k.shape
    sizes = _Sizes.of(batch, queries, keys, heads, kv_heads, dim, q.dtype)
    variant = _fit(variant or _variants(sizes, ranges.pattern)[0], sizes)
    rate = 0.0 if seeds is None else dropout_rate
    masks = _masks(ranges.keys, seeds if rate else None, sizes, variant.tile)

    # Constant factors go into q and the result, where XLA fuses them with the transposes, and not into every score.
    q = _scaled(q, scale / soft_cap if soft_cap else scale * LOG2E)
    q = _to_kernel_layout(_pad(q, 3, sizes.dim), sizes, variant.tile)
    k, v = (x.repeat(sizes.kv_heads // kv_heads, axis=2) for x in (k, v))
    k, v = (_to_kernel_layout(_pad(x, 3, sizes.dim), sizes, variant.chunk) for x in (k, v))
    config = _Config(variant, rate, soft_cap, _vmem_limit(variant, sizes), _interpreter.value)
    out = _attend(config, q, k, v, masks)
    out = out[:, :, :dim, : sizes.queries]  # without the padding
    out = out.transpose(0, 3, 1, 2).reshape(-1, queries, heads, dim)[:batch]  # in the caller's layout
    return _scaled(out, 1 / (1 - rate))


class _Masks(NamedTuple):
    """Each query's range of keys and its dropout seed, in the kernels' layout."""

    lo: Array  # [rows, 1, 1, queries]
    hi: Array
    seeds: Array | None  # [rows, heads, 1, queries]


def _masks(visible_keys: Span, seeds: UInt32[Array, "batch heads"] | None, sizes: "_Sizes", tile: int) -> _Masks:
    """The masks for the kernels.

    Joining short rows moves their keys. The ranges follow, and each query gets a seed that drops the same keys there.
    """
    batch, queries = visible_keys.lo.shape
    first_key = jnp.arange(batch, dtype=jnp.int32)[:, None] % sizes.rows_joined * (sizes.keys // sizes.rows_joined)
    moved = span(visible_keys.lo + first_key, visible_keys.hi + first_key, (batch, queries))
    lo, hi = (_to_kernel_layout(x[:, :, None, None], sizes, tile) for x in moved)
    if seeds is None:
        return _Masks(lo, hi, None)
    seeds = seeds - first_key.astype(jnp.uint32) * jnp.uint32(COLUMN_STRIDE)
    by_query = skip_rows(seeds[:, None], jnp.arange(queries)[:, None])
    return _Masks(lo, hi, _to_kernel_layout(by_query[..., None], sizes, tile))


def _to_kernel_layout(x: Array, sizes: "_Sizes", multiple: int) -> Array:
    """[batch, length, heads, n] -> [rows, heads, n, length], with short rows joined and the length padded."""
    x = _pad(x, 0, sizes.rows_joined).reshape(sizes.rows, -1, *x.shape[2:])
    return _pad(x, 1, multiple).transpose(0, 2, 3, 1)


def _pad(x: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)])


def _scaled(x: Array, factor: float) -> Array:
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


# The forward and backward kernels


class _Config(NamedTuple):
    """What the kernels are compiled for."""

    variant: Variant
    dropout_rate: float
    soft_cap: float | None
    vmem_limit: int
    interpret: Any


class _Arrays(NamedTuple):
    """A kernel's arrays, in the order of its parameters."""

    by_query: tuple[Array, ...]  # [rows, heads, n, queries], of which a step has a tile
    by_key: tuple[Array, ...] = ()  # [rows, kv_heads, dim, keys], of which a step has a chunk


class _Pass(NamedTuple):
    """A kernel and its arrays. It is called as `kernel(step, *inputs, *outputs, *scratch)`."""

    kernel: Callable[..., None]
    matmuls: int  # for each block
    inputs: _Arrays  # q and k come first
    outputs: _Arrays  # by query, the results over no keys; by key, only shapes and types count
    scratch: _Arrays  # float32 sums; only shapes count


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: _Config, q: Array, k: Array, v: Array, masks: _Masks) -> Array:
    return _forward(config, q, k, v, masks)[0]


def _forward(config: _Config, q: Array, k: Array, v: Array, masks: _Masks) -> tuple[Array, Any]:
    out = jnp.zeros_like(q)
    logsumexp = jnp.full_like(q[:, :, :1], LOWEST, jnp.float32)
    work = _Pass(
        _forward_kernel,
        matmuls=2,
        inputs=_Arrays(by_query=(q,), by_key=(k, v)),
        outputs=_Arrays(by_query=(out, logsumexp)),
        scratch=_Arrays(by_query=(out, logsumexp, logsumexp)),
    )
    out, logsumexp = _run(work, config, masks).by_query
    return out, (q, k, v, masks, out, logsumexp)


def _backward(config: _Config, residuals: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, masks, out, logsumexp = residuals
    inputs = _Arrays(by_query=(q, out, d_out, logsumexp), by_key=(k, v))
    gradients = _Arrays(by_query=(jnp.zeros_like(q),), by_key=(k, v))
    work = _Pass(_backward_kernel, matmuls=5, inputs=inputs, outputs=gradients, scratch=gradients)
    results = _run(work, config, masks)
    (dq,) = results.by_query
    dk, dv = results.by_key
    return dq, dk, dv, None


_attend.defvjp(_forward, _backward)


def _forward_kernel(step: "_Step", q: Ref, k: Ref, v: Ref, out: Ref, logsumexp: Ref, *scratch: Ref) -> None:
    """The online softmax, in base 2: each block rescales the sums so far to the largest score so far."""
    out_sum, row_max, row_sum = scratch
    if step.earlier:  # a finished softmax is such a sum too, whose maximum is its logsumexp and whose sum is 1
        out_sum[...], row_max[...] = step.earlier
    else:
        out_sum[...] = jnp.zeros(out_sum.shape, jnp.float32)
        row_max[...] = jnp.full(row_max.shape, LOWEST, jnp.float32)
    row_sum[...] = jnp.ones(row_sum.shape, jnp.float32)

    @step.for_each_block
    def _(block: _Block) -> None:
        for head, kv_head in step.heads:
            scores, _ = _soft_capped(_dot(k[kv_head, :, block.keys], q[head], 0, 0), step.config.soft_cap)
            scores = block.mask(scores)
            new_max = jnp.maximum(row_max[head], scores.max(0, keepdims=True))
            rescale = jnp.exp2(row_max[head] - new_max)
            weights = jnp.exp2(scores - new_max)
            drop = block.dropout(head)
            rescaled = out_sum[head] * rescale
            out_sum[head] = rescaled + _dot(v[kv_head, :, block.keys], drop(weights).astype(v.dtype), 1, 0)
            row_sum[head] = row_sum[head] * rescale + weights.sum(0, keepdims=True)
            row_max[head] = new_max

    out[...] = (out_sum[...] * (1 / row_sum[...])).astype(out.dtype)
    logsumexp[...] = row_max[...] + jnp.log(row_sum[...]) * LOG2E


def _backward_kernel(
    step: "_Step", q: Ref, out: Ref, d_out: Ref, logsumexp: Ref, k: Ref, v: Ref, *results: Ref
) -> None:
    """Computes each block's weights again, and from them all three gradients: five matmuls in all."""
    dq, dk, dv, dq_sum, dk_sum, dv_sum = results
    dq_sum[...] = jnp.zeros(dq_sum.shape, jnp.float32)
    # Each query's sum of weight * d_weight.
    delta = [(out[h].astype(jnp.float32) * d_out[h].astype(jnp.float32)).sum(0, keepdims=True) for h, _ in step.heads]

    @step.for_all_keys(when=step.is_first)
    def _(keys: pl.Slice) -> None:
        dk_sum[:, :, keys] = dv_sum[:, :, keys] = jnp.zeros((*dk_sum.shape[:2], keys.size), jnp.float32)

    @step.for_each_block
    def _(block: _Block) -> None:
        for head, kv_head in step.heads:
            here = kv_head, slice(None), block.keys
            scores, soft_cap_gradient = _soft_capped(_dot(k[here], q[head], 0, 0), step.config.soft_cap)
            weights = jnp.exp2(block.mask(scores) - logsumexp[head])
            drop = block.dropout(head)
            dv_sum[here] += _dot(d_out[head], drop(weights).astype(v.dtype), 1, 1)
            d_weights = drop(_dot(v[here], d_out[head], 0, 0))
            d_scores = soft_cap_gradient(weights * (d_weights - delta[head])).astype(q.dtype)
            dk_sum[here] += _dot(q[head], d_scores, 1, 1)
            dq_sum[head] += _dot(k[here], d_scores, 1, 0)

    slope = step.config.soft_cap or 1 / LOG2E  # the constant factor that d_scores leaves out
    tile_dq = dq_sum[...] * slope
    if step.earlier:
        tile_dq += step.earlier[0]
    dq[...] = tile_dq.astype(dq.dtype)

    @step.for_all_keys(when=step.is_last)
    def _(keys: pl.Slice) -> None:
        dk[:, :, keys] = (dk_sum[:, :, keys] * slope).astype(dk.dtype)
        dv[:, :, keys] = dv_sum[:, :, keys].astype(dv.dtype)


def _soft_capped(products: Array, soft_cap: float | None) -> tuple[Array, Callable[[Array], Array]]:
    """The scores in base 2, and a function that takes a gradient back through the cap's tanh."""
    if not soft_cap:
        return products, lambda gradient: gradient
    tanh = jnp.tanh(products)
    return tanh * (soft_cap * LOG2E), lambda gradient: gradient * (1 - tanh * tanh)


def _dot(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    """A matmul that contracts those two axes, and accumulates in float32."""
    # At the default precision a TPU would round float32 inputs to bfloat16.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), precision, jnp.float32)


# The loops over tiles, blocks and chunks, which both passes share


class _Block(NamedTuple):
    """A block of keys, as a tile of queries meets it."""

    keys: pl.Slice  # within the chunk
    mask: Callable[[Array], Array]  # puts minus infinity in place of hidden scores
    dropout: Callable[[int], Callable[[Array], Array]]  # for a head, a function that zeroes what it drops


class _Step(NamedTuple):
    """What a kernel is told at a step of its grid."""

    config: _Config
    heads: list[tuple[int, int]]  # each query head of the step, and its key head
    is_first: Array  # whether no step has had these keys yet
    is_last: Array  # whether no later step has them
    earlier: tuple[Array, ...]  # the tile's results over the chunks before, if there are several
    masks: _Masks
    first_key: Array  # of the chunk
    needed_keys: Span  # the keys that some query of the tile sees
    unmasked_keys: Span  # the keys that every query of the tile sees

    def for_each_block(self, visit: Callable[[_Block], None]) -> None:
        """Calls `visit` on each block of the chunk that the tile needs. It is traced with a mask, and without."""
        tile = self.config.variant.tile
        size = self.config.variant.block
        chunk = self.config.variant.chunk
        lo, hi = (jnp.minimum(jnp.maximum(bound - self.first_key, 0), chunk) for bound in self.needed_keys)

        def iteration(index: Array, _: None) -> None:
            keys = pl.ds(pl.multiple_of(index * size, size), size)
            start = self.first_key + keys.start

            def masked() -> None:
                # A key below the range wraps around to a huge number, so one comparison tests both ends.
                offset = lax.broadcasted_iota(jnp.int32, (size, tile), 0) + (start - self.masks.lo[0])
                is_visible = offset.astype(jnp.uint32) < (self.masks.hi[0] - self.masks.lo[0]).astype(jnp.uint32)
                visit(_Block(keys, lambda scores: jnp.where(is_visible, scores, -jnp.inf), dropout))

            def unmasked() -> None:
                visit(_Block(keys, lambda scores: scores, dropout))

            def dropout(head: int) -> Callable[[Array], Array]:
                if self.masks.seeds is None:
                    return lambda x: x
                key = start + lax.broadcasted_iota(jnp.int32, (size, tile), 0)
                keep = kept(self.masks.seeds[head], jnp.zeros((1, tile), jnp.uint32), key, self.config.dropout_rate)
                return lambda x: jnp.where(keep, x, 0.0)

            all_visible = (self.unmasked_keys.lo <= start) & (start + size <= self.unmasked_keys.hi)
            lax.cond(all_visible, unmasked, masked)

        lax.fori_loop(_divide(lo, size), _divide(hi + size - 1, size), iteration, None)

    def for_all_keys(self, when: Array) -> Callable[[Callable[[pl.Slice], None]], None]:
        """A decorator that calls a function on each block of the chunk, in those steps where `when` holds."""
        size = self.config.variant.block
        chunk = self.config.variant.chunk

        def loop(visit: Callable[[pl.Slice], None]) -> None:
            blocks = jnp.where(when, jnp.int32(chunk // size), 0)
            lax.fori_loop(jnp.int32(0), blocks, lambda i, _: visit(pl.ds(pl.multiple_of(i * size, size), size)), None)

        return loop


def _divide(x: Array, by: int) -> Array:
    return lax.div(x, jnp.int32(by))  # `//` would spend scalar operations on negative numbers


class _Part(NamedTuple):
    """The work of one launch, where the keys are in several chunks: one chunk, and the tiles that need it."""

    chunk: Array
    first_tile: Array
    tiles: Array


def _run(work: _Pass, config: _Config, masks: _Masks) -> _Arrays:
    """Runs a pass on all the tiles and chunks that meet, and returns its outputs."""
    variant = config.variant
    outputs = work.outputs
    lo, hi = masks.lo[:, 0, 0], masks.hi[:, 0, 0]
    needed_keys = block_bounds(Span(lo, hi), variant.tile)
    by_tile = (*needed_keys.lo.shape, -1)
    unmasked_keys = Span(lo.reshape(by_tile).max(-1), hi.reshape(by_tile).min(-1))
    bounds = needed_keys, unmasked_keys
    chunks = work.inputs.by_key[0].shape[3] // variant.chunk
    if chunks == 1:
        return _launch(work, config, masks, bounds, part=None)

    def add_chunk(by_query: tuple[Array, ...], chunk: Array) -> tuple[Any, Any]:
        overlaps = (needed_keys.lo < (chunk + 1) * variant.chunk) & (needed_keys.hi > chunk * variant.chunk)
        needs_chunk = overlaps.any(0)  # for each tile, in any row
        tiles = jnp.arange(len(needs_chunk), dtype=jnp.int32)
        first = jnp.where(needs_chunk, tiles, len(needs_chunk) - 1).min()
        last = jnp.where(needs_chunk, tiles, first).max()  # one tile at the least, to write dk and dv
        so_far = work._replace(outputs=outputs._replace(by_query=by_query))
        results = _launch(so_far, config, masks, bounds, _Part(chunk, first, last + 1 - first))
        return results.by_query, results.by_key

    in_float32 = tuple(x.astype(jnp.float32) for x in outputs.by_query)
    by_query, by_chunk = lax.scan(add_chunk, in_float32, jnp.arange(chunks, dtype=jnp.int32))
    return _Arrays(
        tuple(x.astype(like.dtype) for x, like in zip(by_query, outputs.by_query, strict=True)),
        tuple(jnp.moveaxis(x, 0, 3).reshape(like.shape) for x, like in zip(by_chunk, outputs.by_key, strict=True)),
    )


def _launch(work: _Pass, config: _Config, masks: _Masks, bounds: tuple[Span, Span], part: _Part | None) -> _Arrays:
    """Runs a kernel once. `bounds` are each tile's `needed_keys` and `unmasked_keys`, as in `_Step`.

    For a `part`, the outputs by key are those of its chunk. The outputs by query are updated in place, so the tiles
    that it leaves out keep their values.
    """
    variant = config.variant
    inputs = work.inputs
    outputs = work.outputs
    q = inputs.by_query[0]
    k = inputs.by_key[0]
    rows, heads, dim, queries = q.shape
    group = heads // k.shape[1]  # query heads for each key head
    kv_heads = max(variant.heads // group, 1)  # in a step
    group_steps = max(group // variant.heads, 1)  # the steps that a tile takes for all the heads in a group
    # The last two axes hold all the steps that share keys, so two cores never add to the same dk and dv.
    grid = rows, k.shape[1] // kv_heads, group_steps, part.tiles if part else queries // variant.tile

    def tile_spec(x: Array) -> pl.BlockSpec:
        shared = x.shape[1] == 1  # by all heads

        def index(
            row: Array, kv_step: Array, group_step: Array, step: Array, _: Ref, first_tile: Ref, *__: Any
        ) -> tuple:
            head_step = 0 if shared else kv_step * group_steps + group_step
            return row, head_step, 0, first_tile[0] + step

        return pl.BlockSpec((None, 1 if shared else variant.heads, x.shape[2], variant.tile), index)

    def chunk_spec(in_whole_row: bool) -> pl.BlockSpec:
        def index(row: Array, kv_step: Array, _group_step: Array, _step: Array, chunk: Ref, *_: Any) -> tuple:
            return row, kv_step, 0, chunk[0] if in_whole_row else 0

        return pl.BlockSpec((None, kv_heads, dim, variant.chunk), index)

    def body(
        chunk: Ref, first_tile: Ref, needed: Span, unmasked: Span, earlier: tuple, masks: _Masks, *refs: Ref
    ) -> None:
        row, _, group_step, step = (pl.program_id(axis) for axis in range(4))
        tile = row * (queries // variant.tile) + first_tile[0] + step
        step_facts = _Step(
            config,
            heads=[(head, head // group) for head in range(variant.heads)],
            is_first=(group_step == 0) & (step == 0),
            is_last=(group_step == group_steps - 1) & (step == pl.num_programs(3) - 1),
            earlier=tuple(ref[...] for ref in earlier),
            masks=masks,
            first_key=chunk[0] * variant.chunk,
            needed_keys=Span(needed.lo[tile], needed.hi[tile]),
            unmasked_keys=Span(unmasked.lo[tile], unmasked.hi[tile]),
        )
        work.kernel(step_facts, *refs)

    origin = (part.chunk, part.first_tile) if part else (jnp.int32(0), jnp.int32(0))
    scalars = jax.tree.map(jnp.ravel, (*origin, *bounds))  # flat, because SMEM pads each row of an array
    earlier = outputs.by_query if part else ()
    tiled = earlier, masks, *inputs.by_query
    varying = jax.typeof(q).manual_axis_type  # a caller's shard_map asks over which devices the results differ
    shapes = [(x.shape, x.dtype) for x in outputs.by_query]
    shapes += [((*x.shape[:3], variant.chunk), x.dtype) for x in outputs.by_key]
    results = pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying) for shape, dtype in shapes],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=grid,
            in_specs=[*jax.tree.map(tile_spec, tiled), *(chunk_spec(in_whole_row=True) for _ in inputs.by_key)],
            out_specs=[*map(tile_spec, outputs.by_query), *(chunk_spec(in_whole_row=False) for _ in outputs.by_key)],
            scratch_shapes=[
                *(pltpu.VMEM((variant.heads, x.shape[2], variant.tile), jnp.float32) for x in work.scratch.by_query),
                *(pltpu.VMEM((kv_heads, dim, variant.chunk), jnp.float32) for _ in work.scratch.by_key),
            ],
        ),
        input_output_aliases={len(jax.tree.leaves(scalars)) + i: i for i in range(len(earlier))},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary", "arbitrary"), vmem_limit_bytes=config.vmem_limit
        ),
        cost_estimate=_cost(work, config),
        interpret=config.interpret,
        name=f"attention{work.kernel.__name__}",
    )(*scalars, *tiled, *inputs.by_key)
    count = len(outputs.by_query)
    return _Arrays(by_query=tuple(results[:count]), by_key=tuple(results[count:]))


def _cost(work: _Pass, config: _Config) -> pl.CostEstimate:
    """The cost of a launch, so that XLA can overlap it with communication. All scores count, whatever the mask."""
    q = work.inputs.by_query[0]
    chunk = config.variant.chunk
    scores = q.size // q.shape[2] * chunk
    by_query = sum(x.size * x.dtype.itemsize for x in work.inputs.by_query + work.outputs.by_query)
    by_key = sum(x.size // x.shape[3] * chunk * x.dtype.itemsize for x in work.inputs.by_key + work.outputs.by_key)
    return pl.CostEstimate(
        flops=2 * work.matmuls * q.size * chunk,
        transcendentals=scores * (2 if config.soft_cap else 1),
        bytes_accessed=by_query + by_key,
    )


# Fitting the work to the chip


class _Chip(NamedTuple):
    vmem: int  # bytes in a core
    cores: int


def _chip() -> _Chip:
    try:
        info = pltpu.get_tpu_info()
    except (ValueError, AttributeError):  # JAX has no figures for the target, as in the interpreter
        return _Chip(vmem=16 * MIB, cores=2)  # a v4, which has the least
    return _Chip(info.vmem_capacity_bytes, info.num_cores)


class _Sizes(NamedTuple):
    """A call's sizes as the kernels get them, before lengths are padded."""

    rows_joined: int  # how many short rows lie side by side in one, as the segments of a packed row do
    rows: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    itemsize: int

    @classmethod
    def of(cls, batch: int, queries: int, keys: int, heads: int, kv_heads: int, dim: int, dtype: DTypeLike) -> "_Sizes":
        rows_joined = min(max(LANES // max(queries, keys), 1), batch)
        rows = pl.cdiv(batch, rows_joined)
        if rows * kv_heads == 1 and heads % _chip().cores == 0:
            kv_heads = _chip().cores  # cores share the work by rows and key heads, so each gets a copy of the only one
        dim += -dim % 32
        itemsize = jnp.dtype(dtype).itemsize
        return cls(rows_joined, rows, rows_joined * queries, rows_joined * keys, heads, kv_heads, dim, itemsize)


def _variants(sizes: _Sizes, pattern: Pattern) -> list[Variant]:
    """The variants that fit the chip, the best guess first.

    Large blocks keep the matrix units busy, and small ones follow the edge of a mask more closely.
    """
    if min(sizes.queries, sizes.keys, pattern.window or sizes.keys) > 2048 and pattern.segments == "none":
        shapes = (1024, 1024), (1024, 512), (512, 512), (256, 256), (128, 128)
    else:
        shapes = (512, 512), (256, 256), (1024, 1024), (1024, 512), (128, 128)
    found: list[Variant] = []
    for tile, block in shapes:
        variant = _fill_vmem(_fit(Variant(tile, block), sizes), sizes)
        if variant and variant not in found and sizes.rows * pl.cdiv(sizes.queries, variant.tile) <= MAX_TILES:
            found.append(variant)
    return found[:MAX_VARIANTS]


def _fill_vmem(variant: Variant, sizes: _Sizes) -> Variant | None:
    """The variant with enough heads to outweigh a step's overhead, and with as many keys as fit in VMEM."""
    budget = _chip().vmem * 7 // 8
    heads = max(512 * 512 // (variant.tile * variant.block), 1) * max(LANES // sizes.dim, 1)
    for count in range(min(heads, MAX_HEADS), 0, -1):  # a row in one chunk gains more than several heads do
        whole_row = _fit(variant._replace(heads=count), sizes)
        if _vmem_needed(whole_row, sizes) <= budget:
            return whole_row
    fixed_bytes = _vmem_needed(variant._replace(chunk=0), sizes)
    bytes_per_key = _vmem_needed(variant._replace(chunk=1), sizes) - fixed_bytes
    chunk = (budget - fixed_bytes) // bytes_per_key
    return _fit(variant._replace(chunk=chunk), sizes) if chunk >= variant.block else None


def _fit(variant: Variant, sizes: _Sizes) -> Variant:
    """The sizes under a variant's ceilings that divide the work evenly."""
    block = _even_split(sizes.keys, variant.block, LANES)
    group = sizes.heads // sizes.kv_heads
    most = min(variant.heads, max(sizes.rows * sizes.heads // _chip().cores, 1))  # leaves a step for each core
    heads = max(n for n in range(1, most + 1) if sizes.heads % n == 0 and (group % n == 0 or n % group == 0))
    tile = _even_split(sizes.queries, variant.tile, LANES)
    return Variant(tile, block, heads, chunk=_even_split(sizes.keys, variant.chunk, block))


def _even_split(length: int, largest: int, unit: int) -> int:
    """The multiple of `unit`, up to `largest`, that covers `length` in the fewest parts and with the least padding."""
    parts = pl.cdiv(length, max(largest // unit, 1) * unit)
    return pl.cdiv(length, parts * unit) * unit


def _vmem_needed(variant: Variant, sizes: _Sizes) -> int:
    """The bytes that the backward kernel, the larger one, needs at most. The pipeline has two of each in and out."""
    kv_heads = max(variant.heads * sizes.kv_heads // sizes.heads, 1)
    by_key = 2 * 4 * sizes.itemsize + 2 * 4  # k, v, dk and dv, and two sums
    by_query = 2 * 3 * sizes.itemsize + 2 * 2 * 4 + 4 * 4  # q, out and d_out, dq in and out, its sum, and values
    small_rows = 2 * 4 * 8 * 4  # ranges, seeds and logsumexp, each padded to 8 sublanes
    return (
        kv_heads * variant.chunk * sizes.dim * by_key
        + variant.heads * variant.tile * (sizes.dim * by_query + small_rows)
        + variant.block * (6 * variant.tile + 4 * sizes.dim) * 4  # a block's scores and products, at various stages
    )


def _vmem_limit(variant: Variant, sizes: _Sizes) -> int:
    """The VMEM to ask of the compiler: twice the estimate, but never all of it, as XLA has uses for the rest."""
    return min(max(2 * _vmem_needed(variant, sizes), 16 * MIB), _chip().vmem * 15 // 16)
