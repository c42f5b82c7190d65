"""The encoder and decoder stacks (section 3.1): N layers of one shape."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from transformer_jax.kernels import xla_hints
from transformer_jax.kernels.attention import Ranges, key_ranges
from transformer_jax.kernels.devices import target
from transformer_jax.kernels.dropout import Seeds, fold_optional
from transformer_jax.kernels.int8 import is_int8
from transformer_jax.layers import layer_runner
from transformer_jax.layers.attention import Hidden
from transformer_jax.layers.block import Block
from transformer_jax.layers.hashable import hashable
from transformer_jax.layers.kv_cache import KeyValues, KVCache, LayerCache, Ring
from transformer_jax.layers.layer_config import LayerConfig
from transformer_jax.layers.layer_inputs import LayerInputs, LayerOutputs
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.positions import relative_bias, segment_positions
from transformer_jax.layers.rotary import Rope, Rotation
from transformer_jax.layers.sublayers import ModuleClass
from transformer_jax.layers.visibility import Visibility
from transformer_jax.parallel.sharding import split_like

SegmentIds = Int[Array, "batch length"]
Memory = Float[Array, "batch keys width"]


class Stack(nn.Module):
    """An encoder, or with `causal=True` a decoder: `[batch, length, width]` -> the same shape.

    In effect it is `for params in layers: x = block(x, inputs)`, and that loop is `LayerRunner.run_all`.
    The layers' parameters are stacked along a leading axis, under "layers", and so is whatever the layers sow.
    Masks and positions are made once, for all of them.
    """

    config: LayerConfig
    depth: int
    causal: bool = False
    cross: bool = False  # whether each layer also attends to a memory
    block: ModuleClass = Block

    def setup(self) -> None:
        config = self.config
        self.specs = config.layer_specs(self.depth)
        self.runner = _runner(self.block, config)
        # The same layers on XLA's attention: a decoding step has a dense mask, and too few queries for a fused kernel.
        self.xla_runner = _runner(self.block, dataclasses.replace(config, attention="xla", scan_layers=False))
        self.layer_params = self.variable("params", "layers", self._initial_layers).value
        if config.pre_norm:
            self.final_norm = Norm(config.norm, config.norm_epsilon, config.row_kernels)
        if config.positions == "relative":
            shape = config.relative_buckets, config.heads
            self.relative_bias = self.param("relative_bias", nn.initializers.zeros, shape)

    def __call__(
        self,
        x: Hidden,
        segment_ids: SegmentIds | None = None,
        memory: Memory | None = None,
        memory_segment_ids: Int[Array, "batch keys"] | None = None,
        dropout_seeds: Seeds | None = None,
    ) -> Hidden:
        """Runs whole sequences at once, on the fused attention."""
        layers = self._sequence_inputs(x, segment_ids)
        if memory is not None:
            visibility: Visibility = {"ranges": _memory_ranges(x, segment_ids, memory, memory_segment_ids)}
            layers = [inputs._replace(memory=memory, memory_visibility=visibility) for inputs in layers]
        layers = [inputs._replace(dropout_seeds=fold_optional(dropout_seeds, i)) for i, inputs in enumerate(layers)]
        return self._final(self._run(self.runner, x, layers))

    def prefill(self, x: Hidden, lengths: Int[Array, " batch"], steps: int) -> tuple[Hidden, KVCache]:
        """Runs prompts that are padded at the end. Also returns their KV cache, with room for `steps` more tokens."""
        batch, length, _ = x.shape
        positions = jnp.broadcast_to(jnp.arange(length + steps), (batch, length + steps))
        visible = positions < lengths[:, None]
        layers = self._sequence_inputs(x, visible[:, :length].astype(jnp.int32))
        outputs = self._run(self.runner, x, [inputs._replace(cache=LayerCache()) for inputs in layers])

        ring = Ring(visible[:, None], positions, next_slot=jnp.int32(length))
        window_ring, places = ring.newest(self._kept_tokens(ring.slots))
        dtype = xla_hints.kv_cache_dtype(self.config.compute_dtype)
        stored = []
        for spec, prompt in zip(self.specs, _keys_values(outputs), strict=True):
            whole = _empty_like(prompt.as_type(dtype), ring.slots).write(prompt, 0)
            stored.append(whole.take(places) if spec.window and window_ring.slots < ring.slots else whole)
        return self._final(outputs), KVCache(tuple(stored), ring, _if_smaller(window_ring, ring), lengths)

    def extend(self, x: Hidden, lengths: Int[Array, " batch"], cache: KVCache, slots: int) -> tuple[Hidden, KVCache]:
        """`prefill` for tokens that follow those in a cache of one beam. The new cache has `slots` slots.

        A row whose tokens do not all fit there gives NaN, as in `step`.
        """
        index = jnp.arange(x.shape[1])
        is_token = index < lengths[:, None]
        positions = cache.position[:, None] + index
        rings = [cache.ring_of(layer).appended(is_token, positions) for layer in cache.layers]
        caches = [LayerCache(layer) for layer in cache.layers]
        outputs = self._run(self.xla_runner, x, self._cached_inputs(positions, is_token, rings, caches))

        ring, _ = cache.ring.appended(is_token, positions).newest(slots)
        window_ring = None
        stored = []
        for spec, attended, layer in zip(self.specs, rings, _keys_values(outputs), strict=True):
            kept, places = attended.newest(self._kept_tokens(slots) if spec.window else slots)
            window_ring = window_ring or _if_smaller(kept, ring)
            stored.append(layer.take(places).as_type(cache.layers[0].keys.dtype))
        position = cache.position + lengths
        x = jnp.where((position > slots)[:, None, None], jnp.nan, self._final(outputs))
        return x, KVCache(tuple(stored), ring, window_ring, position)

    def start(self, memory: Memory, memory_visible: Bool[Array, "batch keys"], beams: int, steps: int) -> KVCache:
        """The KV cache of a decoder that has seen only its memory, with room for `steps` tokens in each beam."""
        projected: Any = tuple(
            self.runner.block.apply({"params": params}, memory, method="memory_keys_values")
            for params in layer_runner.unstack(self.layer_params)
        )
        projected = tuple(layer.as_type(self._translator_cache_dtype()) for layer in projected)
        batch = len(memory)
        ring = Ring.empty(batch, beams, steps)
        window_ring = Ring.empty(batch, beams, self._kept_tokens(steps))
        empty = _empty_like(projected[0], ring.slots)
        empty_window = _empty_like(projected[0], window_ring.slots)
        return KVCache(
            layers=tuple(empty_window if spec.window else empty for spec in self.specs),
            ring=ring,
            window_ring=_if_smaller(window_ring, ring),
            position=jnp.zeros(batch, jnp.int32),
            memory=projected,
            memory_visible=memory_visible,
        )

    def step(
        self, x: Float[Array, "batch beams width"], cache: KVCache
    ) -> tuple[Float[Array, "batch beams width"], KVCache]:
        """Runs one more token in each beam. A row's beams lie along the query axis. A full row gives NaN."""
        claimed = cache.claim_slots()
        rings = [claimed.ring_of(layer) for layer in cache.layers]
        caches = [LayerCache(layer, cache.ring_of(layer).next_slot) for layer in cache.layers]
        layers = self._cached_inputs(cache.position[:, None], jnp.ones(x.shape[:2], bool), rings, caches)
        if cache.memory is not None and cache.memory_visible is not None:
            visibility: Visibility = {"mask": cache.memory_visible[:, None, None]}
            pairs = zip(layers, cache.memory, strict=True)
            layers = [inputs._replace(memory=memory, memory_visibility=visibility) for inputs, memory in pairs]

        outputs = self._run(self.xla_runner, x, layers)
        x = jnp.where(cache.ring.is_full()[:, None, None], jnp.nan, self._final(outputs))
        return x, claimed._replace(layers=_keys_values(outputs))

    @nn.nowrap
    def _run(self, runner: layer_runner.LayerRunner, x: Hidden, layers: Sequence[LayerInputs]) -> list[LayerOutputs]:
        runner = dataclasses.replace(runner, records_intermediates=self.is_mutable_collection("intermediates"))
        outputs = runner.run_all(self.layer_params, x, layers, [self._layer_rngs() for _ in layers], self.path)
        if runner.records_intermediates:
            self.sow("intermediates", "hidden_states", jnp.stack([layer.x for layer in outputs]))
        for collection in filter(self.is_mutable_collection, outputs[0].sown):
            sown = layer_runner.stack([layer.sown[collection] for layer in outputs])
            self.sow(collection, "layers", sown, reduce_fn=_appended, init_fn=dict)
        return outputs

    @nn.nowrap
    def _final(self, outputs: Sequence[LayerOutputs]) -> Hidden:
        """The stack's output. Under Pre-LN, the last layer's still needs a norm."""
        if not self.config.pre_norm:
            return outputs[-1].x
        _, normalized = self.final_norm.add_and_normalize(outputs[-1].x)
        return normalized

    @nn.nowrap
    def _sequence_inputs(self, x: Hidden, segment_ids: SegmentIds | None) -> list[LayerInputs]:
        """Each layer's mask and positions for whole sequences."""
        batch, length, _ = x.shape
        index = jnp.arange(length)[None]
        positions = index if segment_ids is None else segment_positions(segment_ids)
        rotations = self._rotations(positions)
        bias = self._position_bias(index, index)

        ranges = {
            window: key_ranges(batch, length, length, causal=self.causal, window=window, segment_ids=segment_ids)
            for window in dict.fromkeys(spec.window for spec in self.specs)
        }
        if self.config.scan_layers and len(ranges) > 1:
            # `lax.scan` needs the same static pattern in every layer, so all are marked irregular.
            pattern = ranges[None].as_irregular().pattern
            ranges = {window: each._replace(pattern=pattern) for window, each in ranges.items()}
        if segment_ids is None:
            segment_ids = jnp.ones((batch, length), jnp.int32)
        return [
            LayerInputs(
                visibility={"ranges": ranges[spec.window], **bias},
                segment_ids=segment_ids,
                positions=positions,
                key_positions=positions,
                layer=layer,
                rotation=rotations[spec.rope],
            )
            for layer, spec in enumerate(self.specs)
        ]

    @nn.nowrap
    def _cached_inputs(
        self, positions: Array, is_token: Array, rings: Sequence[Ring], caches: Sequence[LayerCache]
    ) -> list[LayerInputs]:
        """Each layer's mask and positions for queries at `positions`, which attend to the slots of its ring."""
        rotations = self._rotations(positions)
        segment_ids = is_token.astype(jnp.int32)
        visibility: dict[int | None, Visibility] = {}  # by window
        layers: list[LayerInputs] = []
        for spec, ring, cache in zip(self.specs, rings, caches, strict=True):
            if spec.window not in visibility:
                mask = ring.visible
                distances = positions[:, :, None] - ring.positions[:, None, :]
                if positions.shape[1] > 1:  # among several new tokens, the later ones are hidden
                    mask &= distances >= 0
                if spec.window:
                    mask &= distances < spec.window
                visibility[spec.window] = {"mask": mask[:, None], **self._position_bias(positions, ring.positions)}
            inputs = LayerInputs(
                visibility=visibility[spec.window],
                segment_ids=segment_ids,
                positions=positions,
                key_positions=ring.positions,
                layer=len(layers),
                rotation=rotations[spec.rope],
                cache=cache,
            )
            layers.append(inputs)
        return layers

    @nn.nowrap
    def _rotations(self, positions: Int[Array, "#batch length"]) -> dict[Rope | None, Rotation | None]:
        ropes = dict.fromkeys(spec.rope for spec in self.specs)
        return {rope: None if rope is None else rope.at(positions) for rope in ropes}

    @nn.nowrap
    def _kept_tokens(self, tokens: int) -> int:
        """How many of a beam's tokens the windowed layers keep in their cache."""
        return min([tokens, *(spec.window for spec in self.specs if spec.window)])

    @nn.nowrap
    def _position_bias(self, query_positions: Array, key_positions: Array) -> Visibility:
        if self.config.positions != "relative":
            return {}
        table = jnp.asarray(self.relative_bias)
        max_distance = self.config.relative_max_distance
        return {"bias": relative_bias(table, query_positions, key_positions, max_distance, self.causal)}

    @nn.nowrap
    def _translator_cache_dtype(self) -> DTypeLike:
        """The type of a translator's KV cache: int8 if its weights are, on a CPU."""
        # A user's block may have its own `attend`, which an int8 cache would bypass.
        has_int8 = any(map(is_int8, jax.tree.leaves(self.layer_params, is_leaf=is_int8)))
        if has_int8 and self.block is Block and target().device_kind == "cpu":
            return jnp.int8
        return xla_hints.kv_cache_dtype(self.config.compute_dtype)

    @nn.nowrap
    def _layer_rngs(self) -> dict[str, Array]:
        """A key of each of the caller's streams, for a block of the user's own. Ours takes seeds instead."""
        assert self.scope
        return {} if self.block is Block else {name: self.make_rng(name) for name in self.scope.rngs}

    @nn.nowrap
    def _initial_layers(self) -> PyTree:
        block = self.xla_runner.block
        x = jnp.zeros((1, 1, self.config.width), self.config.compute_dtype)
        one = jnp.ones((1, 1), jnp.int32)
        visibility: Visibility = {"ranges": key_ranges(1, 1, 1)}
        rotation = self._rotations(one)[self.specs[0].rope]
        inputs = LayerInputs(visibility, segment_ids=one, positions=one, key_positions=one, rotation=rotation)
        if self.cross:
            inputs = inputs._replace(memory=x, memory_visibility=visibility)

        def one_layer(key: Array) -> PyTree:
            return nn.meta.unbox(block.init(key, x, inputs=inputs, mutable="params")["params"])

        return jax.vmap(one_layer)(jax.random.split(self.make_rng("params"), self.depth))


