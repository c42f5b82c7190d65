"""What the row kernels share: a vector lies in the registers of one warpgroup, in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.kernels.rows import THREADS

Ref: TypeAlias = Any  # a reference to global or shared memory, or to a barrier


def launch(kernel: Callable[..., None], programs: int, inputs: Any, outputs: Any, scratch: Sequence = ()) -> Any:
    """Runs `kernel(program, inputs, outputs, *scratch)`. In `inputs` and `outputs`, None is an absent array."""
    arrays, input_tree = jax.tree.flatten(inputs)
    shapes, output_tree = jax.tree.flatten(outputs)
    count = len(arrays) + len(shapes)

    def run(*refs: Ref) -> None:
        input_refs = jax.tree.unflatten(input_tree, refs[: len(arrays)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(arrays) : count])
        kernel(jax.lax.axis_index("program"), input_refs, output_refs, *refs[count:])

    call = plgpu.kernel(
        run,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes],
        scratch_types=scratch,
        grid=(programs,),
        grid_names=("program",),
        kernel_name=kernel.__name__,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )
    return jax.tree.unflatten(output_tree, call(*arrays))


def read(ref: Ref) -> Array:
    """Loads an array into registers, as float32."""
    return plgpu.load(ref, layout=_strided(ref.shape), optimized=False).astype(jnp.float32)


def filled(shape: tuple[int, ...], value: float) -> Array:
    """`jnp.full`, in the layout of `read`."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), _strided(shape))


def indices(shape: tuple[int, ...], axis: int, dtype: Any = jnp.int32) -> Array:
    """Each element's index along `axis`, in the layout of `read`."""
    return plgpu.broadcasted_iota(dtype, shape, axis, layout=_strided(shape))


def _strided(shape: tuple[int, ...]) -> Any:
    """The layout in which neighbouring threads hold neighbouring runs of up to 8 elements, so accesses coalesce."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=math.gcd(math.prod(shape) // THREADS, 8))
