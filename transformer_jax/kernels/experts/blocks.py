"""The experts as a loop over blocks of their sorted tokens, for back ends with no ragged matmul.

    for expert in those that have tokens:
        for block in its tokens, a fixed number at a time:
            y[block] += FFN[expert](x[block])

The loops' lengths are decided on the device. So an expert without tokens is not read, padding costs nothing, and
the only waste is the empty end of each expert's last block. JAX cannot differentiate such loops, so the backward
pass is written out, as the same loops.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from transformer_jax.kernels.devices import target
from transformer_jax.kernels.experts.assignments import Assignments
from transformer_jax.kernels.experts.network import ExpertWeights, Projection, gated_hidden
from transformer_jax.kernels.experts.one_expert import matmul, multiplier

Carry = TypeVar("Carry")
Tokens = Float[Array, "tokens width"]
Projected = tuple[Float[Array, "pairs ff_width"], ...]

# What a block costs whatever its size, mostly for reading the expert's matrices, as a number of rows.
CPU_BLOCK_COST = 32
ACCELERATOR_BLOCK_COST = 512


class Block(NamedTuple):
    """Some consecutive pairs of one expert."""

    start: Int[Array, ""]
    tokens: Int[Array, " rows"]  # out of range after the expert's last one
    gates: Float[Array, " rows"]

    def gather(self, x: Tokens) -> Float[Array, "rows width"]:
        return x.at[self.tokens].get(mode="fill", fill_value=0, indices_are_sorted=True, unique_indices=True)

    def add_to(self, total: Tokens, rows: Float[Array, "rows width"]) -> Tokens:
        rows = rows.astype(total.dtype)
        return total.at[self.tokens].add(rows, mode="drop", indices_are_sorted=True, unique_indices=True)

    def read(self, by_pair: Array) -> Array:
        return lax.dynamic_slice_in_dim(by_pair, self.start, len(self.tokens))

    def write(self, by_pair: Array, rows: Array) -> Array:
        """The block's empty end spills into the next expert's part, which is written later."""
        return lax.dynamic_update_slice_in_dim(by_pair, rows, self.start, axis=0)


def block_size(tokens: int, tokens_per_expert: float) -> int:
    """The power of two that best trades the number of blocks against the half block that each expert wastes."""
    cost = CPU_BLOCK_COST if target().device_kind == "cpu" else ACCELERATOR_BLOCK_COST
    best = math.sqrt(2 * cost * max(tokens_per_expert, 1))
    return min(2 ** round(math.log2(best)), tokens)


def on_blocks(x: Tokens, weights: ExpertWeights, assignments: Assignments, activation: str, size: int) -> Tokens:
    """The sum of each token's experts, in float32, computed `size` tokens at a time."""
    room = (0, size)  # for the last block's empty end
    padded = assignments._replace(tokens=jnp.pad(assignments.tokens, room), gates=jnp.pad(assignments.gates, room))
    return _mix(x, weights, padded, activation, size)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _mix(x: Tokens, weights: ExpertWeights, assignments: Assignments, activation: str, size: int) -> Tokens:
    y, _ = _forward(x, weights, assignments, activation, size, keeps_projections=False)
    return y


class Residuals(NamedTuple):
    """What the backward pass needs of the forward one."""

    x: Tokens
    weights: ExpertWeights
    assignments: Assignments
    projected: Projected


def _forward(
    x: Tokens,
    weights: ExpertWeights,
    assignments: Assignments,
    activation: str,
    size: int,
    keeps_projections: bool = True,
) -> tuple[Tokens, Residuals]:
    def run_expert(expert: Array, carry: tuple[Tokens, Projected]) -> tuple[Tokens, Projected]:
        inner = [_projector(projection, expert, size) for projection in weights.inner]
        down = multiplier(weights.down, expert, size)

        def run_block(block: Block, carry: tuple[Tokens, Projected]) -> tuple[Tokens, Projected]:
            y, kept = carry
            rows = block.gather(x)
            projected = tuple(project(rows) for project in inner)
            hidden = gated_hidden(projected, block.gates, activation)
            return block.add_to(y, down(hidden)), tuple(map(block.write, kept, projected))

        return _for_each_block(run_block, carry, assignments, expert, size, len(x))

    shape = len(assignments.tokens), weights.down.shape[1]
    kept = tuple(jnp.zeros_like(x, shape=shape) for _ in weights.inner) if keeps_projections else ()
    y, kept = _for_each_expert(run_expert, (jnp.zeros_like(x, jnp.float32), kept), assignments)
    return y, Residuals(x, weights, assignments, kept)


