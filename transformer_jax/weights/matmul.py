"""The two ways in which a layer reads a matrix of weights: a matmul, and a lookup of rows."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import with_sharding_constraint
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.kernels.cpu_matmul import cpu_matmul
from transformer_jax.kernels.int8 import Int8, int8_matmul, table_rows
from transformer_jax.parallel.sharding import LOOKED_UP, compiler_sharded, fit, mesh_of, on_our_mesh
from transformer_jax.weights.low_rank import LowRank

Weight = Float[Array, "n m"] | Int8 | LowRank


def matmul(x: Float[Array, "... n"], weight: Weight, result_dtype: DTypeLike | None = None) -> Float[Array, "... m"]:
    """x @ weight, with the weight in x's precision. The result is in that too, unless `result_dtype` is given."""
    if isinstance(weight, LowRank):
        update = matmul(weight.scale * matmul(x, weight.a), weight.b, result_dtype)
        return matmul(x, weight.base, result_dtype) + update
    dtype = x.dtype if result_dtype is None else result_dtype
    if isinstance(weight, Int8):
        return int8_matmul(x, weight, dtype)
    matrix = jnp.asarray(weight, x.dtype)
    if mesh_of(x, matrix).explicit_axes:
        return jnp.matmul(x, matrix, preferred_element_type=dtype, out_sharding=_result_spec(x, matrix))
    if jax.default_backend() == "cpu":
        return cpu_matmul(x, matrix, dtype)
    return jnp.matmul(x, matrix, preferred_element_type=dtype)


def _result_spec(x: Array, matrix: Array) -> jax.NamedSharding:
    """The layout of a matmul's result on a mesh with Explicit axes.

    The tokens stay split as in `x`, and the columns as in the matrix. Under FSDP one mesh axis splits both, and then
    the matrix gives way: it is gathered for the matmul.
    """
    *tokens, _ = jax.typeof(x).sharding.spec
    _, columns = jax.typeof(matrix).sharding.spec
    taken = jax.tree.leaves(tokens)
    free = tuple(axis for axis in jax.tree.leaves(columns) if axis not in taken)
    return jax.NamedSharding(mesh_of(x, matrix), PartitionSpec(*tokens, free or None))


@jax.jit
def lookup(table: Float[Array, "rows width"] | Int8, index: Int[Array, "..."]) -> Float[Array, "... width"]:
    """Rows of a table, in float32. An index past its end gives NaN, where plain indexing gives the last row."""
    if isinstance(table, Int8):
        return table_rows(table, index, lookup(table.values, index))
    take = functools.partial(jnp.take, axis=0, mode="fill")
    if on_our_mesh() and mesh_of().shape["fsdp"] > 1 and index.ndim == len(LOOKED_UP):
        # Each FSDP device looks up its own columns for the tokens of them all, and then they exchange the results.
        # Left to choose, XLA may copy the gradient of the whole batch to every device.
        spec = fit(LOOKED_UP, index.shape, mesh_of())
        rows = take(table, with_sharding_constraint(index, spec))
        rows = with_sharding_constraint(rows, PartitionSpec(*spec, "fsdp"))
    else:
        rows = compiler_sharded(take, jax.typeof(index).sharding.spec, table, index)
    return rows.astype(jnp.float32)
