"""The forward kernel: a softmax that is rescaled block by block, so that the scores never leave the registers."""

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
LOWEST, TINY = -1e30, 1e-30


@functools.partial(jax.jit, static_argnames="options")
def forward(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    visible_keys: Span,
    seeds: UInt32[Array, "batch heads"] | None,
    options: tiles.Options,
) -> tuple[Float[Array, "batch queries heads dim"], Float[Array, "batch heads padded_queries"]]:
    """The output, and the base-2 logarithm of each softmax's denominator."""
    dim, group = q.shape[3], q.shape[2] // k.shape[2]
    scoring, rate, variant = options

    def forward(
        program: tiles.Program,
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        plan: tiles.Plan,
        seeds_ref: Ref,
        out_ref: Ref,
        log_total_ref: Ref,
        *,
        q_tile: Ref,
        k_slots: Ref,
        v_slots: Ref,
        log_total_tile: Ref,
        loaded: Ref,
        ring: Ref,
    ) -> None:
        tiles.start_copy(program.matrix(q_ref), q_tile, loaded)
        seed = seeds_ref[program.batch, program.head] if rate else None

        def begin() -> tuple[Array, Array, Array]:
            plgpu.barrier_wait(loaded)
            return tiles.filled((TILE, dim), 0), tiles.filled((TILE,), LOWEST), tiles.filled((TILE,), 0)

        def step(block: tiles.Block, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, old_peak, total = carry
            [products] = tiles.row_products((q_tile, k_slots.at[block.slot]))
            scores = block.mask(scoring.scores(products))
            peak = jnp.maximum(old_peak, scores.max(axis=1) * scoring.factor)
            decay = jnp.exp2(old_peak - peak)
            weights = jnp.exp2(scores * scoring.factor - along_rows(peak, block.columns))
            total = total * decay + weights.sum(axis=1)
            if seed is not None:
                weights = jnp.where(block.kept(seed, rate), weights, 0.0)
            [out] = tiles.add_products((out * along_rows(decay, dim), weights, v_slots.at[block.slot]))
            return out, peak, total

        streams, kv_head = [(k_ref, k_slots), (v_ref, v_slots)], divide(program.head, group)[0]
        out, peak, total = tiles.sweep(program, plan, streams, ring, begin, step, first_head=kv_head)
        total = jnp.maximum(total, TINY)
        tiles.store(
            (out * along_rows(1 / (1 - rate) / total, dim), q_tile, program.matrix(out_ref)),
            (peak + jnp.log(total) * LOG2E, log_total_tile, program.vector(log_total_ref)),
        )

    return tiles.launch(
        forward,
        q,
        [q, tiles.per_query(q)],
        name="forward",
        last_first=True,
        q_tile=tiles.shared_matrix(q),
        k_slots=tiles.shared_matrix(k, variant),
        v_slots=tiles.shared_matrix(v, variant),
        log_total_tile=tiles.shared_vector(),
        loaded=plgpu.Barrier(),
        ring=plgpu.Barrier(num_arrivals=2, num_barriers=variant.slots),
    )(q, k, v, tiles.make_plan(visible_keys, variant.columns), seeds)
