"""FlashAttention (Dao et al., 2022) in plain JAX: a block of scores at a time, so that memory is linear in length.

Each *tile* of queries loops over the *blocks* of keys that its ranges cover, with an online softmax:

    new_max = max(row_max, max(scores))
    rescale = exp(row_max - new_max)
    row_sum = row_sum * rescale + sum(exp(scores - new_max))
    out     = out * rescale + exp(scores - new_max) v

After the last block, the result is out / row_sum. The backward pass recomputes the scores instead of storing them.
Below `attend`, arrays are `[batch, heads, length, dim]`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from transformer_jax.kernels.attention import dense
from transformer_jax.kernels.attention.ranges import Span, span
from transformer_jax.kernels.dropout import kept

BLOCK = 256

State = TypeVar("State")


class _Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    visible_keys: Span
    seeds: Array | None
    mask: Array | None
    bias: Array | None


class _Config(NamedTuple):
    scale: float
    dropout_rate: float
    soft_cap: float | None
    tile: int  # queries in a tile
    block: int  # keys in a block


class _Block(NamedTuple):
    """The scores of a tile of queries against a block of keys."""

    first_key: Array
    scores: Array
    unmasked_scores: Array  # before the bias and the mask
    dropout: Callable[[Array], Array]  # applies this block's dropout


class _Softmax(NamedTuple):
    """The state of the online softmax, in float32."""

    out: Array
    row_max: Array
    row_sum: Array


class _Gradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    bias: Array | None


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    visible_keys: Span | None,
    seeds: UInt32[Array, "batch heads"] | None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None = None,
    block: int = BLOCK,
) -> Float[Array, "batch queries heads value_dim"]:
    """Computes the same function as `dense.attend`, for `block` queries and `block` keys at a time."""
    queries = q.shape[1]
    keys = k.shape[1]
    if visible_keys is None:
        visible_keys = span(0, keys, (1, queries))
    q, k, v = map(dense.heads_first, (q, k, v))
    config = _Config(scale, dropout_rate, soft_cap, tile=min(block, queries), block=min(block, keys))
    return _attend(config, _Inputs(q, k, v, visible_keys, seeds, mask, bias)).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: _Config, x: _Inputs) -> Array:
    return _forward(config, x)[0]


def _forward(config: _Config, x: _Inputs) -> tuple[Array, tuple[_Inputs, _Softmax]]:
    batch, heads, queries, _ = x.q.shape
    value_dim = x.v.shape[3]

    def zeros(length: int, dim: int) -> Array:
        return jnp.zeros_like(x.q, jnp.float32, shape=(batch, heads, length, dim))

    def add_block(block: _Block, state: _Softmax) -> _Softmax:
        new_max = jnp.maximum(state.row_max, block.scores.max(-1, keepdims=True))
        weights = jnp.exp(block.scores - new_max)
        rescale = jnp.exp(state.row_max - new_max)
        out = state.out * rescale
        out += dense.weighted_sum(block.dropout(weights), _slice(x.v, block.first_key, config.block))
        row_sum = state.row_sum * rescale + weights.sum(-1, keepdims=True)
        return _Softmax(out, new_max, row_sum)

    def add_tile(first_query: Array, visible_keys: Span, results: _Softmax) -> _Softmax:
        zero = zeros(config.tile, 1)
        state = _Softmax(out=zeros(config.tile, value_dim), row_max=zero + dense.LOWEST, row_sum=zero)
        state = _for_each_block(config, x, first_query, visible_keys, add_block, state)
        out = state.out * dense.reciprocal(state.row_sum)
        row_max = jnp.where(state.row_sum > 0, state.row_max, 0)
        return _Softmax(
            _add_at(results.out, out, first_query),
            _add_at(results.row_max, row_max, first_query),
            _add_at(results.row_sum, state.row_sum, first_query),
        )

    results = _Softmax(zeros(queries, value_dim), zeros(queries, 1), zeros(queries, 1))
    results = _for_each_tile(config, x, add_tile, results)
    # The maximum and the sum stay apart: their logsumexp would round the sum away beside a bias like -1e30.
    return results.out.astype(x.v.dtype), (x, results)


def _backward(config: _Config, residuals: tuple[_Inputs, _Softmax], d_out: Array) -> tuple[_Inputs]:
    x, softmax = residuals
    kv_heads = x.k.shape[1]
    delta = (softmax.out * d_out).sum(-1, keepdims=True)  # each query's sum of weight * d_weight

    def add_tile(first_query: Array, visible_keys: Span, gradients: _Gradients) -> _Gradients:
        q = _slice(x.q, first_query, config.tile)
        tile_d_out = _slice(d_out, first_query, config.tile)
        row_max = _slice(softmax.row_max, first_query, config.tile)
        row_sum = _slice(softmax.row_sum, first_query, config.tile)
        tile_delta = _slice(delta, first_query, config.tile)

        def add_block(block: _Block, sums: _Gradients) -> _Gradients:
            k = _slice(x.k, block.first_key, config.block)
            v = _slice(x.v, block.first_key, config.block)
            weights = jnp.exp(block.scores - row_max) * dense.reciprocal(row_sum)
            d_weights = block.dropout(dense.dot_products(tile_d_out, v))
            d_scores = weights * (d_weights - tile_delta)
            dv = _add_at(sums.v, _sum_over_queries(block.dropout(weights), tile_d_out, kv_heads), block.first_key)
            d_bias = sums.bias
            if d_bias is not None:
                broadcast_axes = tuple(axis for axis, size in enumerate(d_bias.shape) if size == 1)
                d_bias = _add_at(d_bias, d_scores.sum(broadcast_axes, keepdims=True), first_query, block.first_key)
            if config.soft_cap is not None:
                d_scores *= 1 - jnp.square(block.unmasked_scores / config.soft_cap)
            dk = _add_at(sums.k, _sum_over_queries(d_scores, q, kv_heads), block.first_key)
            dq = sums.q + dense.weighted_sum(d_scores, k)
            return _Gradients(dq, dk, dv, d_bias)

        sums = gradients._replace(q=jnp.zeros_like(q, jnp.float32))  # in the inner loop, dq is only this tile's
        sums = _for_each_block(config, x, first_query, visible_keys, add_block, sums)
        return sums._replace(q=_add_at(gradients.q, sums.q, first_query))

    primals = _Gradients(x.q, x.k, x.v, x.bias)
    gradients = jax.tree.map(lambda primal: jnp.zeros_like(primal, jnp.float32), primals)
    gradients = _for_each_tile(config, x, add_tile, gradients)
    gradients = gradients._replace(q=gradients.q * config.scale, k=gradients.k * config.scale)
    dq, dk, dv, d_bias = jax.tree.map(lambda gradient, primal: gradient.astype(primal.dtype), gradients, primals)
    return (_Inputs(dq, dk, dv, visible_keys=None, seeds=None, mask=None, bias=d_bias),)  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)


def _for_each_tile(config: _Config, x: _Inputs, visit: Callable[[Array, Span, State], State], state: State) -> State:
    """Runs `state = visit(first query, the tile's visible keys, state)` for each tile of queries.

    The last tile is moved back to fit, since padding would copy a dense bias. The queries that it repeats see nothing.
    """
    queries = x.q.shape[2]

    def body(index: Array, state: State) -> State:
        first_query = jnp.minimum(index * config.tile, queries - config.tile)
        is_new = first_query + jnp.arange(config.tile) >= index * config.tile
        lo, hi = (jnp.where(is_new, _slice(bound, first_query, config.tile, axis=1), 0) for bound in x.visible_keys)
        return visit(first_query, Span(lo, hi), state)

    return lax.fori_loop(0, math.ceil(queries / config.tile), body, state)


def _for_each_block(
    config: _Config,
    x: _Inputs,
    first_query: Array,
    visible_keys: Span,
    visit: Callable[[_Block, State], State],
    state: State,
) -> State:
    """Runs `state = visit(block, state)` from the first to the last key that a tile sees in any row of the batch."""
    keys = x.k.shape[2]
    q = _slice(x.q, first_query, config.tile)
    lo, hi = visible_keys
    lowest_key = jnp.where(lo < hi, lo, keys).min()
    end = hi.max()

    def body(carry: tuple[Array, State]) -> tuple[Array, State]:
        start, state = carry
        first_key = jnp.minimum(start, keys - config.block)  # the last block is moved back too
        visible_in_block = Span(jnp.maximum(lo, start) - first_key, hi - first_key)
        mask = _slice_scores(x.mask, first_query, first_key, config)
        bias = _slice_scores(x.bias, first_query, first_key, config)
        scores = dense.scaled_scores(q, _slice(x.k, first_key, config.block), config.scale, config.soft_cap)

        def dropout(weights: Array) -> Array:
            if x.seeds is None:
                return weights
            query_index = first_query + jnp.arange(config.tile)[:, None]
            key_index = first_key + jnp.arange(config.block)
            keep = kept(x.seeds[..., None, None], query_index, key_index, config.dropout_rate)
            return jnp.where(keep, weights * (1 / (1 - config.dropout_rate)), 0)

        next_start = start + config.block
        block = _Block(first_key, dense.masked(scores, visible_in_block, mask, bias), scores, dropout)
        return next_start, visit(block, state)

    _, state = lax.while_loop(lambda carry: carry[0] < end, body, (lowest_key, state))
    return state


def _sum_over_queries(weights: Array, x: Array, kv_heads: int) -> Array:
    """weights^T x in float32, summed over the heads that share their keys."""
    weights = dense.grouped(weights.astype(x.dtype), kv_heads)
    return dense.float32_einsum("bnqk,bnqd->bnkd", weights, dense.grouped(x, kv_heads))


def _slice(x: Array, start: Array, size: int, axis: int = 2) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis)


def _slice_scores(x: Array | None, first_query: Array, first_key: Array, config: _Config) -> Array | None:
    """A block of a mask or a bias. Slices clamp their start, so an axis that broadcasts is read at 0."""
    if x is None:
        return None
    sizes = *x.shape[:2], min(x.shape[2], config.tile), min(x.shape[3], config.block)
    return lax.dynamic_slice(x, _start_indices(first_query, first_key), sizes)


def _add_at(x: Array, update: Array, row: Array, column: Array | int = 0) -> Array:
    """`x` with `update` added to the part of its last two axes that starts at (row, column)."""
    start = _start_indices(row, column)
    return lax.dynamic_update_slice(x, lax.dynamic_slice(x, start, update.shape) + update, start)


def _start_indices(row: Array, column: Array | int) -> list[Array]:
    return [jnp.asarray(index, jnp.int32) for index in (0, 0, row, column)]
