"""The forward kernel: an online softmax over the blocks of keys, so that the scores never leave the registers."""

import functools

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.gpu import tiles
from transformer_jax.kernels.attention.gpu.tiles import TILE, Ref, along_rows
from transformer_jax.kernels.attention.ranges import Span
from transformer_jax.kernels.mosaic import LOG2E, divide

# Finite stand-ins for -inf and 0, with which a query that sees no key gives zeros instead of NaN.
LOWEST = -1e30
TINY = 1e-30


@functools.partial(jax.jit, static_argnames="options")
def forward(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    visible_keys: Span,
    seeds: UInt32[Array, "batch heads"] | None,
    options: tiles.Options,
) -> tuple[Float[Array, "batch queries heads dim"], Float[Array, "batch heads padded_queries"]]:
    """The output, and each query's logsumexp in base 2, from which the backward pass recomputes the weights."""
    dim = q.shape[3]
    group = q.shape[2] // k.shape[2]  # query heads for each key head
    scoring, rate, variant = options

    def kernel(
        program: tiles.Program,
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        plan: tiles.Plan,
        seeds_ref: Ref,
        out_ref: Ref,
        logsumexp_ref: Ref,
        *,
        q_tile: Ref,
        k_stages: Ref,
        v_stages: Ref,
        logsumexp_tile: Ref,
        loaded: Ref,
        ring: Ref,
    ) -> None:
        tiles.start_copy(program.matrix(q_ref), q_tile, loaded)
        seed = seeds_ref[program.batch, program.head] if rate else None

        def begin() -> tuple[Array, Array, Array]:
            plgpu.barrier_wait(loaded)
            out = tiles.filled((TILE, dim), 0)
            row_max = tiles.filled((TILE,), LOWEST)
            row_sum = tiles.filled((TILE,), 0)
            return out, row_max, row_sum

        def step(block: tiles.Block, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, old_max, row_sum = carry
            [products] = tiles.matmuls_transposed((q_tile, k_stages.at[block.stage]))
            scores = block.mask(scoring.scores(products))
            row_max = jnp.maximum(old_max, scores.max(axis=1) * scoring.factor)
            rescale = jnp.exp2(old_max - row_max)
            weights = jnp.exp2(scores * scoring.factor - along_rows(row_max, block.columns))
            row_sum = row_sum * rescale + weights.sum(axis=1)
            if seed is not None:
                weights = jnp.where(block.dropout_mask(seed, rate), weights, 0.0)
            [out] = tiles.add_matmuls((out * along_rows(rescale, dim), weights, v_stages.at[block.stage]))
            return out, row_max, row_sum

        streams = [(k_ref, k_stages), (v_ref, v_stages)]
        kv_head, _ = divide(program.head, group)
        out, row_max, row_sum = tiles.for_each_block(program, plan, streams, ring, begin, step, first_head=kv_head)
        row_sum = jnp.maximum(row_sum, TINY)
        tiles.store(
            (out * along_rows(1 / (1 - rate) / row_sum, dim), q_tile, program.matrix(out_ref)),
            (row_max + jnp.log(row_sum) * LOG2E, logsumexp_tile, program.vector(logsumexp_ref)),
        )

    return tiles.launch(
        kernel,
        q,
        [q, tiles.per_query(q)],
        name="forward",
        last_first=True,
        q_tile=tiles.shared_matrix(q),
        k_stages=tiles.shared_matrix(k, variant),
        v_stages=tiles.shared_matrix(v, variant),
        logsumexp_tile=tiles.shared_vector(),
        loaded=plgpu.Barrier(),
        ring=plgpu.Barrier(num_arrivals=2, num_barriers=variant.stages),
    )(q, k, v, tiles.make_plan(visible_keys, variant.block), seeds)
