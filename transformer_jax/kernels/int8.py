"""A matrix in 8-bit integers, and the matmul with it.

    W = diag(input_scales) R values^T diag(scales) + a b

Each output has a scale. The other terms keep outliers from setting that scale, and `weights/quantize.py` chooses them.
R is a Hadamard rotation, which spreads each input over its neighbours (Ashkboos et al., 2024).

A CPU is fast only if both operands are integers, so there each token's inputs are rounded too, to one or two bytes
with a scale of their own. An accelerator widens the integers as it reads them, inside its matmul.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.kernels import xla_hints
from transformer_jax.kernels.devices import target
from transformer_jax.parallel.sharding import mesh_of

LARGEST = 127
LOW_STEPS = 2 * LARGEST  # of an input's second byte, in one step of its first
FEW_ROWS = 64  # below this, a matmul on a CPU spends its time in reading the matrix

# The last axes of each array of an `Int8`.
AXES = {
    "values": ("outputs", "inputs"),
    "scales": ("outputs",),
    "input_scales": ("inputs",),
    "a": ("inputs", "rank"),
    "b": ("rank", "outputs"),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8:
    """The matrix W, `[inputs, outputs]`, or as a token table its transpose. In a stack, its arrays have more axes."""

    values: Int[Array, "*stack outputs inputs"]
    scales: Float[Array, "*stack outputs"]
    input_scales: Float[Array, "*stack inputs"] | None = None
    a: Float[Array, "*stack inputs rank"] | None = None
    b: Float[Array, "*stack rank outputs"] | None = None
    rotation_size: int = dataclasses.field(default=1, metadata={"static": True})  # of R's blocks; 1 is no rotation
    input_bytes: int = dataclasses.field(default=1, metadata={"static": True})  # to which a CPU rounds an input: 1 or 2
    is_table: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it stands for."""
        *stack, outputs, inputs = self.values.shape
        return (*stack, outputs, inputs) if self.is_table else (*stack, inputs, outputs)

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, is_table=not self.is_table)

    def __len__(self) -> int:
        return self.shape[0]

    def map(self, function: Callable[[str, Array], Any]) -> Self:
        """The same tree, with `function(name, array)` in place of each array."""
        arrays = {name: getattr(self, name) for name in AXES}
        return dataclasses.replace(self, **{name: function(name, x) for name, x in arrays.items() if x is not None})

    def part(self, index: tuple[Array, ...] = (), first_output: Array | int = 0, outputs: int | None = None) -> Self:
        """The matrix at an `index` of a stack, or only some of its outputs. No more than that is read."""

        def sliced(name: str, array: Array) -> Array:
            axes = AXES[name]
            starts = [first_output if axis == "outputs" else 0 for axis in axes]
            whole = zip(axes, array.shape[len(index) :], strict=True)
            sizes = [outputs if outputs and axis == "outputs" else size for axis, size in whole]
            return lax.dynamic_slice(array, (*index, *starts), [1] * len(index) + sizes).reshape(sizes)

        return self.map(sliced)


def is_int8(node: object) -> bool:
    return isinstance(node, Int8)


def axes_of(name: str, inputs: Any, outputs: Any) -> tuple[Any, ...]:
    """The last axes of one of an `Int8`'s arrays, in the caller's names for the inputs and the outputs."""
    return tuple({"inputs": inputs, "outputs": outputs}.get(axis) for axis in AXES[name])


@functools.cache  # given the very same array, XLA rotates once for the query, the key and the value
def rotation(size: int) -> Float[np.ndarray, "size size"]:
    """An orthogonal Hadamard matrix. The signs of its rows are mixed, so that it spreads a constant vector too."""
    row, column = np.indices((size, size))
    flips = np.bitwise_count(row & column) + np.bitwise_count(row & row >> 1)
    return ((-1.0) ** flips / size**0.5).astype(np.float32)


def int8_matmul(x: Float[Array, "... inputs"], weight: Int8, dtype: DTypeLike) -> Float[Array, "... outputs"]:
    """x @ weight, with the result in `dtype`. Each token's result depends on that token alone."""
    if weight.is_table:
        raise TypeError("an int8 token table can be looked up, or multiplied as its transpose")
    scaled = x if weight.input_scales is None else (x * _for_each_token(weight.input_scales, x)).astype(x.dtype)
    rotated = _rotated(scaled, rotation(weight.rotation_size))
    if target().device_kind == "cpu":
        y = _integer_product(rotated, weight.values, weight.input_bytes)
    else:
        y = _widened_product(rotated, weight.values)
    y *= _for_each_token(weight.scales, y)
    if weight.a is not None and weight.b is not None:
        y += jnp.matmul(x @ weight.a.astype(x.dtype), weight.b.astype(x.dtype), preferred_element_type=jnp.float32)
    return y.astype(dtype)


