"""The backward kernels: one owns queries and the other keys, so that no gradient needs an atomic sum.

Both recompute the weights from the scores and `log_total`. With d_weights = d_out @ v.T, zeroed where dropped,

    d_scores = weights * (d_weights - delta) / (1 - rate),  where  delta = sum(out * d_out) * (1 - rate).

The constant factors are applied once, after the sweep.
"""

import functools

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.gpu import tiles
from transformer_jax.kernels.attention.gpu.tiles import LOG2E, SLOTS, TILE, Ref, along_columns, along_rows
from transformer_jax.kernels.attention.ranges import Span


@functools.partial(jax.jit, static_argnames="options")
def query_gradients(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    out: Float[Array, "batch queries heads dim"],
    d_out: Float[Array, "batch queries heads dim"],
    log_total: Float[Array, "batch heads padded_queries"],
    visible_keys: Span,
    seeds: UInt32[Array, "batch heads"] | None,
    options: tiles.Options,
) -> tuple[Float[Array, "batch queries heads dim"], Float[Array, "batch heads padded_queries"]]:
    """The gradient of q, and delta for `key_value_gradients`."""
    dim, group = q.shape[3], q.shape[2] // k.shape[2]
    scale, rate = options

    def backward_queries(
        program: tiles.Program,
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        out_ref: Ref,
        d_out_ref: Ref,
        log_total_ref: Ref,
        plan: tiles.Plan,
        seeds_ref: Ref,
        dq_ref: Ref,
        delta_ref: Ref,
        *,
        q_tile: Ref,
        d_out_tile: Ref,
        k_slots: Ref,
        v_slots: Ref,
        delta_tile: Ref,
        loaded: Ref,
        ring: Ref,
    ) -> None:
        # `out` is read once, so it borrows a slot. With a tile of its own, heads of 128 would leave shared memory
        # for one program per multiprocessor instead of two.
        out_tile = v_slots.at[1]
        for ref, tile in (q_ref, q_tile), (out_ref, out_tile), (d_out_ref, d_out_tile):
            plgpu.copy_gmem_to_smem(program.matrix(ref), tile, loaded)
        log_total = tiles.load_per_row(program.vector(log_total_ref))
        seed = seeds_ref[program.batch, program.head] if rate else None

        def begin() -> tuple[Array, Array]:
            plgpu.barrier_wait(loaded)
            out, d_out = (plgpu.load(x, layout=tiles.MATRIX).astype(jnp.float32) for x in (out_tile, d_out_tile))
            delta = (out * d_out).sum(axis=1) * (1 - rate)
            plgpu.commit_smem()  # The read of `out` must end before the copy engine fills its slot.
            return tiles.filled((TILE, dim), 0), delta

        def step(block: tiles.Block, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            dq, delta = carry
            keys, values = k_slots.at[block.slot], v_slots.at[block.slot]
            scores, d_weights = tiles.row_products((q_tile, keys), (d_out_tile, values))
            weights = jnp.exp2(block.mask(scores) * (scale * LOG2E) - along_rows(log_total))
            if seed is not None:
                d_weights = jnp.where(block.kept(seed, rate), d_weights, 0.0)
            [dq] = tiles.add_products((dq, weights * (d_weights - along_rows(delta)), keys))
            return dq, delta

        streams, kv_head = [(k_ref, k_slots), (v_ref, v_slots)], tiles.divide(program.head, group)[0]
        dq, delta = tiles.sweep(program, plan, streams, ring, begin, step, first_head=kv_head)
        tiles.store(
            (dq * (scale / (1 - rate)), q_tile, program.matrix(dq_ref)), (delta, delta_tile, program.vector(delta_ref))
        )

    return tiles.launch(
        backward_queries,
        q,
        [q, log_total],
        last_first=True,
        q_tile=tiles.shared_matrix(q),
        d_out_tile=tiles.shared_matrix(d_out),
        k_slots=tiles.shared_matrix(k, SLOTS),
        v_slots=tiles.shared_matrix(v, SLOTS),
        delta_tile=tiles.shared_vector(),
        loaded=plgpu.Barrier(num_arrivals=3),
        ring=plgpu.Barrier(num_arrivals=2, num_barriers=SLOTS),
    )(q, k, v, out, d_out, log_total, tiles.make_plan(visible_keys), seeds)


@functools.partial(jax.jit, static_argnames="options")
def key_value_gradients(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    d_out: Float[Array, "batch queries heads dim"],
    log_total: Float[Array, "batch heads padded_queries"],
    delta: Float[Array, "batch heads padded_queries"],
    visible_queries: Span,
    seeds: UInt32[Array, "batch heads"] | None,
    options: tiles.Options,
) -> tuple[Float[Array, "batch keys kv_heads dim"], Float[Array, "batch keys kv_heads dim"]]:
    """The gradients of k and v, summed over the query heads that share them. Here rows are keys."""
    dim, group = q.shape[3], q.shape[2] // k.shape[2]
    scale, rate = options

    def backward_keys(
        program: tiles.Program,
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        d_out_ref: Ref,
        log_total_ref: Ref,
        delta_ref: Ref,
        plan: tiles.Plan,
        seeds_ref: Ref,
        dk_ref: Ref,
        dv_ref: Ref,
        *,
        k_tile: Ref,
        v_tile: Ref,
        q_slots: Ref,
        d_out_slots: Ref,
        log_total_slots: Ref,
        delta_slots: Ref,
        loaded: Ref,
        ring: Ref,
    ) -> None:
        for ref, tile in (k_ref, k_tile), (v_ref, v_tile):
            plgpu.copy_gmem_to_smem(program.matrix(ref), tile, loaded)

        def begin() -> tuple[Array, Array]:
            plgpu.barrier_wait(loaded)
            return tiles.filled((TILE, dim), 0), tiles.filled((TILE, dim), 0)

        def step(block: tiles.Block, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            dk, dv = carry
            queries, d_out = q_slots.at[block.slot], d_out_slots.at[block.slot]
            seed = seeds_ref[program.batch, block.head] if rate else None

            def per_column(slots: Ref) -> Array:
                return along_columns(plgpu.load(slots.at[block.slot], layout=tiles.PER_COLUMN))

            scores, d_weights = tiles.row_products((k_tile, queries), (v_tile, d_out))
            weights = kept_weights = jnp.exp2(block.mask(scores) * (scale * LOG2E) - per_column(log_total_slots))
            if seed is not None:
                kept = block.kept(seed, rate, transposed=True)
                kept_weights, d_weights = jnp.where(kept, weights, 0.0), jnp.where(kept, d_weights, 0.0)
            d_scores = weights * (d_weights - per_column(delta_slots))
            dk, dv = tiles.add_products((dk, d_scores, queries), (dv, kept_weights, d_out))
            plgpu.commit_smem()  # The reads in `per_column` must end before the copy engine refills the slot.
            return dk, dv

        streams = [
            (q_ref, q_slots),
            (d_out_ref, d_out_slots),
            (log_total_ref, log_total_slots),
            (delta_ref, delta_slots),
        ]
        dk, dv = tiles.sweep(program, plan, streams, ring, begin, step, first_head=program.head * group, heads=group)
        tiles.store(
            (dk * (scale / (1 - rate)), k_tile, program.matrix(dk_ref)),
            (dv * (1 / (1 - rate)), v_tile, program.matrix(dv_ref)),
        )

    return tiles.launch(
        backward_keys,
        k,
        [k, v],
        last_first=False,
        k_tile=tiles.shared_matrix(k),
        v_tile=tiles.shared_matrix(v),
        q_slots=tiles.shared_matrix(q, SLOTS),
        d_out_slots=tiles.shared_matrix(d_out, SLOTS),
        log_total_slots=tiles.shared_vector(SLOTS),
        delta_slots=tiles.shared_vector(SLOTS),
        loaded=plgpu.Barrier(num_arrivals=2),
        ring=plgpu.Barrier(num_arrivals=4, num_barriers=SLOTS),
    )(q, k, v, d_out, log_total, delta, tiles.make_plan(visible_queries), seeds)
