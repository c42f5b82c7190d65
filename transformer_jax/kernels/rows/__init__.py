"""Row kernels for Hopper GPUs: the memory-bound parts of a training step, each fused into one pass.

Here a *row* is one token's vector of features or of logits.

    add_norm.py       dropout, the residual addition and the norm
    softmax_loss.py   the cross-entropy and its gradient
    vectors.py        what the two share
    choice.py         asks the autotuner whether they beat XLA

This file says when and where they can run. The kernels load on first use. Their plain JAX references are in
`kernels.norm` and `kernels.loss`, which call them only under a gradient: evaluation and decoding run the references.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array

from transformer_jax.kernels import devices, mosaic
from transformer_jax.parallel import sharding

THREADS = 128  # a program is one warpgroup, whose threads share each row evenly
MAX_WIDTH = 2048  # wider rows do not fit in registers
TOKEN_MULTIPLE = 16  # the tokens of one program in the norm's backward pass
VOCABULARY_TILE = 8, 256  # a bulk copy moves at most 256 elements along an axis
VOCABULARY_MULTIPLE = math.prod(VOCABULARY_TILE)
MAX_VOCABULARY = 48 * VOCABULARY_MULTIPLE  # a token's logits must fit in shared memory


def unsupported(dtype: DTypeLike) -> str | None:
    """Why no row kernel can run on the target, or None."""
    if devices.kernel_name() != "gpu":
        return "they need a Hopper GPU"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"they take bfloat16, not {jnp.dtype(dtype).name}"
    return mosaic.unbuildable()


def takes_width(width: int) -> bool:
    """Whether the norm kernel takes a model of this width."""
    return width % THREADS == 0 and width <= MAX_WIDTH


def takes_vocabulary(size: int) -> bool:
    """Whether the loss kernel takes a vocabulary of this size."""
    return size <= MAX_VOCABULARY


class Placement(NamedTuple):
    """Where a kernel runs. It is settled in the forward pass, as the backward pass may be traced in another context."""

    mesh: AbstractMesh | None
    interpreted: bool

    def run(self, kernel: Callable[..., Any], spec: P, sharded: tuple, replicated: tuple = ()) -> Any:
        """Runs `kernel(*sharded, *replicated)` on each device's tokens. `spec` splits `sharded` and the results."""

        def local(sharded: tuple, replicated: tuple) -> Any:
            if self.interpreted:
                shapes = jax.eval_shape(kernel, *sharded, *replicated)
                return mosaic.on_host(kernel, shapes, *sharded, *replicated)
            return kernel(*sharded, *replicated)

        if self.mesh is None:
            return local(sharded, replicated)
        with jax.sharding.use_abstract_mesh(self.mesh):
            return jax.shard_map(local, in_specs=(spec, P()), out_specs=spec, check_vma=False)(sharded, replicated)


def place(x: Array, batch: int, length: int) -> Placement | None:
    """Where row kernels run for `x`, which holds `batch` rows of `length` tokens, or None if they cannot."""
    mesh = sharding.mesh_of(x)
    interpreted = bool(devices.interpreting.value)
    with jax.sharding.use_abstract_mesh(mesh):  # the mesh says which kind of device this is for
        if unsupported(x.dtype):
            return None
    if sharding.on_our_mesh():
        splits_evenly = math.prod(sharding.token_shards(batch, length)) * mesh.shape["tensor"] == mesh.size
        return Placement(mesh, interpreted) if splits_evenly else None
    # On anyone else's mesh only the compiler knows where the tokens lie, and it cannot split a kernel.
    is_one_device = mesh.size <= 1 and mesh.auto_axes == mesh.axis_names
    return Placement(None, interpreted) if is_one_device else None
