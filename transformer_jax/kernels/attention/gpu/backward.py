"""The backward kernels: one owns queries and the other keys, so that no gradient needs an atomic sum.

Both recompute the weights from the scores and `log_total`. With d_weights = d_out @ v.T, zeroed where dropped,

    d_scores = weights * (d_weights - delta) / (1 - rate),  where  delta = sum(out * d_out) * (1 - rate).

A soft cap multiplies that by its slope. The constant factors are applied once, after the sweep.
"""

import functools
from collections.abc import Callable

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from transformer_jax.kernels.attention.gpu import tiles
from transformer_jax.kernels.attention.gpu.tiles import TILE, Ref, along_columns, along_rows
from transformer_jax.kernels.attention.ranges import Span
from transformer_jax.kernels.mosaic import divide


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
    scoring, rate, variant = options

    def backward(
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
        out_tile = v_slots.at[1, :TILE]
        for ref, tile in (q_ref, q_tile), (out_ref, out_tile), (d_out_ref, d_out_tile):
            tiles.start_copy(program.matrix(ref), tile, loaded)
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
            products, d_weights = tiles.row_products((q_tile, keys), (d_out_tile, values))
            scores = block.mask(scoring.scores(products))
            weights = jnp.exp2(scores * scoring.factor - along_rows(log_total, block.columns))
            if seed is not None:
                d_weights = jnp.where(block.kept(seed, rate), d_weights, 0.0)
            d_scores = scoring.through_cap(weights * (d_weights - along_rows(delta, block.columns)), scores)
            [dq] = tiles.add_products((dq, d_scores, keys))
            return dq, delta

        streams, kv_head = [(k_ref, k_slots), (v_ref, v_slots)], divide(program.head, group)[0]
        dq, delta = tiles.sweep(program, plan, streams, ring, begin, step, first_head=kv_head)
        tiles.store(
            (dq * (scoring.scale / (1 - rate)), q_tile, program.matrix(dq_ref)),
            (delta, delta_tile, program.vector(delta_ref)),
        )

    return tiles.launch(
        backward,
        q,
        [q, log_total],
        name="backward_queries",
        last_first=True,
        q_tile=tiles.shared_matrix(q),
        d_out_tile=tiles.shared_matrix(d_out),
        k_slots=tiles.shared_matrix(k, variant),
        v_slots=tiles.shared_matrix(v, variant),
        delta_tile=tiles.shared_vector(),
        loaded=plgpu.Barrier(num_arrivals=3),
        ring=plgpu.Barrier(num_arrivals=2, num_barriers=variant.slots),
    )(q, k, v, out, d_out, log_total, tiles.make_plan(visible_keys, variant.columns), seeds)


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
    """The gradients of k and v, summed over the query heads that share them."""
    inputs = q, k, v, d_out, log_total, delta, tiles.make_plan(visible_queries, options.variant.columns), seeds
    sweeps = [["keys", "values"]] if _both_fit_in_registers(k.shape[3], options) else [["keys"], ["values"]]
    dk, dv = (gradient for wanted in sweeps for gradient in _key_owner(wanted, q, k, options)(*inputs))
    return dk, dv


def _both_fit_in_registers(dim: int, options: tiles.Options) -> bool:
    """Whether one sweep can hold the gradients of both k and v in a thread's 255 registers.

    The two take a register for each feature, and a block's two products one for each column. The other figures are
    fitted to the assembler's reports of spills.
    """
    per_column = 1 + (0.5 if options.dropout_rate else 0) + (0.25 if options.scoring.soft_cap else 0)
    return dim + per_column * options.variant.columns <= 224


def _key_owner(wanted: list[str], q: Array, k: Array, options: tiles.Options) -> Callable[..., list[Array]]:
    """The kernel for the gradients of the "keys", the "values" or both. Here rows are keys."""
    dim, group = q.shape[3], q.shape[2] // k.shape[2]
    scoring, rate, variant = options

    def backward(
        program: tiles.Program,
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        d_out_ref: Ref,
        log_total_ref: Ref,
        delta_ref: Ref,
        plan: tiles.Plan,
        seeds_ref: Ref,
        *gradient_refs: Ref,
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
            tiles.start_copy(program.matrix(ref), tile, loaded)

        def begin() -> list[Array]:
            plgpu.barrier_wait(loaded)
            return [tiles.filled((TILE, dim), 0) for _ in wanted]

        def step(block: tiles.Block, gradients: list[Array]) -> list[Array]:
            queries, d_out = q_slots.at[block.slot], d_out_slots.at[block.slot]
            seed = seeds_ref[program.batch, block.head] if rate else None

            def per_column(slots: Ref) -> Array:
                return along_columns(plgpu.load(slots.at[block.slot], layout=tiles.PER_COLUMN))

            if "keys" in wanted:
                products, d_weights = tiles.row_products((k_tile, queries), (v_tile, d_out))
            else:
                [products] = tiles.row_products((k_tile, queries))
            scores = block.mask(scoring.scores(products))
            weights = jnp.exp2(scores * scoring.factor - per_column(log_total_slots))
            kept = None if seed is None else block.kept(seed, rate, transposed=True)

            def drop(x: Array) -> Array:
                return x if kept is None else jnp.where(kept, x, 0.0)

            terms = []
            if "keys" in wanted:
                d_scores = scoring.through_cap(weights * (drop(d_weights) - per_column(delta_slots)), scores)
                terms.append((d_scores, queries))
            if "values" in wanted:
                terms.append((drop(weights), d_out))
            gradients = tiles.add_products(*((total, *term) for total, term in zip(gradients, terms, strict=True)))
            plgpu.commit_smem()  # The reads in `per_column` must end before the copy engine refills the slot.
            return gradients

        streams = [
            (q_ref, q_slots),
            (d_out_ref, d_out_slots),
            (log_total_ref, log_total_slots),
            (delta_ref, delta_slots),
        ]
        gradients = tiles.sweep(program, plan, streams, ring, begin, step, first_head=program.head * group, heads=group)
        factors = {"keys": scoring.scale / (1 - rate), "values": 1 / (1 - rate)}
        staging = {"keys": k_tile, "values": v_tile}
        results = zip(wanted, gradients, gradient_refs, strict=True)
        tiles.store(*((x * factors[name], staging[name], program.matrix(ref)) for name, x, ref in results))

    return tiles.launch(
        backward,
        k,
        [k for _ in wanted],
        name=f"backward_{wanted[0]}",
        last_first=False,
        k_tile=tiles.shared_matrix(k),
        v_tile=tiles.shared_matrix(k),
        q_slots=tiles.shared_matrix(q, variant),
        d_out_slots=tiles.shared_matrix(q, variant),
        log_total_slots=tiles.shared_vector(variant),
        delta_slots=tiles.shared_vector(variant),
        loaded=plgpu.Barrier(num_arrivals=2),
        ring=plgpu.Barrier(num_arrivals=4, num_barriers=variant.slots),
    )
