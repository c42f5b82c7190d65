"""The backward kernels: one takes tiles of queries and the other tiles of keys, so that no gradient needs atomics.

Both recompute the weights from the scores and `logsumexp`. With d_weights = d_out @ v.T, zeroed where dropped,

    d_scores = weights * (d_weights - delta) / (1 - rate),  where  delta = sum(out * d_out) * (1 - rate).

A soft cap multiplies that by its slope. The constant factors are applied once, after the loop.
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
    logsumexp: Float[Array, "batch heads padded_queries"],
    visible_keys: Span,
    seeds: UInt32[Array, "batch heads"] | None,
    options: tiles.Options,
) -> tuple[Float[Array, "batch queries heads dim"], Float[Array, "batch heads padded_queries"]]:
    """The gradient of q, and delta for `key_value_gradients`."""
    dim = q.shape[3]
    group = q.shape[2] // k.shape[2]  # query heads for each key head
    scoring, rate, variant = options

    def kernel(
        program: tiles.Program,
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        out_ref: Ref,
        d_out_ref: Ref,
        logsumexp_ref: Ref,
        plan: tiles.Plan,
        seeds_ref: Ref,
        dq_ref: Ref,
        delta_ref: Ref,
        *,
        q_tile: Ref,
        d_out_tile: Ref,
        k_stages: Ref,
        v_stages: Ref,
        delta_tile: Ref,
        loaded: Ref,
        ring: Ref,
    ) -> None:
        # `out` is read once, so it borrows a stage. With a tile of its own, heads of 128 would leave shared memory
        # for one program per multiprocessor instead of two.
        out_tile = v_stages.at[1, :TILE]
        for ref, tile in (q_ref, q_tile), (out_ref, out_tile), (d_out_ref, d_out_tile):
            tiles.start_copy(program.matrix(ref), tile, loaded)
        logsumexp = tiles.load_per_row(program.vector(logsumexp_ref))
        seed = seeds_ref[program.batch, program.head] if rate else None

        def begin() -> tuple[Array, Array]:
            plgpu.barrier_wait(loaded)
            out, d_out = (plgpu.load(x, layout=tiles.MATRIX).astype(jnp.float32) for x in (out_tile, d_out_tile))
            delta = (out * d_out).sum(axis=1) * (1 - rate)
            plgpu.commit_smem()  # The read of `out` must end before the copy engine fills its stage.
            return tiles.filled((TILE, dim), 0), delta

        def step(block: tiles.Block, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            dq, delta = carry
            keys = k_stages.at[block.stage]
            values = v_stages.at[block.stage]
            products, d_weights = tiles.matmuls_transposed((q_tile, keys), (d_out_tile, values))
            scores = block.mask(scoring.scores(products))
            weights = jnp.exp2(scores * scoring.factor - along_rows(logsumexp, block.columns))
            if seed is not None:
                d_weights = jnp.where(block.dropout_mask(seed, rate), d_weights, 0.0)
            d_scores = scoring.soft_cap_gradient(weights * (d_weights - along_rows(delta, block.columns)), scores)
            [dq] = tiles.add_matmuls((dq, d_scores, keys))
            return dq, delta

        streams = [(k_ref, k_stages), (v_ref, v_stages)]
        kv_head, _ = divide(program.head, group)
        dq, delta = tiles.for_each_block(program, plan, streams, ring, begin, step, first_head=kv_head)
        tiles.store(
            (dq * (scoring.scale / (1 - rate)), q_tile, program.matrix(dq_ref)),
            (delta, delta_tile, program.vector(delta_ref)),
        )

    return tiles.launch(
        kernel,
        q,
        [q, logsumexp],
        name="backward_queries",
        last_first=True,
        q_tile=tiles.shared_matrix(q),
        d_out_tile=tiles.shared_matrix(d_out),
        k_stages=tiles.shared_matrix(k, variant),
        v_stages=tiles.shared_matrix(v, variant),
        delta_tile=tiles.shared_vector(),
        loaded=plgpu.Barrier(num_arrivals=3),
        ring=plgpu.Barrier(num_arrivals=2, num_barriers=variant.stages),
    )(q, k, v, out, d_out, logsumexp, tiles.make_plan(visible_keys, variant.block), seeds)


@functools.partial(jax.jit, static_argnames="options")
def key_value_gradients(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    d_out: Float[Array, "batch queries heads dim"],
    logsumexp: Float[Array, "batch heads padded_queries"],
    delta: Float[Array, "batch heads padded_queries"],
    visible_queries: Span,
    seeds: UInt32[Array, "batch heads"] | None,
    options: tiles.Options,
) -> tuple[Float[Array, "batch keys kv_heads dim"], Float[Array, "batch keys kv_heads dim"]]:
    """The gradients of k and v, summed over the query heads that share them."""
    plan = tiles.make_plan(visible_queries, options.variant.block)
    inputs = q, k, v, d_out, logsumexp, delta, plan, seeds
    if _both_fit_in_registers(k.shape[3], options):
        dk, dv = _key_value_kernel(["keys", "values"], q, k, options)(*inputs)
    else:
        [dk] = _key_value_kernel(["keys"], q, k, options)(*inputs)
        [dv] = _key_value_kernel(["values"], q, k, options)(*inputs)
    return dk, dv


def _both_fit_in_registers(dim: int, options: tiles.Options) -> bool:
    """Whether one kernel can hold the gradients of both k and v in a thread's 255 registers.

    The two take a register for each feature, and a block's two products one for each column. The other figures are
    fitted to the assembler's reports of spills.
    """
    per_column = 1 + (0.5 if options.dropout_rate else 0) + (0.25 if options.scoring.soft_cap else 0)
    return dim + per_column * options.variant.block <= 224


def _key_value_kernel(wanted: list[str], q: Array, k: Array, options: tiles.Options) -> Callable[..., list[Array]]:
    """The kernel for the gradients of the "keys", the "values" or both. Here rows are keys."""
    dim = q.shape[3]
    group = q.shape[2] // k.shape[2]  # query heads for each key head
    scoring, rate, variant = options

    def kernel(
        program: tiles.Program,
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        d_out_ref: Ref,
        logsumexp_ref: Ref,
        delta_ref: Ref,
        plan: tiles.Plan,
        seeds_ref: Ref,
        *gradient_refs: Ref,
        k_tile: Ref,
        v_tile: Ref,
        q_stages: Ref,
        d_out_stages: Ref,
        logsumexp_stages: Ref,
        delta_stages: Ref,
        loaded: Ref,
        ring: Ref,
    ) -> None:
        for ref, tile in (k_ref, k_tile), (v_ref, v_tile):
            tiles.start_copy(program.matrix(ref), tile, loaded)

        def begin() -> list[Array]:
            plgpu.barrier_wait(loaded)
            return [tiles.filled((TILE, dim), 0) for _ in wanted]

        def step(block: tiles.Block, gradients: list[Array]) -> list[Array]:
            queries = q_stages.at[block.stage]
            d_out = d_out_stages.at[block.stage]
            seed = seeds_ref[program.batch, block.head] if rate else None

            def per_column(stages: Ref) -> Array:
                return along_columns(plgpu.load(stages.at[block.stage], layout=tiles.PER_COLUMN))

            if "keys" in wanted:
                products, d_weights = tiles.matmuls_transposed((k_tile, queries), (v_tile, d_out))
            else:
                [products] = tiles.matmuls_transposed((k_tile, queries))
            scores = block.mask(scoring.scores(products))
            weights = jnp.exp2(scores * scoring.factor - per_column(logsumexp_stages))
            kept = None if seed is None else block.dropout_mask(seed, rate, transposed=True)

            def drop(x: Array) -> Array:
                return x if kept is None else jnp.where(kept, x, 0.0)

            terms = []  # for each wanted gradient, the two factors of what this block adds to it
            if "keys" in wanted:
                d_scores = scoring.soft_cap_gradient(weights * (drop(d_weights) - per_column(delta_stages)), scores)
                terms.append((d_scores, queries))
            if "values" in wanted:
                terms.append((drop(weights), d_out))
            updates = [(gradient, *term) for gradient, term in zip(gradients, terms, strict=True)]
            gradients = tiles.add_matmuls(*updates)
            plgpu.commit_smem()  # The reads in `per_column` must end before the copy engine refills the stage.
            return gradients

        streams = [
            (q_ref, q_stages),
            (d_out_ref, d_out_stages),
            (logsumexp_ref, logsumexp_stages),
            (delta_ref, delta_stages),
        ]
        first_head = program.head * group
        gradients = tiles.for_each_block(program, plan, streams, ring, begin, step, first_head=first_head, heads=group)
        factors = {"keys": scoring.scale / (1 - rate), "values": 1 / (1 - rate)}
        staging = {"keys": k_tile, "values": v_tile}
        results = zip(wanted, gradients, gradient_refs, strict=True)
        tiles.store(*((x * factors[name], staging[name], program.matrix(ref)) for name, x, ref in results))

    return tiles.launch(
        kernel,
        k,
        [k for _ in wanted],
        name=f"backward_{wanted[0]}",
        last_first=False,
        k_tile=tiles.shared_matrix(k),
        v_tile=tiles.shared_matrix(k),
        q_stages=tiles.shared_matrix(q, variant),
        d_out_stages=tiles.shared_matrix(q, variant),
        logsumexp_stages=tiles.shared_vector(variant),
        delta_stages=tiles.shared_vector(variant),
        loaded=plgpu.Barrier(num_arrivals=2),
        ring=plgpu.Barrier(num_arrivals=4, num_barriers=variant.stages),
    )
