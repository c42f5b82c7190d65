"""What the kernels share.

A program is one warpgroup. It owns a tile of rows of one head, and sweeps over the blocks of columns that those rows
see, which the copy engine (TMA) streams into a ring of shared-memory slots. Rows are queries and columns are keys,
except in the kernel for the gradients of keys and values. Programs share nothing, so results repeat exactly, and
several fit on a multiprocessor, so that one's softmax overlaps another's matrix products.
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
ALIGNMENT, SWIZZLE_WIDTH = 8, 64  # matrices are copied and stored in pieces of 8 positions by 64 features
SHORT_ROW = 512

# How values are spread over a warpgroup's registers.
MATRIX, PER_ROW, PER_COLUMN = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)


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
    shared_lo: Int[Array, "batch tiles"]  # every row of the tile sees [shared_lo, shared_hi)
    shared_hi: Int[Array, "batch tiles"]


def make_plan(visible: Span, columns: int) -> Plan:
    """The plan for blocks of that many columns."""
    lo, hi = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % TILE))) for x in visible)
    first, last = block_bounds(visible, TILE)
    start = first // ALIGNMENT * ALIGNMENT
    by_tile = (len(lo), -1, TILE)
    blocks = -((start - last) // columns)
    return Plan(lo, hi, start, blocks, lo.reshape(by_tile).max(-1), hi.reshape(by_tile).min(-1))


class Program(NamedTuple):
    """Which tile the running program owns."""

    batch: Array
    head: Array
    tile: Array

    @property
    def rows(self) -> pl.Slice:
        return pl.ds(self.tile * TILE, TILE)

    def matrix(self, ref: Ref) -> Ref:
        """Its part of a `[batch, length, heads, dim]` array."""
        return ref.at[self.batch, self.rows, self.head]

    def vector(self, ref: Ref) -> Ref:
        """Its part of a `[batch, heads, length]` array."""
        return ref.at[self.batch, self.head, self.rows]


def launch(
    kernel: Callable[..., None], owned: Array, outputs: Sequence, *, name: str, last_first: bool, **scratch: Any
) -> Callable[..., Any]:
    """A function that runs `kernel(program, *inputs, *outputs, **scratch)` for each tile and head of `owned`.

    The longest sweeps should start first. Under a causal mask those of the last queries are longest, and those of
    the first keys: `last_first` gives the order.
    """
    batch, length, heads, _ = owned.shape
    sizes = {"batch": batch, "head": heads, "tile": pl.cdiv(length, TILE)}
    # Programs that run together should read neighbouring memory in short rows, and the same columns in long ones.
    fastest_first = ("head", "tile", "batch") if length <= SHORT_ROW else ("tile", "head", "batch")

    def run(*refs: Ref, **scratch_refs: Ref) -> None:
        index, position = lax.axis_index("program"), {}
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
    return lambda *inputs: vary_like(owned, call(*inputs))


def vary_like(models: Any, arrays: Any) -> Any:
    """Under `shard_map`, marks `arrays` as differing along each mesh axis along which one of `models` does."""

    def varying(x: Array) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(models)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying"), arrays)


def per_query(q: Array) -> jax.ShapeDtypeStruct:
    """A number for each head and query. It holds whole tiles, as the copy of a vector is not clipped to its row."""
    batch, length, heads, _ = q.shape
    return jax.ShapeDtypeStruct((batch, heads, pl.cdiv(length, TILE) * TILE), jnp.float32)


def shared_matrix(like: Array, ring: Variant | None = None) -> Any:
    """Shared memory for a tile of `like`, or for a ring of its blocks, laid out as the tensor cores read it."""
    layout = plgpu.TilingTransform((ALIGNMENT, SWIZZLE_WIDTH)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM((*_positions(ring), like.shape[-1]), like.dtype, transforms=layout)


def shared_vector(ring: Variant | None = None) -> Any:
    """Likewise for one number at each position."""
    return plgpu.SMEM(_positions(ring), jnp.float32)


def _positions(ring: Variant | None) -> tuple[int, ...]:
    return (TILE,) if ring is None else (ring.slots, ring.columns)


class Block(NamedTuple):
    """One step of a sweep."""

    slot: Array  # where its columns lie in the ring
    head: Array  # the head that they belong to
    first_row: Array
    first_column: Array
    columns: int
    mask: Callable[[Array], Array]  # sets the scores that are not visible to -inf

    def kept(self, seed: Array, rate: float, transposed: bool = False) -> Array:
        """Which weights survive dropout. With `transposed`, rows are keys."""
        thread_column, register_column = _column_parts(self.columns)
        rows = along_rows(self.first_row + plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=PER_ROW), self.columns)
        # The first column is a multiple of 8, so ^ adds. Unlike +, it keeps the compiler from lifting the start of
        # every element's hash out of the loop, which takes so many registers that some spill.
        columns = (self.first_column ^ thread_column) + register_column
        return kept(seed, columns, rows, rate) if transposed else kept(seed, rows, columns, rate)


def sweep(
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
    """Folds `step` over the blocks that the program's rows see, in each of `heads` heads.

    `streams` pairs each array to be read with its slots. `begin()` gives the first carry, and runs while the first
    block is on its way to slot 0. The others are filled as soon as it returns, and a step's as soon as `step` does.
    """
    depth, columns = streams[0][1].shape[:2]
    start, blocks, shared_lo, shared_hi = (
        ref[program.batch, program.tile] for ref in (plan.start, plan.blocks, plan.shared_lo, plan.shared_hi)
    )
    steps = blocks * heads

    def locate(index: Array) -> tuple[Array, Array, Array]:
        block, head = divide(index, heads)
        return divide(index, depth)[1], first_head + head, start + block * columns

    def fetch(index: Array) -> None:
        @pl.when(index < steps)
        def _() -> None:
            slot, head, first = locate(index)
            block = pl.ds(pl.multiple_of(first, ALIGNMENT), columns)
            for source, slots in streams:
                where = (block, head) if len(source.shape) == 4 else (head, block)
                start_copy(source.at[program.batch, *where], slots.at[slot], ring.at[slot])

    fetch(jnp.int32(0))
    lo, hi = (load_per_row(ref.at[program.batch, program.rows]) for ref in (plan.lo, plan.hi))
    first_carry = begin()
    for index in range(1, depth):
        fetch(jnp.int32(index))

    def visit(index: Array, carry: Carry) -> Carry:
        slot, head, first = locate(index)

        def hide(scores: Array) -> Array:
            thread_column, register_column = _column_parts(columns)
            left, right = (along_rows(x - first, columns) - thread_column for x in (lo, hi))
            return jnp.where((register_column >= left) & (register_column < right), scores, -jnp.inf)

        def mask(scores: Array) -> Array:
            return lax.cond((first < shared_lo) | (first + columns > shared_hi), hide, lambda x: x, scores)

        plgpu.barrier_wait(ring.at[slot])
        carry = step(Block(slot, head, program.tile * TILE, first, columns, mask), carry)
        fetch(index + depth)
        return carry

    return lax.fori_loop(jnp.int32(0), steps, visit, first_carry)


def row_products(*pairs: tuple[Ref, Ref]) -> list[Array]:
    """a @ b.T for each pair of a tile and a block. All are issued before any is awaited, so they run back to back."""

    def run(*accumulators: Ref) -> list[Array]:
        for accumulator, (a, b) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(run, *(plgpu.ACC((TILE, b.shape[0]), jnp.float32) for _, b in pairs))


def add_products(*triples: tuple[Array, Array, Ref]) -> list[Array]:
    """total + weights @ tile for each triple, issued together likewise."""
    operands = [(weights.astype(tile.dtype), tile) for _, weights, tile in triples]

    def run(accumulators: list[Ref]) -> None:
        for accumulator, (weights, tile) in zip(accumulators, operands, strict=True):
            plgpu.wgmma(accumulator, weights, tile)

    return pl.run_state(run)([plgpu.ACC.init(total) for total, _, _ in triples])


def start_copy(source: Ref, destination: Ref, arrived: Ref) -> None:
    """Has the copy engine fill shared memory. What overhangs the array becomes zeros."""
    plgpu.copy_gmem_to_smem(source, destination, arrived, oob_mode=plgpu.OOBFillMode.ZEROS)


def store(*triples: tuple[Array, Ref, Ref]) -> None:
    """Writes each value to global memory by way of shared memory. A matrix is clipped to its array."""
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


def along_rows(per_row: Array, width: int) -> Array:
    return lax.broadcast_in_dim(per_row, (TILE, width), [0])


def along_columns(per_column: Array) -> Array:
    return lax.broadcast_in_dim(per_column, (TILE, len(per_column)), [1])


def _column_parts(columns: int) -> tuple[Array, Array]:
    """Two terms that sum to the column's index: one is the same in all of a thread's registers, the other constant.

    Apart, they compile to one register and immediate operands. Their sum would occupy 16 registers for a whole sweep.
    """
    thread_bits = 0b110
    index = plgpu.broadcasted_iota(jnp.int32, (TILE, columns), 1, layout=MATRIX)
    return index & thread_bits, index & ~thread_bits
