"""What the GPU attention kernels share: the launch, the pipelined loop over blocks, and the matmuls.

A *program* is a thread block of one warpgroup. It takes a *tile* of rows of one head's scores, and loops over the
*blocks* of columns that those rows see. Rows are queries and columns are keys, except in the kernel for the gradients
of keys and values. The copy engine (TMA) streams the blocks into a ring buffer of *stages* in shared memory.

Each kernel has two barriers: `loaded` signals that its tiles have arrived, and `ring[stage]` that a block has.

Programs share nothing, so results repeat exactly. Several fit on a multiprocessor, so that one's softmax overlaps
another's matmuls.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from transformer_jax.kernels.attention.gpu.scores import Scoring
from transformer_jax.kernels.attention.gpu.variant import Variant
from transformer_jax.kernels.attention.ranges import Span, block_bounds
from transformer_jax.kernels.dropout import kept
from transformer_jax.kernels.mosaic import divide

Ref: TypeAlias = Any  # a reference to global or shared memory, or to a barrier
Carry = TypeVar("Carry")

TILE = 64  # rows of a tile: those of one tensor-core instruction (wgmma)
# Matrices are copied and stored in units of 8 positions by 64 features.
ALIGNMENT = 8
SWIZZLE_FEATURES = 64
SHORT_ROW = 512  # up to this length, programs that run together take neighbouring heads

# How values are spread over a warpgroup's registers.
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


class Options(NamedTuple):
    """What a kernel is compiled for, besides its shapes."""

    scoring: Scoring
    dropout_rate: float
    variant: Variant


class Plan(NamedTuple):
    """The columns that each row sees, and the blocks that each tile visits."""

    lo: Int[Array, "batch rows"]
    hi: Int[Array, "batch rows"]
    start: Int[Array, "batch tiles"]  # the first block's first column, which need only be a multiple of ALIGNMENT
    blocks: Int[Array, "batch tiles"]
    unmasked_lo: Int[Array, "batch tiles"]  # every row of the tile sees [unmasked_lo, unmasked_hi)
    unmasked_hi: Int[Array, "batch tiles"]


def make_plan(visible: Span, columns: int) -> Plan:
    """The plan for blocks of that many columns."""
    lo, hi = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % TILE))) for x in visible)
    first, last = block_bounds(visible, TILE)
    start = first // ALIGNMENT * ALIGNMENT
    by_tile = (len(lo), -1, TILE)
    blocks = -((start - last) // columns)  # (last - start) / columns, rounded up
    unmasked_lo = lo.reshape(by_tile).max(-1)
    unmasked_hi = hi.reshape(by_tile).min(-1)
    return Plan(lo, hi, start, blocks, unmasked_lo, unmasked_hi)


class Program(NamedTuple):
    """The tile that the running program computes."""

    batch: Array
    head: Array
    tile: Array

    @property
    def rows(self) -> pl.Slice:
        return pl.ds(self.tile * TILE, TILE)

    def matrix(self, ref: Ref) -> Ref:
        """The tile's part of a `[batch, length, heads, dim]` array."""
        return ref.at[self.batch, self.rows, self.head]

    def vector(self, ref: Ref) -> Ref:
        """The tile's part of a `[batch, heads, length]` array."""
        return ref.at[self.batch, self.head, self.rows]


def launch(
    kernel: Callable[..., None], tiled: Array, outputs: Sequence, *, name: str, last_first: bool, **scratch: Any
) -> Callable[..., Any]:
    """A function that runs `kernel(program, *inputs, *outputs, **scratch)` for each tile and head of `tiled`.

    The longest loops should start first. Under a causal mask those of the last queries are longest, and those of
    the first keys: `last_first` gives the order.
    """
    batch, length, heads, _ = tiled.shape
    sizes = {"batch": batch, "head": heads, "tile": pl.cdiv(length, TILE)}
    # Programs that run together should read neighbouring memory in short rows, and the same columns in long ones.
    fastest_first = ("head", "tile", "batch") if length <= SHORT_ROW else ("tile", "head", "batch")

    def run(*refs: Ref, **scratch_refs: Ref) -> None:
        index = lax.axis_index("program")
        position = {}
        for axis in fastest_first:
            index, position[axis] = divide(index, sizes[axis])
        if last_first:
            position["tile"] = sizes["tile"] - 1 - position["tile"]
        kernel(Program(**position), *refs, **scratch_refs)

    call = plgpu.kernel(
        run,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        scratch_types=scratch,
        grid=(math.prod(sizes.values()),),  # One axis, as CUDA's other two end at 65,535.
        grid_names=("program",),
        kernel_name=f"attention_{name}",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )
    return lambda *inputs: vary_like(tiled, call(*inputs))