def _runner(block: ModuleClass, config: LayerConfig) -> layer_runner.LayerRunner:
    if isinstance(block, nn.Module):
        raise TypeError(
            f"a model takes the class {type(block).__name__} as its block, not an instance of it. "
            "To set a block's fields, give functools.partial(Block, attention=...)"
        )
    return layer_runner.LayerRunner(hashable(block(config)), config.remat, bool(config.scan_layers))


def _empty_like(keys_values: KeyValues, slots: int) -> KeyValues:
    """Zeros for `slots` tokens, with the rows, heads and type of `keys_values`."""
    return jax.tree.map(lambda x: split_like(jnp.zeros((*x.shape[:2], slots, x.shape[3]), x.dtype), x), keys_values)


def _memory_ranges(
    x: Hidden, segment_ids: SegmentIds | None, memory: Memory, memory_segment_ids: SegmentIds | None
) -> Ranges:
    """The mask of the cross-attention: each target sees its own source."""
    if segment_ids is not None and memory_segment_ids is None:
        memory_segment_ids = jnp.ones(memory.shape[:2], jnp.int32)
    batch, length, _ = x.shape
    return key_ranges(batch, length, memory.shape[1], segment_ids=segment_ids, kv_segment_ids=memory_segment_ids)


def _if_smaller(window_ring: Ring, ring: Ring) -> Ring | None:
    return window_ring if window_ring.slots < ring.slots else None


def _keys_values(outputs: Sequence[LayerOutputs]) -> tuple[KeyValues, ...]:
    return tuple(layer.keys_values for layer in outputs if layer.keys_values is not None)


def _appended(earlier: dict[str, Any], sown: dict[str, Any]) -> dict[str, Any]:
    """What the layers have sown in all calls so far. As in Flax's `sow`, each call adds an entry to a tuple."""
    merged = traverse_util.flatten_dict(earlier)
    for path, values in traverse_util.flatten_dict(sown).items():
        merged[path] = merged[path] + values if path in merged else values
    return traverse_util.unflatten_dict(merged)
