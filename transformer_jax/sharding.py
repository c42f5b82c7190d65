"""The device mesh, and how parameters and activations are split over it."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from transformer_jax.errors import InputError

AXES = ("data", "fsdp", "context", "tensor")  # the last ones talk most, so they get the nearest devices
BATCH = ("data", "fsdp")

ROWS = P(BATCH)  # a batch, as it arrives
RESIDUAL = P(BATCH, "context", None)  # [batch, length, width]
WIDE = P(BATCH, "context", "tensor")  # [batch, length, feed-forward width]
LOGITS = P((*BATCH, "context"), None, None, "tensor")  # [token shards, passes, tokens, vocabulary]
TABLE = P("tensor", None)  # [vocabulary, width], while in use
TABLES = P((*BATCH, "context"), None, "tensor")  # [token shards, width, vocabulary]
QUERIES = P(BATCH, "context", "tensor", None)  # [batch, length, heads, head_dim]
KEYS = P(BATCH, None, "tensor", None)  # every query needs all the keys
CACHE = P(BATCH, "tensor", None, None)  # [batch, heads, slots, head_dim]

# Specs for the last axes of a parameter; the first match wins, and anything else is replicated.
PARAMETERS = (
    (r"(query|key|value|up|gate)/kernel$", ("fsdp", "tensor")),
    (r"(query|key|value|up|gate)/bias$", ("tensor",)),
    (r"(out|down)/kernel$", ("tensor", "fsdp")),
    (r"(tokens|unembedding)$", ("tensor", "fsdp")),
    (r"output_matrix$", ("fsdp", "tensor")),
    (r"(kernel|positions)$", (None, "fsdp")),
)


def make_mesh(
    data: int = -1, fsdp: int = 1, context: int = 1, tensor: int = 1, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh over all devices. One axis may be -1, which takes the devices that the others leave."""
    devices = jax.devices() if devices is None else devices
    sizes = dict(zip(AXES, (data, fsdp, context, tensor), strict=True))
    fixed = math.prod(size for size in sizes.values() if size != -1)
    shape = [len(devices) // fixed if size == -1 else size for size in sizes.values()]
    if math.prod(shape) != len(devices):
        asked = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size != 1) or "a mesh of 1"
        split = fsdp * context * tensor
        fix = "mesh.data=-1" if split > 0 and len(devices) % split == 0 else "mesh.data=-1 with the other axes at 1"
        raise InputError(f"{asked} does not fit {len(devices)} device(s): the axes must multiply to that. Try {fix}.")
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices > 1 and shape[0] % slices == 0:
        grid = mesh_utils.create_hybrid_device_mesh([shape[0] // slices, *shape[1:]], [slices, 1, 1, 1], devices)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def fit(spec: P | Sequence[Any], shape: Sequence[int], mesh: Any) -> P:
    """`spec` for the last axes of `shape`, less the mesh axes that do not divide theirs."""

    def divides(axes: str | tuple[str, ...] | None, size: int) -> bool:
        return size % math.prod(mesh.shape[a] for a in ((axes,) if isinstance(axes, str) else axes or ())) == 0

    whole = [None] * (len(shape) - len(spec)) + list(spec)
    return P(*(axes if divides(axes, size) else None for axes, size in zip(whole, shape, strict=True)))


def on_our_mesh() -> bool:
    """Whether the code being traced runs on a mesh from `make_mesh` with more than one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(mesh.auto_axes) == AXES and mesh.size > 1


def constrain(x: Array, spec: P) -> Array:
    """Pins an activation's layout on our mesh. On anyone else's mesh, or on none, it does nothing."""
    if not on_our_mesh():
        return x
    return jax.lax.with_sharding_constraint(x, fit(spec, x.shape, jax.sharding.get_abstract_mesh()))


def constrain_decoding(state: PyTree) -> PyTree:
    """Splits every array by rows, and the keys and values, `[batch, heads, slots, head_dim]`, by heads too."""
    return jax.tree.map(lambda x: constrain(x, CACHE if x.ndim == 4 else P(*(BATCH, None, None)[: x.ndim])), state)


def replicate(tree: PyTree) -> PyTree:
    """For results that every host reads."""
    return jax.tree.map(lambda x: constrain(x, P()), tree)


def row_shards(mesh: Mesh | None = None) -> int:
    """Over how many devices a mesh of ours, by default the one in force, spreads rows."""
    return math.prod((mesh or jax.sharding.get_abstract_mesh()).shape[axis] for axis in BATCH)


def token_shards(batch: int, length: int) -> tuple[int, int]:
    """Into how many parts our mesh cuts a batch's rows, and each row."""
    if not on_our_mesh():
        return 1, 1
    return math.gcd(batch, row_shards()), math.gcd(length, jax.sharding.get_abstract_mesh().shape["context"])


def state_shardings(state: PyTree, mesh: Mesh) -> PyTree:
    """A sharding for each array of a tree of parameters, or of an optimizer state that mirrors one."""

    def sharding(path: tuple[Any, ...], x: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        spec: tuple[str | None, ...] = next((spec for pattern, spec in PARAMETERS if re.search(pattern, name)), ())
        if "fsdp" in spec:
            _check_fsdp(x.shape[spec.index("fsdp") - len(spec)], mesh)
        return NamedSharding(mesh, fit(spec, x.shape, mesh))

    return jax.tree.map_with_path(sharding, state)


def _check_fsdp(width: int, mesh: Mesh) -> None:
    """FSDP cuts every matrix along the model's width, so where it does not divide that it would cut nothing."""
    if width % mesh.shape["fsdp"]:
        raise InputError(
            f"mesh.fsdp={mesh.shape['fsdp']} must divide the model's width of {width}. "
            f"Try mesh.fsdp={math.gcd(width, row_shards(mesh))} with mesh.data=-1."
        )


def put(tree: PyTree, shardings: PyTree) -> PyTree:
    """Arrays that every host has whole, of which each device takes its part."""
    return jax.tree.map(lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__), tree, shardings)


def mesh_of(*arrays: Any) -> AbstractMesh:
    """The mesh in force, or else the one that the arrays are on. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def compiler_sharded(function: Callable[..., Any], out_spec: P, *arrays: Any) -> Any:
    """`function(*arrays)`, with the shardings inside it left to the compiler. Call it under `jit`.

    On a mesh with Explicit axes, each ambiguous step of ordinary array code would otherwise need its sharding.
    """
    mesh = mesh_of(*arrays)
    if not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_spec)(*arrays)