def vary_like(references: Any, arrays: Any) -> Any:
    """Under `shard_map`, marks `arrays` as varying over each mesh axis that one of `references` varies over."""

    def varying(x: Array) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(references)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying"), arrays)


def per_query(q: Array) -> jax.ShapeDtypeStruct:
    """The shape of a number for each head and query. It has whole tiles, as the copy of a vector is not clipped."""
    batch, length, heads, _ = q.shape
    return jax.ShapeDtypeStruct((batch, heads, pl.cdiv(length, TILE) * TILE), jnp.float32)


def shared_matrix(like: Array, ring: Variant | None = None) -> Any:
    """Shared memory for a tile of `like`, or for a ring of its blocks, laid out as the tensor cores read it."""
    layout = plgpu.TilingTransform((ALIGNMENT, SWIZZLE_FEATURES)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM((*_positions(ring), like.shape[-1]), like.dtype, transforms=layout)


def shared_vector(ring: Variant | None = None) -> Any:
    """Shared memory for one number at each position of a tile, or of a ring of blocks."""
    return plgpu.SMEM(_positions(ring), jnp.float32)


def _positions(ring: Variant | None) -> tuple[int, ...]:
    return (TILE,) if ring is None else (ring.stages, ring.block)


class Block(NamedTuple):
    """A block of columns, as one step of `for_each_block` gets it."""

    stage: Array  # where its columns lie in the ring
    head: Array  # the head that they belong to
    first_row: Array
    first_column: Array
    columns: int
    mask: Callable[[Array], Array]  # sets the scores that are not visible to -inf

    def dropout_mask(self, seed: Array, rate: float, transposed: bool = False) -> Array:
        """True for the weights that survive dropout. With `transposed`, rows are keys."""
        thread_column, register_column = _column_parts(self.columns)
        rows = along_rows(self.first_row + plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW), self.columns)
        # The first column is a multiple of 8, so ^ adds. Unlike +, it keeps the compiler from lifting the start of
        # every element's hash out of the loop, which takes so many registers that some spill.
        columns = (self.first_column ^ thread_column) + register_column
        return kept(seed, columns, rows, rate) if transposed else kept(seed, rows, columns, rate)