class Gradients(NamedTuple):
    """The backward pass's running totals."""

    x: Tokens
    gates: Float[Array, " pairs"]
    weights: ExpertWeights


def _backward(activation: str, size: int, residuals: Residuals, d_y: Tokens) -> tuple[Tokens, ExpertWeights, PyTree]:
    x, weights, assignments, kept = residuals
    d_y = d_y.astype(x.dtype)

    def run_expert(expert: Array, total: Gradients) -> Gradients:
        own = jax.tree.map(lambda w: lax.dynamic_index_in_dim(w, expert, keepdims=False), weights)

        def run_block(block: Block, total: Gradients) -> Gradients:
            rows = block.gather(x)
            d_output = block.gather(d_y)
            activate = functools.partial(gated_hidden, activation=activation)
            hidden, pull_back = jax.vjp(activate, tuple(map(block.read, kept)), block.gates)
            d_projected, d_gates = pull_back(matmul(d_output, own.down.T).astype(x.dtype))

            inner = list(zip(own.inner, d_projected, strict=True))
            d_rows = functools.reduce(jnp.add, [matmul(d, projection.kernel.T) for projection, d in inner])
            d_inner = tuple(_projection_gradient(projection, rows, d) for projection, d in inner)
            d_own = ExpertWeights(d_inner, down=matmul(hidden.T, d_output))
            return Gradients(
                x=block.add_to(total.x, d_rows),
                gates=block.write(total.gates, d_gates),
                weights=jax.tree.map(jnp.add, total.weights, d_own),
            )

        def with_expert(stacked: Array, part: Array) -> Array:
            return lax.dynamic_update_index_in_dim(stacked, part.astype(stacked.dtype), expert, axis=0)

        own_total = total._replace(weights=jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), own))
        own_total = _for_each_block(run_block, own_total, assignments, expert, size, len(x))
        return own_total._replace(weights=jax.tree.map(with_expert, total.weights, own_total.weights))

    zeros = jax.tree.map(jnp.zeros_like, Gradients(x.astype(jnp.float32), assignments.gates, weights))
    total = _for_each_expert(run_expert, zeros, assignments)
    return total.x.astype(x.dtype), total.weights, Assignments(None, total.gates, None)  # type: ignore[arg-type]


_mix.defvjp(_forward, _backward)


def _for_each_expert(body: Callable[[Array, Carry], Carry], carry: Carry, assignments: Assignments) -> Carry:
    """Runs `body` on the number of each expert that has tokens, in rising order."""
    has_tokens = assignments.counts > 0
    experts = jnp.argsort(~has_tokens, stable=True)
    return lax.fori_loop(0, has_tokens.sum(), lambda i, carry: body(experts[i], carry), carry)


def _for_each_block(
    body: Callable[[Block, Carry], Carry],
    carry: Carry,
    assignments: Assignments,
    expert: Array,
    size: int,
    token_count: int,
) -> Carry:
    """Runs `body` on each block of one expert, in order."""
    count = assignments.counts[expert]
    end = jnp.cumsum(assignments.counts)[expert]
    row = jnp.arange(size)

    def step(index: Array, carry: Carry) -> Carry:
        start = end - count + index * size
        tokens = lax.dynamic_slice_in_dim(assignments.tokens, start, size)
        gates = lax.dynamic_slice_in_dim(assignments.gates, start, size)
        return body(Block(start, jnp.where(start + row < end, tokens, token_count + row), gates), carry)

    return lax.fori_loop(0, (count + size - 1) // size, step, carry)


def _projector(projection: Projection, expert: Array, size: int) -> Callable[[Array], Array]:
    """One expert's linear map, for blocks of this size."""
    multiply = multiplier(projection.kernel, expert, size)

    def project(rows: Array) -> Array:
        y = multiply(rows)
        if projection.bias is not None:
            y += projection.bias[expert][None].astype(y.dtype)
        return y.astype(rows.dtype)

    return project


def _projection_gradient(projection: Projection, rows: Array, d_output: Array) -> Projection:
    d_bias = None if projection.bias is None else d_output.sum(axis=0, dtype=jnp.float32)
    return Projection(matmul(rows.T, d_output), d_bias)
