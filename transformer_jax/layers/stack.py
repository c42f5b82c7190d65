"""N identical layers, with their parameters stacked along a leading axis."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from transformer_jax.kernels.attention import key_ranges
from transformer_jax.kernels.dropout import Seeds, fold_optional
from transformer_jax.layers.attention import KeyValues
from transformer_jax.layers.block import REMAT_POLICIES, Block
from transformer_jax.layers.kv_cache import KVCache
from transformer_jax.layers.layer_config import LayerConfig
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import Rotation, relative_bias, segment_positions


def unstack(layers: PyTree) -> tuple[PyTree, ...]:
    """One tree per layer. A `Stack` takes its parameters in this form too, which spares a decoding loop the slicing."""
    if isinstance(layers, tuple):
        return layers
    leaves, structure = jax.tree.flatten(layers)
    parts = (jnp.unstack(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    return tuple(jax.tree.unflatten(structure, layer) for layer in zip(*parts, strict=True))


# Under jit, a layer is traced once however deep the stack is.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_layer(config: LayerConfig, record: bool, params: PyTree, x: Array, options: dict[str, Any]) -> Any:
    def layer(params: PyTree, x: Array, options: dict[str, Any]) -> Any:
        mutable = ["intermediates"] if record else []
        block = Block(config, parent=None)
        (x, seen), recorded = block.apply({"params": params}, x, **options, method="with_cache", mutable=mutable)
        return x, (seen, recorded.get("intermediates"))

    if config.remat != "none":
        layer = jax.checkpoint(layer, policy=REMAT_POLICIES[config.remat])
    return layer(params, x, options)


class Stack(nn.Module):
    """An encoder, or with `causal=True` a decoder. `cross=True` adds attention to a memory."""

    config: LayerConfig
    depth: int
    causal: bool = False
    cross: bool = False

    def setup(self) -> None:
        c = self.config
        self.layer_params = self.variable("params", "layers", self._initial_layers).value
        if c.pre_norm:
            self.final_norm = Norm(c.norm, c.norm_epsilon, c.row_kernels)
        if c.positions == "relative":
            self.relative_bias = self.param("relative_bias", nn.initializers.zeros, (c.relative_buckets, c.heads))

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segment_ids: Int[Array, "batch length"] | None = None,
        memory: Float[Array, "batch keys width"] | None = None,
        memory_segment_ids: Int[Array, "batch keys"] | None = None,
        dropout_seeds: Seeds | None = None,
    ) -> tuple[Float[Array, "batch length width"], tuple[KeyValues, ...]]:
        """Whole sequences at once, on the fused path. Also returns each layer's keys and values."""
        (batch, length, _), index = x.shape, jnp.arange(x.shape[1])[None]
        shared = self._position_options(index if segment_ids is None else segment_positions(segment_ids), index, index)
        if memory is not None:
            ids: dict[str, Any] = {"segment_ids": segment_ids, "kv_segment_ids": memory_segment_ids}
            if segment_ids is not None and memory_segment_ids is None:
                ids["kv_segment_ids"] = jnp.ones(memory.shape[:2], jnp.int32)
            shared |= {
                "memory": memory,
                "memory_visibility": {"ranges": key_ranges(batch, length, memory.shape[1], **ids)},
            }
        windows = self.config.layer_windows(self.depth)
        ranges = {
            window: key_ranges(batch, length, length, causal=self.causal, window=window, segment_ids=segment_ids)
            for window in dict.fromkeys(windows)
        }
        if self.config.scan_layers and len(ranges) > 1:  # one traced layer serves every window
            ranges = {window: r._replace(pattern=ranges[None].as_irregular().pattern) for window, r in ranges.items()}
        own = [{"ranges": ranges[w], "dropout_seeds": fold_optional(dropout_seeds, i)} for i, w in enumerate(windows)]
        return self._run(self.config, x, shared, own)

    def start(
        self,
        batch: int,
        beams: int,
        steps: int,
        memory: Float[Array, "batch keys width"] | None = None,
        memory_visible: Bool[Array, "batch keys"] | None = None,
    ) -> KVCache:
        """An empty cache with room for `steps` tokens in each beam."""
        c, slots = self.config, steps * beams
        # On a CPU, older XLA would convert a narrower cache, all of it, at every step.
        converts = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2)
        dtype = jnp.float32 if converts else c.compute_dtype
        empty = jnp.zeros((batch, c.kv_heads or c.heads, slots, c.head_size), dtype)
        cache = KVCache(
            layers=(KeyValues(empty, empty),) * self.depth,
            visible=jnp.zeros((batch, beams, slots), bool),
            slot_positions=jnp.zeros((batch, slots), jnp.int32),
            position=jnp.zeros(batch, jnp.int32),
            next_slot=jnp.int32(0),
        )
        if memory is None:
            return cache
        project: Any = functools.partial(Block(c, parent=None).apply, method="memory_keys_values")
        projected = tuple(project({"params": params}, memory) for params in unstack(self.layer_params))
        return cache._replace(memory=jax.tree.map(lambda x: x.astype(dtype), projected), memory_visible=memory_visible)

    def step(
        self, x: Float[Array, "batch beams width"], cache: KVCache
    ) -> tuple[Float[Array, "batch beams width"], KVCache]:
        """One more token in each beam. The beams of a row are simply its queries. A row with no room left gives NaN."""
        position, full = cache.position[:, None], cache.is_full()
        cache, slot = cache.claim_slots()
        shared = self._position_options(position, position, cache.slot_positions) | {"slot": slot}
        if cache.memory_visible is not None:
            shared["memory_visibility"] = {"mask": cache.memory_visible[:, None, None]}
        own = []
        for i, window in enumerate(self.config.layer_windows(self.depth)):
            mask = cache.visible & (position - cache.slot_positions < window)[:, None] if window else cache.visible
            own.append({"mask": mask[:, None], "cache": cache.layers[i], "memory": cache.memory and cache.memory[i]})
        # The fused kernels take no dense mask, and a few queries would gain nothing from them.
        x, layers = self._run(dataclasses.replace(self.config, attention="xla", scan_layers=False), x, shared, own)
        return jnp.where(full[:, None, None], jnp.nan, x), cache._replace(layers=layers)

    def _run(
        self, config: LayerConfig, x: Array, shared: dict[str, Any], own: list[dict[str, Any]]
    ) -> tuple[Array, Any]:
        """Applies the layers in turn, each with the `shared` options and its `own`."""
        record = self.is_mutable_collection("intermediates")

        def layer(x: Array, inputs: tuple[PyTree, dict[str, Any]]) -> Any:
            return _apply_layer(config, record, inputs[0], x, shared | inputs[1])

        if config.scan_layers and not isinstance(self.layer_params, tuple):
            x, stacked = lax.scan(layer, x, (self.layer_params, jax.tree.map(lambda *parts: jnp.stack(parts), *own)))
            outputs = [jax.tree.map(lambda y, i=i: y[i], stacked) for i in range(self.depth)]
        else:
            outputs = []
            for inputs in zip(unstack(self.layer_params), own, strict=True):
                x, output = layer(x, inputs)
                outputs.append(output)
        seen, recorded = zip(*outputs, strict=True)
        if record:
            self.put_variable("intermediates", "layers", jax.tree.map(lambda *parts: jnp.stack(parts), *recorded))
        return self.final_norm.of_sum(x)[1] if self.config.pre_norm else x, seen

    def _position_options(self, positions: Array, query_index: Array, key_index: Array) -> dict[str, Any]:
        c = self.config
        if c.positions == "rope":
            return {"rotation": Rotation.at(positions, c.head_size, c.rope_base)}
        if c.positions == "relative":
            offsets = key_index[:, None, :] - query_index[:, :, None]
            return {
                "bias": relative_bias(jnp.asarray(self.relative_bias), offsets, c.relative_max_distance, self.causal)
            }
        return {}

    def _initial_layers(self) -> PyTree:
        x = jnp.zeros((1, 1, self.config.width))
        block = Block(dataclasses.replace(self.config, attention="xla"), parent=None)
        keys = jax.random.split(self.make_rng("params"), self.depth)
        return jax.vmap(lambda key: block.init(key, x, x if self.cross else None, method="with_cache")["params"])(keys)