def for_each_block(
    program: Program,
    plan: Plan,
    streams: Sequence[tuple[Ref, Ref]],
    ring: Ref,
    begin: Callable[[], Carry],
    step: Callable[[Block, Carry], Carry],
    *,
    first_head: Array,
    heads: int = 1,
) -> Carry:
    """Runs `carry = step(block, carry)` for the blocks that the program's rows see, in each of `heads` heads.

    `streams` pairs each array to be read with its stages. `begin()` gives the first carry, and runs while the first
    block is on its way to stage 0. The others are filled as soon as it returns, and a step's as soon as `step` does.
    """
    stage_count, columns = streams[0][1].shape[:2]
    start = plan.start[program.batch, program.tile]
    blocks = plan.blocks[program.batch, program.tile]
    unmasked_lo = plan.unmasked_lo[program.batch, program.tile]
    unmasked_hi = plan.unmasked_hi[program.batch, program.tile]
    steps = blocks * heads

    def locate(index: Array) -> tuple[Array, Array, Array]:
        """A step's stage, head and first column."""
        block, head = divide(index, heads)
        _, stage = divide(index, stage_count)
        return stage, first_head + head, start + block * columns

    def fetch(index: Array) -> None:
        @pl.when(index < steps)
        def _() -> None:
            stage, head, first = locate(index)
            block = pl.ds(pl.multiple_of(first, ALIGNMENT), columns)
            for source, stages in streams:
                where = (block, head) if len(source.shape) == 4 else (head, block)
                start_copy(source.at[program.batch, *where], stages.at[stage], ring.at[stage])

    fetch(jnp.int32(0))
    lo, hi = (load_per_row(ref.at[program.batch, program.rows]) for ref in (plan.lo, plan.hi))
    first_carry = begin()
    for index in range(1, stage_count):
        fetch(jnp.int32(index))

    def visit(index: Array, carry: Carry) -> Carry:
        stage, head, first = locate(index)

        def hide(scores: Array) -> Array:
            thread_column, register_column = _column_parts(columns)
            left, right = (along_rows(x - first, columns) - thread_column for x in (lo, hi))
            return jnp.where((register_column >= left) & (register_column < right), scores, -jnp.inf)

        def mask(scores: Array) -> Array:
            needs_mask = (first < unmasked_lo) | (first + columns > unmasked_hi)
            return lax.cond(needs_mask, hide, lambda x: x, scores)

        plgpu.barrier_wait(ring.at[stage])
        carry = step(Block(stage, head, program.tile * TILE, first, columns, mask), carry)
        fetch(index + stage_count)
        return carry

    return lax.fori_loop(jnp.int32(0), steps, visit, first_carry)


def matmuls_transposed(*pairs: tuple[Ref, Ref]) -> list[Array]:
    """a @ b.T for each pair of a tile and a block. All are issued before any is awaited, so they run back to back."""

    def run(*accumulators: Ref) -> list[Array]:
        for accumulator, (a, b) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(run, *(plgpu.ACC((TILE, b.shape[0]), jnp.float32) for _, b in pairs))


def add_matmuls(*triples: tuple[Array, Array, Ref]) -> list[Array]:
    """total + weights @ block for each (total, weights, block). All are issued before any is awaited."""
    operands = [(weights.astype(block.dtype), block) for _, weights, block in triples]

    def run(accumulators: list[Ref]) -> None:
        for accumulator, (weights, block) in zip(accumulators, operands, strict=True):
            plgpu.wgmma(accumulator, weights, block)

    return pl.run_state(run)([plgpu.ACC.init(total) for total, _, _ in triples])


def start_copy(source: Ref, destination: Ref, arrived: Ref) -> None:
    """Has the copy engine fill shared memory. What overhangs the array becomes zeros."""
    plgpu.copy_gmem_to_smem(source, destination, arrived, oob_mode=plgpu.OOBFillMode.ZEROS)


def store(*triples: tuple[Array, Ref, Ref]) -> None:
    """Writes each (value, staging, destination) to global memory through shared memory. A matrix is clipped."""
    for value, staging, _ in triples:
        staging[...] = value.astype(staging.dtype)
    plgpu.commit_smem()  # The copy engine sees ordinary writes only after this fence.
    for _, staging, destination in triples:
        plgpu.copy_smem_to_gmem(staging, destination)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def load_per_row(ref: Ref) -> Array:
    return plgpu.load(ref, layout=PER_ROW, optimized=False)


def filled(shape: tuple[int, ...], value: float) -> Array:
    """A float32 matrix, or a vector with an entry per row."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), MATRIX if len(shape) == 2 else PER_ROW)


def along_rows(per_row: Array, columns: int) -> Array:
    """Repeats each row's number along that row."""
    return lax.broadcast_in_dim(per_row, (TILE, columns), [0])


def along_columns(per_column: Array) -> Array:
    """Repeats each column's number along that column."""
    return lax.broadcast_in_dim(per_column, (TILE, len(per_column)), [1])


def _column_parts(columns: int) -> tuple[Array, Array]:
    """Two terms that sum to the column's index: one is the same in all of a thread's registers, the other constant.

    Apart, they compile to one register and immediate operands. Their sum would occupy 16 registers for the whole loop.
    """
    thread_bits = 0b110
    index = plgpu.broadcasted_iota(jnp.int32, (TILE, columns), 1, layout=MATRIX)
    return index & thread_bits, index & ~thread_bits
