"""A module with its weights on the devices, ready to compute."""

import functools

import jax
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh
from jaxtyping import PyTree

from transformer_jax.engine import Engine, ModelSizes
from transformer_jax.engine.cache_check import checked_runner
from transformer_jax.engine.conversation import ConversationEngine
from transformer_jax.engine.planning import bucket
from transformer_jax.engine.prefix_cache import PrefixCache
from transformer_jax.engine.runners import KVCacheRunner, Runner, UncachedRunner
from transformer_jax.engine.strategies import SamplingStrategy, Strategy
from transformer_jax.inference import weights
from transformer_jax.inference.int8 import int8_on_mesh
from transformer_jax.layers.attention import MultiHeadAttention
from transformer_jax.layers.block import Block
from transformer_jax.layers.sublayers import build_attention
from transformer_jax.models import ModelConfig, Transformer, is_builtin


class DeviceModel:
    """A module, a copy of its `params` on a mesh, and the engines that decode with them.

    No edit of an array in place could reach the copy, so the arrays become read-only. `is_copy_of` sees all others.
    Only our own models, unchanged, have their weights rearranged and their cache taken on trust.
    """

    def __init__(self, module: nn.Module, params: PyTree, config: ModelConfig, mesh: Mesh, int8: bool = False) -> None:
        self.module = module
        self.mesh = mesh
        self._config = config
        self._is_int8 = int8
        self._runners: dict[tuple[int | None, int], Runner] = {}  # by start token and length
        self._prefix_cache = PrefixCache()
        self._arrays, self._structure = jax.tree.flatten(params)

        # The module's config is the one that counts, since a factory may have changed the one that it was given.
        self._builtin_config = module.config if isinstance(module, Transformer) and is_builtin(module) else None
        if int8:
            self.variables = int8_on_mesh(module, params, config, mesh)
        elif self._builtin_config:
            self.variables = weights.cast_on_mesh(params, self._builtin_config.compute_dtype, mesh)
        else:
            self.variables = weights.on_mesh(params, mesh)
        for array in self._arrays:
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    def is_copy_of(self, module: nn.Module, params: PyTree, mesh: Mesh) -> bool:
        arrays, structure = jax.tree.flatten(params)
        if module is not self.module or (mesh, structure) != (self.mesh, self._structure):
            return False
        return all(new is old for new, old in zip(arrays, self._arrays, strict=True))

    @functools.cached_property
    def decoding_variables(self) -> PyTree:
        if self._is_int8 or not self._builtin_config:  # one int8 table serves the lookups and the logits
            return self.variables
        return weights.with_output_matrix(self.variables, self._builtin_config.tie_embeddings, self.mesh)

    def new_engine(self, strategy: Strategy, start_token: int | None, length: int) -> Engine:
        """An engine with no requests. They are sources if there is a `start_token`, and prompts otherwise.

        `length` is the most tokens that the decoder will hold. The cache of a user's module is checked up to there.
        """
        with jax.set_mesh(self.mesh):
            return Engine(self.runner(start_token, length), self.decoding_variables, strategy, self.sizes, self.mesh)

    def runner(self, start_token: int | None, length: int) -> Runner:
        """How the engine runs the module. The arguments are those of `new_engine`."""
        key = start_token, bucket(length, self._config.max_length)
        if key not in self._runners:
            self._runners[key] = self._fastest_runner(*key)
        return self._runners[key]

    def new_conversation_engine(self, strategy: SamplingStrategy, length: int) -> Engine:
        """An engine for prompts that goes on from the KV cache of the last such engine, if the module is ours."""
        if not self._builtin_config:
            return self.new_engine(strategy, None, length)
        runner = KVCacheRunner(self.module, self._config.max_length)
        with jax.set_mesh(self.mesh):
            variables = self.decoding_variables
        return ConversationEngine(runner, variables, strategy, self.sizes, self.mesh, self._prefix_cache)

    @property
    def sizes(self) -> ModelSizes:
        config = self._config
        return ModelSizes(
            layers=max(config.decoder_layers, 1),
            width=config.width,
            ff_width=config.ff_width,
            kv_width=(config.kv_heads or config.heads) * config.head_size,
            vocab_size=config.vocab_size,
            is_int8=self._is_int8,
        )

    def _fastest_runner(self, start_token: int | None, length: int) -> Runner:
        config = self._config
        if self._builtin_config:
            return KVCacheRunner(self.module, config.max_length, start_token)
        uncached = UncachedRunner(self.module, config.max_length, start_token)
        expects_cache = not _has_attention_from_scratch(self.module)
        precision = "bfloat16" if self._is_int8 else config.compute_dtype  # both round to 8 bits
        return checked_runner(uncached, self.variables, config.vocab_size, precision, length, expects_cache)


def _has_attention_from_scratch(module: nn.Module) -> bool:
    """Whether a module is one of our models, with attention that does not derive from ours."""
    if not isinstance(module, Transformer):
        return False
    block = module.block(module.config)
    if not isinstance(block, Block) or block.attention is None:
        return False
    return not isinstance(build_attention(block.attention, block.config, "attention"), MultiHeadAttention)
