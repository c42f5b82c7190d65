"""Runs the experts on each device's shard. The compiler cannot split a sort, and would repeat it on every device.

On our mesh, the devices along `expert` each hold some of the experts. They gather each other's tokens, each runs its
own experts on those that chose them, and the sums go back to the tokens' devices. So no buffer can overflow.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from transformer_jax.kernels.experts.network import ExpertWeights, Projection
from transformer_jax.kernels.int8 import Int8, axes_of
from transformer_jax.parallel import sharding

# From x, the choices, the gates and the weights to y. The first three are [batch, length, ...].
Mix = Callable[[Array, Array, Array, ExpertWeights], Array]


def on_shards(mix: Mix, x: Array, choices: Array, gates: Array, weights: ExpertWeights) -> Array:
    """`mix`, shard by shard. On a device, the choices count from the first of its own experts."""
    operands = x, choices, gates, weights
    mesh = sharding.mesh_of(operands)
    if sharding.on_our_mesh():
        return _on_our_mesh(mix, mesh, *operands)
    if mesh.explicit_axes or (mesh.auto_axes and mesh.size > 1):
        return _on_another_mesh(mix, mesh, *operands)
    return mix(*sharding.vary_together(operands))


def _on_our_mesh(mix: Mix, mesh: AbstractMesh, x: Array, choices: Array, gates: Array, weights: ExpertWeights) -> Array:
    by_token = sharding.fit(sharding.RESIDUAL, x.shape, mesh)
    experts_axis, mlp_axis, _ = sharding.fit(sharding.layout("experts", "mlp", None), weights.down.shape, mesh)
    has_own_rows = experts_axis in jax.tree.leaves(by_token[0])

    def on_one_device(x: Array, choices: Array, gates: Array, weights: ExpertWeights) -> Array:
        if has_own_rows:
            x, choices, gates = lax.all_gather((x, choices, gates), experts_axis, tiled=True)
        if experts_axis:
            choices -= lax.axis_index(experts_axis) * len(weights.down)
        y = mix(x, choices, gates, weights)
        if has_own_rows:
            y = lax.psum_scatter(y, experts_axis, tiled=True)
        elif experts_axis:
            y = lax.psum(y, experts_axis)
        return lax.psum(y, mlp_axis) if mlp_axis else y

    def spec(kernel: Array | Int8, inputs: str | None, outputs: str | None) -> Any:
        if isinstance(kernel, Int8):
            return kernel.map(lambda name, _: P(experts_axis, *axes_of(name, inputs, outputs)))
        return P(experts_axis, inputs, outputs)

    bias: Any = P(experts_axis, mlp_axis)
    inner = tuple(Projection(spec(projection.kernel, None, mlp_axis), bias) for projection in weights.inner)
    by_expert = ExpertWeights(inner, down=spec(weights.down, mlp_axis, None))
    in_specs = by_token, by_token, by_token, by_expert
    return jax.shard_map(on_one_device, in_specs=in_specs, out_specs=by_token, check_vma=False)(
        x, choices, gates, weights
    )


def _on_another_mesh(
    mix: Mix, mesh: AbstractMesh, x: Array, choices: Array, gates: Array, weights: ExpertWeights
) -> Array:
    """Each device takes its own tokens through all the experts. Auto axes split the rows, as far as those divide."""
    rows, length, _ = jax.typeof(x).sharding.spec
    explicit = P(rows, length)
    for axis in mesh.auto_axes:
        rows = sharding.fit(P((*jax.tree.leaves(rows), axis)), x.shape[:1], mesh)[0] or rows
    by_token = P(rows, length)

    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            x, choices, gates = jax.reshard((x, choices, gates), explicit)
            weights = jax.reshard(weights, P())
        axes = {*mesh.auto_axes, *mesh.explicit_axes}
        in_specs = by_token, by_token, by_token, P()
        return jax.shard_map(mix, in_specs=in_specs, out_specs=by_token, axis_names=axes, check_vma=False)(
            x, choices, gates, weights
        )