def table_rows(table: Int8, index: Int[Array, "..."], values: Float[Array, "... inputs"]) -> Float[Array, "... inputs"]:
    """Rows of a table, from their `values`, which the caller has looked up. An index past its end gives NaN."""
    rows = _rotated(values, rotation(table.rotation_size).T) * jnp.take(table.scales, index, mode="fill")[..., None]
    if table.input_scales is not None:
        rows *= _for_each_token(table.input_scales, rows)
    if table.a is not None and table.b is not None:
        rows += jnp.einsum("r...,nr->...n", jnp.take(table.b, index, axis=1), table.a)
    return rows


def rounded(x: Float[Array, "... n"]) -> tuple[Int[Array, "... n"], Float[Array, "... 1"]]:
    """x as 8-bit integers times a scale for each vector, whose largest number becomes 127."""
    scaled, step = _in_steps(x)
    return jnp.round(scaled).astype(jnp.int8), step


def _for_each_token(vector: Array, x: Array) -> Array:
    return jnp.broadcast_to(vector, x.shape)


def _rotated(x: Array, block: np.ndarray) -> Array:
    if len(block) == 1:
        return x
    return (x.reshape(*x.shape[:-1], -1, len(block)) @ block).reshape(x.shape)


def _widened_product(x: Array, values: Array) -> Array:
    """x @ values^T, in float32."""
    return jnp.einsum("...n,mn->...m", x, values.astype(x.dtype), preferred_element_type=jnp.float32)


def _integer_product(x: Array, values: Array, input_bytes: int) -> Array:
    """x @ values^T, in float32, with x rounded to one or two bytes. The second holds what the first has left over."""
    scaled, step = _in_steps(x)
    high = jnp.round(scaled)
    digits = [high] if input_bytes == 1 else [high, jnp.round((scaled - high) * LOW_STEPS)]
    return _product_of_digits(jnp.stack(digits).astype(jnp.int8), values) * step


def _in_steps(x: Array) -> tuple[Array, Array]:
    """Each vector of x in steps, of which its largest number has 127, and the size of those steps."""
    x = x.astype(jnp.float32)
    peak = jnp.abs(x).max(axis=-1, keepdims=True)
    return x * (LARGEST / jnp.where(peak == 0, 1, peak)), peak / LARGEST


def _product_of_digits(digits: Int[Array, "bytes ... inputs"], values: Array) -> Float[Array, "... outputs"]:
    """The inputs that have these bytes, times values^T, in the form that XLA runs fastest on a CPU."""
    dot = functools.partial(jnp.einsum, preferred_element_type=jnp.int32)
    if mesh_of(digits, values).size > 1:  # a mesh may split several of the leading axes, so they cannot be merged
        return _joined(*dot("...n,mn->...m", digits, values))
    rows = lax.collapse(digits, 0, -1)
    if len(rows) >= FEW_ROWS:
        sums = _joined(*jnp.split(dot("tn,mn->tm", rows, values), len(digits)))
    else:
        # XLA rearranges the right operand at each call, so that is the small one, and the barrier keeps it there.
        # It has no fast kernel for a single row.
        padded = jnp.pad(rows, ((0, int(len(rows) == 1)), (0, 0)))
        by_output = xla_hints.computed_once(dot("mn,tn->mt", values, padded))[:, : len(rows)]
        by_output = _joined(*jnp.split(by_output, len(digits), axis=1))
        if len(rows) > len(digits):  # or each reader of several tokens would join them again, a number at a time
            by_output = xla_hints.computed_once(by_output)
        sums = by_output.T
    return sums.reshape(*digits.shape[1:-1], len(values))


def _joined(of_high: Array, of_low: Array | None = None) -> Array:
    """The sums of the inputs' first bytes, with those of any second ones, in float32."""
    sums = of_high.astype(jnp.float32)
    return sums if of_low is None else sums + of_low.astype(jnp.float32) / LOW_STEPS
