"""How parameters are split over a mesh: from their logical axes to the mesh's."""

import math
from collections.abc import Mapping

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.parallel import sharding
from transformer_jax.weights.roles import Role, roles

MeshAxes = Mapping[str, str | tuple[str, ...] | None]

PARAMETER_AXES = ("embed", "heads", "mlp", "vocab")


def partition_specs(params: PyTree, mesh_axes: MeshAxes) -> PyTree[PartitionSpec]:
    """A `PartitionSpec` for each parameter, in the axis names of your own mesh.

    Args:
        params: The parameters or variables of any of our modules, their shapes, or an Optax state over them.
        mesh_axes: The mesh axis for each logical axis that is split: "embed" (the model's width), "heads", "mlp"
            (the feed-forward width) or "vocab". Tensor parallelism is `{"heads": "model", "mlp": "model"}`, and
            FSDP is `{"embed": "data"}`.
    """
    if unknown := [axis for axis in mesh_axes if axis not in PARAMETER_AXES]:
        raise ValueError(f"there is no logical axis {unknown[0]!r}: they are {', '.join(PARAMETER_AXES)}")

    def spec(array: jax.Array, role: Role) -> PartitionSpec:
        if array.ndim < len(role.axes):  # an optimizer's summary of a matrix, such as Adafactor's
            return PartitionSpec()
        leading_axes = [None] * (array.ndim - len(role.axes))
        last_axes = [None if axis is None else mesh_axes.get(axis) for axis in role.axes]
        return PartitionSpec(*leading_axes, *last_axes)

    return jax.tree.map(spec, params, roles(params))


def state_shardings(state: PyTree, mesh: Mesh) -> PyTree[NamedSharding]:
    """A sharding on our own mesh for each array of some parameters, or of an optimizer state over them."""
    wanted = partition_specs(state, {axis: sharding.MESH_AXES[axis] for axis in PARAMETER_AXES})
    _check_fsdp(state, wanted, mesh)
    return jax.tree.map(lambda x, spec: NamedSharding(mesh, sharding.fit(spec, x.shape, mesh)), state, wanted)


def _check_fsdp(state: PyTree, specs: PyTree[PartitionSpec], mesh: Mesh) -> None:
    """Refuses an FSDP axis that would cut nothing."""
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(specs), strict=True)
    widths = [array.shape[spec.index("fsdp")] for array, spec in pairs if "fsdp" in spec]
    if widths and all(width % mesh.shape["fsdp"] for width in widths):
        raise InputError(
            f"mesh.fsdp={mesh.shape['fsdp']} must divide the model's width of {widths[0]}. "
            f"Try mesh.fsdp={math.gcd(widths[0], sharding.row_shards(mesh))} with mesh.data=-1."
        )
