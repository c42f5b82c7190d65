"""A module's variables with its matrices in int8: all of them in our models, and in a user's those that can be."""

import logging
from collections.abc import Collection
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.errors import InputError
from transformer_jax.inference.weights import on_host, shapes_in_use
from transformer_jax.layers.layer_runner import unstack
from transformer_jax.models import ModelConfig, interface, is_builtin
from transformer_jax.weights.partitioning import device_layout
from transformer_jax.weights.placement import place
from transformer_jax.weights.quantize import can_quantize, quantized
from transformer_jax.weights.roles import roles

log = logging.getLogger(__name__)

# To which a CPU rounds the inputs of a matmul. One byte magnifies the last bits in which two shapes of batch differ
# until they change a token, and a language model's text would go another way from there. The second byte doubles the
# arithmetic, which is free for a few rows. The other kinds always have many, and would lose what int8 gains.
INPUT_BYTES = {"decoder": 2, "encoder-decoder": 1, "encoder": 1}


def int8_on_mesh(module: nn.Module, params: PyTree, config: ModelConfig, mesh: Mesh) -> PyTree:
    """The variables on the devices. The host holds one tensor at a time in floating point."""
    params = on_host(params)
    arrays = traverse_util.flatten_dict(params, sep="/")
    role_of = traverse_util.flatten_dict(roles(params), sep="/")
    paths = [path for path, array in arrays.items() if can_quantize(role_of[path], array.shape)]
    stacks = {path.rpartition("/layers/")[0] + "/layers" for path in arrays if role_of[path].is_layer_matrix}

    def variables(paths: Collection[str], stacks: Collection[str]) -> PyTree:
        """With these weights in int8, and these stacks as a tree for each layer. Nothing is read yet."""
        weights = {path: quantized(arrays[path], role_of[path], mesh, INPUT_BYTES[config.kind]) for path in paths}
        return {"params": _unstacked(traverse_util.unflatten_dict(arrays | weights, sep="/"), stacks)}

    if is_builtin(module):
        chosen = variables(paths, stacks)
        return place(chosen, device_layout(shapes_in_use(chosen, module.config.compute_dtype), mesh))

    # Only our layers take an `Int8`, and a name does not say which layer reads a weight. A trace does.
    inputs = interface.example_inputs(len(config.stacks))
    _trace(module, variables((), ()), inputs)  # an error in the plain call is for the user to see
    stacks = {stack for stack in stacks if _runs(module, variables((), [stack]), inputs)}
    if not _runs(module, variables(paths, stacks), inputs):
        others = [path for path in paths if not _runs(module, variables([path], stacks), inputs)]
        paths = [path for path in paths if path not in others]
        if paths:
            log.warning(f"These weights stay in float32, as layers other than ours read them: {', '.join(others)}")
    if not paths:
        raise InputError(
            f"{type(module).__name__} cannot run in int8: none of its matrices is in one of our layers, such as "
            "tj.FeedForward or tj.MultiHeadAttention. Load it with another dtype"
        )
    chosen = variables(paths, stacks)
    return place(chosen, device_layout(chosen, mesh))


def _unstacked(tree: PyTree, stacks: Collection[str], path: str = "") -> PyTree:
    if path in stacks:
        return unstack(tree)
    if not isinstance(tree, dict):
        return tree
    return {name: _unstacked(part, stacks, f"{path}/{name}".removeprefix("/")) for name, part in tree.items()}


def _trace(module: nn.Module, variables: PyTree, inputs: dict[str, Any]) -> None:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables)
    jax.eval_shape(lambda variables: interface.forward(module, variables, inputs, fused=False).logits, shapes)


def _runs(module: nn.Module, variables: PyTree, inputs: dict[str, Any]) -> bool:
    try:
        _trace(module, variables, inputs)
    except Exception:  # a user's code may raise anything
        return False
    return True
