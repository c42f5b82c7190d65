"""How parameters are split over a mesh: from their logical axes to the mesh's."""

from collections.abc import Mapping

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from transformer_jax.parallel import sharding
from transformer_jax.weights.padding import Padded, unwrapped
from transformer_jax.weights.roles import Role, roles

MeshAxes = Mapping[str, str | tuple[str, ...] | None]

PARAMETER_AXES = ("embed", "heads", "mlp", "vocab", "experts")


def partition_specs(params: PyTree, mesh_axes: MeshAxes) -> PyTree[PartitionSpec]:
    """A `PartitionSpec` for each parameter, in the axis names of your own mesh.

    Args:
        params: The parameters or variables of any of our modules, their shapes, or an Optax state over them.
        mesh_axes: The mesh axis for each logical axis that is split: "embed" (the model's width), "heads", "mlp"
            (the feed-forward width), "vocab" or "experts". Tensor parallelism is `{"heads": "model", "mlp": "model"}`,
            and FSDP is `{"embed": "data"}`.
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


def device_layout(state: PyTree, mesh: Mesh) -> PyTree:
    """How our own mesh holds some parameters, or an optimizer state over them: each array's shape, type and sharding.

    An array whose width `mesh.fsdp` does not divide is `Padded`.
    """

    def layout(array: jax.Array, spec: PartitionSpec) -> jax.ShapeDtypeStruct | Padded:
        shape = list(array.shape)
        if "fsdp" in spec:
            axis = spec.index("fsdp")
            shape[axis] += -shape[axis] % mesh.shape["fsdp"]
        held = jax.ShapeDtypeStruct(shape, array.dtype, sharding=NamedSharding(mesh, sharding.fit(spec, shape, mesh)))
        return held if held.shape == array.shape else Padded(held, array.shape)

    wanted = partition_specs(state, {axis: sharding.MESH_AXES[axis] for axis in PARAMETER_AXES})
    return jax.tree.map(layout, state, wanted)


def shardings_of(layout: PyTree) -> PyTree[NamedSharding]:
    """The shardings in a `device_layout`."""
    return jax.tree.map(lambda array: array.sharding, layout)


def state_shardings(state: PyTree, mesh: Mesh) -> PyTree[NamedSharding]:
    """The shardings of `device_layout` for arrays in their true shapes, inside a program."""
    return unwrapped(shardings_of(device_layout(state, mesh)))
