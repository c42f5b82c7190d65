"""Attention in plain JAX, a block of scores at a time, so that memory is linear in length.

Each tile of queries walks over the keys that its ranges cover and keeps a running softmax. The backward pass
computes the scores again instead of storing them. Arrays here have their heads first.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from transformer_jax.kernels.attention import dense
from transformer_jax.kernels.attention.ranges import Span, span
from transformer_jax.kernels.dropout import kept

BLOCK = 256


class _Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    seen: Span
    seeds: Array | None
    mask: Array | None
    bias: Array | None


class _Config(NamedTuple):
    scale: float
    dropout_rate: float
    soft_cap: float | None
    rows: int  # queries in a block
    columns: int  # keys in a block


class _Block(NamedTuple):
    """The scores of a tile of queries against the keys from `column` on."""

    column: Array
    scores: Array
    unmasked: Array  # the scores before the bias and the mask
    drop: Callable[[Array], Array]  # applies this block's dropout


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    seen: Span | None,
    seeds: UInt32[Array, "batch heads"] | None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None,
    *,
    scale: float,
    dropout_rate: float,
    soft_cap: float | None = None,
    block: int = BLOCK,
) -> Float[Array, "batch queries heads value_dim"]:
    """The same function as `dense.attend`."""
    queries, keys = q.shape[1], k.shape[1]
    seen = span(0, keys, (1, queries)) if seen is None else seen
    inputs = _Inputs(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), seen, seeds, mask, bias)
    config = _Config(scale, dropout_rate, soft_cap, min(block, queries), min(block, keys))
    return _attend(config, inputs).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: _Config, x: _Inputs) -> Array:
    return _forward(config, x)[0]


def _forward(config: _Config, x: _Inputs) -> tuple[Array, Any]:
    def zeros(rows: int, width: int) -> Array:
        return jnp.zeros_like(x.q, jnp.float32, shape=(*x.q.shape[:2], rows, width))

    def tile(row: Array, seen: Span, results: tuple[Array, ...]) -> tuple[Array, ...]:
        def step(block: _Block, state: tuple[Array, ...]) -> tuple[Array, ...]:
            out, top, total = state
            new_top = jnp.maximum(top, block.scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(block.scores - new_top), jnp.exp(top - new_top)
            out = out * fade + dense.weighted_sum(block.drop(weights), _rows(x.v, block.column, config.columns))
            return out, new_top, total * fade + weights.sum(-1, keepdims=True)

        nothing = zeros(config.rows, 1)
        start = zeros(config.rows, x.v.shape[3]), nothing + dense.LOWEST, nothing
        out, top, total = _over_keys(config, x, row, seen, step, start)
        done = out * dense.reciprocal(total), jnp.where(total > 0, top, 0), total
        return tuple(_add(whole, part, row) for whole, part in zip(results, done, strict=True))

    start = tuple(zeros(x.q.shape[2], width) for width in (x.v.shape[3], 1, 1))
    out, top, total = _over_queries(config, x, tile, start)
    # The maximum and the sum stay apart: their logsumexp would round the sum away beside a bias like -1e30.
    return out.astype(x.v.dtype), (x, out, top, total)


def _backward(config: _Config, saved: Any, d_out: Array) -> tuple[_Inputs]:
    x, out, top, total = saved
    delta = (out * d_out).sum(-1, keepdims=True)  # each row's sum of weight * d_weight

    def tile(row: Array, seen: Span, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        q, d_tile, tile_top, tile_total, tile_delta = (
            _rows(a, row, config.rows) for a in (x.q, d_out, top, total, delta)
        )

        def step(block: _Block, state: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, dk, dv, d_bias = state
            k, v = (_rows(a, block.column, config.columns) for a in (x.k, x.v))
            weights = jnp.exp(block.scores - tile_top) * dense.reciprocal(tile_total)
            d_scores = weights * (block.drop(dense.dot_products(d_tile, v)) - tile_delta)
            dv = _add(dv, _sum_over_queries(block.drop(weights), d_tile, k.shape[1]), block.column)
            if d_bias is not None:
                shared = tuple(axis for axis, size in enumerate(d_bias.shape) if size == 1)
                d_bias = _add(d_bias, d_scores.sum(shared, keepdims=True), row, block.column)
            if config.soft_cap is not None:
                d_scores *= 1 - jnp.square(block.unmasked / config.soft_cap)
            dk = _add(dk, _sum_over_queries(d_scores, q, k.shape[1]), block.column)
            return dq + dense.weighted_sum(d_scores, k), dk, dv, d_bias

        dq, *others = _over_keys(config, x, row, seen, step, (jnp.zeros_like(q, jnp.float32), *grads[1:]))
        return _add(grads[0], dq, row), *others

    wanted = x.q, x.k, x.v, x.bias
    dq, dk, dv, d_bias = _over_queries(config, x, tile, jax.tree.map(lambda a: jnp.zeros_like(a, jnp.float32), wanted))
    dq, dk, dv, d_bias = jax.tree.map(
        lambda grad, a: grad.astype(a.dtype), (dq * config.scale, dk * config.scale, dv, d_bias), wanted
    )
    return (_Inputs(dq, dk, dv, None, None, None, d_bias),)  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)


def _over_queries(config: _Config, x: _Inputs, visit: Callable[[Array, Span, Any], Any], state: Any) -> Any:
    """Folds `visit(first row, the tile's ranges, state)` over the tiles of queries.

    The last tile is moved back to fit, since padding would copy a dense bias. The rows that it repeats see nothing.
    """
    queries = x.q.shape[2]

    def body(index: Array, state: Any) -> Any:
        row = jnp.minimum(index * config.rows, queries - config.rows)
        fresh = row + jnp.arange(config.rows) >= index * config.rows
        seen = Span(*(jnp.where(fresh, lax.dynamic_slice_in_dim(a, row, config.rows, 1), 0) for a in x.seen))
        return visit(row, seen, state)

    return lax.fori_loop(0, -(-queries // config.rows), body, state)


def _over_keys(
    config: _Config, x: _Inputs, row: Array, seen: Span, visit: Callable[[_Block, Any], Any], state: Any
) -> Any:
    """Folds `visit(block, state)` over the blocks between the first and the last key that a tile sees in any row."""
    keys, q = x.k.shape[2], _rows(x.q, row, config.rows)
    first, end = jnp.where(seen.lo < seen.hi, seen.lo, keys).min(), seen.hi.max()

    def body(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        start, state = carry
        column = jnp.minimum(start, keys - config.columns)  # the last block is moved back too
        within = Span(jnp.maximum(seen.lo, start) - column, seen.hi - column)
        mask, bias = (a if a is None else _window(a, row, column, config) for a in (x.mask, x.bias))
        scores = dense.scores(q, _rows(x.k, column, config.columns), config.scale, config.soft_cap)

        def drop(weights: Array) -> Array:
            if x.seeds is None:
                return weights
            rows, columns = row + jnp.arange(config.rows)[:, None], column + jnp.arange(config.columns)
            keep = kept(x.seeds[..., None, None], rows, columns, config.dropout_rate)
            return jnp.where(keep, weights * (1 / (1 - config.dropout_rate)), 0)

        return start + config.columns, visit(
            _Block(column, dense.masked(scores, within, mask, bias), scores, drop), state
        )

    return lax.while_loop(lambda carry: carry[0] < end, body, (first, state))[1]


def _sum_over_queries(weights: Array, x: Array, kv_heads: int) -> Array:
    """weights^T x in float32, summed over the heads that share their keys."""
    weights, x = dense.grouped(weights.astype(x.dtype), kv_heads), dense.grouped(x, kv_heads)
    return dense.float32_einsum("bnqk,bnqd->bnkd", weights, x)


def _rows(x: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis=2)


def _window(x: Array, row: Array, column: Array, config: _Config) -> Array:
    """A block of a mask or a bias. Slices clamp their start, so an axis that broadcasts is read at 0."""
    sizes = *x.shape[:2], min(x.shape[2], config.rows), min(x.shape[3], config.columns)
    return lax.dynamic_slice(x, _corner(row, column), sizes)


def _corner(row: Array, column: Array | int) -> list[Array]:
    return [jnp.asarray(index, jnp.int32) for index in (0, 0, row, column)]


def _add(whole: Array, part: Array, row: Array, column: Array | int = 0) -> Array:
    corner = _corner(row, column)
    return lax.dynamic_update_slice(whole, lax.dynamic_slice(whole, corner, part.shape) + part, corner)
