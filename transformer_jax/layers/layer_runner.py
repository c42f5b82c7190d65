"""Running layers whose parameters are stacked along a leading axis: in turn, or under `lax.scan`.

Each layer runs in a Flax scope of its own. Under `jit`, that lets one trace serve all the layers of a stack.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import core
from flax import linen as nn
from flax.linen import module as linen_module
from jax import lax
from jaxtyping import PyTree

from transformer_jax.layers.attention import Hidden
from transformer_jax.layers.block import REMAT_POLICIES
from transformer_jax.layers.kv_cache import KV_COLLECTION, KeyValues
from transformer_jax.layers.layer_inputs import LayerInputs, LayerOutputs
from transformer_jax.layers.sublayers import checked_output


def unstack(layers: PyTree) -> tuple[PyTree, ...]:
    """One tree per layer. A `Stack` takes its parameters in this form too, which spares a decoding loop the slicing."""
    if isinstance(layers, tuple):
        return layers
    # A single weight may be a tuple of its layers too, as a frozen one is.
    leaves, structure = jax.tree.flatten(layers, is_leaf=lambda node: isinstance(node, tuple))
    by_leaf = [jnp.unstack(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    return tuple(jax.tree.unflatten(structure, layer) for layer in zip(*by_leaf, strict=True))


def stack(layers: Sequence[PyTree]) -> PyTree:
    """The inverse of `unstack`."""
    return jax.tree.map(lambda *parts: jnp.stack(parts), *layers)


@dataclasses.dataclass(frozen=True)
class LayerRunner:
    """A block as a pure function. It is hashable, so that `jit` can keep its trace."""

    block: nn.Module  # unbound
    remat: str
    scans: bool
    records_intermediates: bool = False

    def run_all(
        self, params: PyTree, x: Hidden, inputs: Sequence[LayerInputs], rngs: Sequence[PyTree], path: tuple[str, ...]
    ) -> list[LayerOutputs]:
        """The outputs of each layer in turn. `path` is that of the stack, for Flax's interceptors."""
        is_watched = _flax_is_watching()
        if self.scans and not is_watched and not isinstance(params, tuple):
            return self._scan(params, x, list(zip(inputs, rngs, strict=True)))
        outputs = []
        for index, layer_params in enumerate(unstack(params)):
            arguments = layer_params, x, inputs[index], rngs[index]
            if is_watched:  # a trace that `jit` has kept would hide the layer from whoever watches
                outputs.append(self._run(*arguments, path=(*path, f"layers_{index}")))
            else:
                outputs.append(self._run_jitted(*arguments))
            x = outputs[-1].x
        return outputs

    def _scan(self, params: PyTree, x: Hidden, arguments: Sequence[tuple[LayerInputs, PyTree]]) -> list[LayerOutputs]:
        """Only the arrays that differ from layer to layer are stacked. The loop closes over the others."""
        first, structure = jax.tree.flatten(arguments[0])
        varying = {}  # by the leaf's number
        for number, in_each_layer in enumerate(zip(*map(jax.tree.leaves, arguments), strict=True)):
            if any(leaf is not first[number] for leaf in in_each_layer):
                varying[number] = jnp.stack(in_each_layer)

        def layer(x: Hidden, sliced: tuple[PyTree, dict[int, Any]]) -> tuple[Hidden, LayerOutputs]:
            layer_params, of_this_layer = sliced
            leaves = [of_this_layer.get(number, shared) for number, shared in enumerate(first)]
            inputs, rngs = jax.tree.unflatten(structure, leaves)
            outputs = self._run_jitted(layer_params, x, inputs, rngs)
            return outputs.x, outputs

        x, stacked = lax.scan(layer, x, (params, varying))
        outputs = [jax.tree.map(lambda y, index=index: y[index], stacked) for index in range(len(arguments))]
        # With the last x from the carry, the stacked ones are kept only if someone reads them.
        return [*outputs[:-1], outputs[-1]._replace(x=x)]

    def _run(
        self, params: PyTree, x: Hidden, inputs: LayerInputs, rngs: PyTree, path: tuple[str, ...] = ()
    ) -> LayerOutputs:
        read_only = ("params",) if self.records_intermediates else ("params", "intermediates")

        def layer(params: PyTree, x: Hidden, inputs: LayerInputs, rngs: PyTree) -> LayerOutputs:
            scope = core.Scope({"params": params}, rngs, mutable=core.DenyList(read_only), path=path)
            block: Any = self.block.copy(parent=scope)
            x = checked_output(block, x, block(x, inputs=inputs))
            sown = dict(scope.mutable_variables())
            cached = sown.pop(KV_COLLECTION, {})
            return LayerOutputs(x, None if inputs.cache is None else _only_keys_values(cached), sown)

        if self.remat != "none":
            layer = jax.checkpoint(layer, policy=REMAT_POLICIES[self.remat])
        return layer(params, x, inputs, rngs)

    @functools.partial(jax.jit, static_argnums=0)
    def _run_jitted(self, params: PyTree, x: Hidden, inputs: LayerInputs, rngs: PyTree) -> LayerOutputs:
        return self._run(params, x, inputs, rngs)


def _only_keys_values(collection: PyTree) -> KeyValues:
    found = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, KeyValues))
    if len(found) != 1:
        raise ValueError(f"a block must give its `cache` to exactly one MultiHeadAttention, not to {len(found)}")
    return found[0]


def _flax_is_watching() -> bool:
    """Whether `nn.intercept_methods` or `capture_intermediates` is in force. Flax has no public way to ask."""
    capture_filters = linen_module._context.capture_stack
    return bool(linen_module._global_interceptor_stack) or bool(capture_filters and capture_filters[-1])
