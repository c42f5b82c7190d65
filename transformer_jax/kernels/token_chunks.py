"""A batch's tokens in chunks, so that only one chunk's logits exist at a time.

Tokens that are not scored need no logits. To skip them with static shapes, each device moves its scored tokens to the
front, and the loop passes over the chunks that hold none:

    scored      . . x | x . . | . x x | . . .
    reordered   x x x | x . . | . . . | . . .      two chunks of the four are computed
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from transformer_jax.parallel import sharding

CPU_CHUNK_LOGITS = 2**21  # a CPU wants a chunk's logits in its cache
ACCELERATOR_CHUNK_LOGITS = 2**28  # an accelerator wants few, large matmuls
FEWEST_CHUNK_TOKENS = 256
FEWEST_CHUNKS_TO_SKIP = 8  # only whole chunks are skipped, so a few large ones would save little
TILE_TOKENS = 128  # the rows of a matrix unit's tile


@dataclasses.dataclass(frozen=True)
class TokenChunks:
    """How a batch's tokens are cut into the shards that devices hold, and each shard into chunks.

    No token leaves its shard. Each shard sums its own results over all of its chunks, so they cross the network once.
    """

    batch: int
    length: int
    batch_shards: int
    length_shards: int
    chunks: int
    # Only where tokens are skipped:
    order: Int[Array, "shards shard_tokens"] | None = None  # each shard's tokens, the scored ones first
    is_needed: Bool[Array, " chunks"] | None = None  # whether any shard has a scored token in a chunk

    @classmethod
    def of(
        cls, batch: int, passes: int, length: int, vocab: int, is_scored: Bool[Array, "batch length"] | None = None
    ) -> Self:
        """With `is_scored`, the other tokens are skipped where they can be."""
        batch_shards, length_shards = sharding.token_shards(batch, length)
        shard_tokens = batch * length // (batch_shards * length_shards)
        count = _chunk_count(passes * shard_tokens, vocab, skips=is_scored is not None)
        chunks = cls(batch, length, batch_shards, length_shards, count)
        return chunks if is_scored is None else chunks._with_scored_first(is_scored)

    def _with_scored_first(self, is_scored: Bool[Array, "batch length"]) -> Self:
        by_shard = self._by_shard(is_scored[:, None, :, None])[:, 0, :, 0]
        chunk_starts = jnp.arange(self.chunks) * -(-self.shard_tokens // self.chunks)
        most_scored = by_shard.sum(axis=1).max()
        return dataclasses.replace(self, order=jnp.argsort(~by_shard), is_needed=chunk_starts < most_scored)

    @property
    def shards(self) -> int:
        return self.batch_shards * self.length_shards

    @property
    def shard_tokens(self) -> int:
        return self.batch * self.length // self.shards

    @property
    def _shard_shape(self) -> tuple[int, int]:
        return self.batch // self.batch_shards, self.length // self.length_shards

    def _by_shard(self, x: Float[Array, "batch passes length n"]) -> Float[Array, "shards passes shard_tokens n"]:
        passes = x.shape[1]
        shard_rows, shard_length = self._shard_shape
        x = x.reshape(self.batch_shards, shard_rows, passes, self.length_shards, shard_length, -1)
        return x.transpose(0, 3, 2, 1, 4, 5).reshape(self.shards, passes, self.shard_tokens, -1)

    def split(self, x: Float[Array, "batch passes length n"]) -> Float[Array, "chunks shards passes tokens n"]:
        """Zeros fill the last chunk."""
        passes = x.shape[1]
        x = self._by_shard(x)
        if self.order is not None:
            x = _reordered(x, self.order)
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -self.shard_tokens % self.chunks), (0, 0)))
        return jnp.moveaxis(x.reshape(self.shards, passes, self.chunks, -1, x.shape[3]), 2, 0)

    def join(self, x: Float[Array, "chunks shards passes tokens n"]) -> Float[Array, "batch passes length n"]:
        """The inverse of `split`."""
        passes = x.shape[2]
        x = jnp.moveaxis(x, 0, 2).reshape(self.shards, passes, -1, x.shape[-1])[:, :, : self.shard_tokens]
        if self.order is not None:
            x = _reordered(x, jnp.argsort(self.order))  # sorting a permutation gives its inverse
        x = x.reshape(self.batch_shards, self.length_shards, passes, *self._shard_shape, -1)
        return x.transpose(0, 3, 2, 1, 4, 5).reshape(self.batch, passes, self.length, -1)

    def split_tokens(self, x: Float[Array, "batch length"]) -> Float[Array, "chunks shards 1 tokens"]:
        """`split` for one number a token, which the passes share."""
        return self.split(x[:, None, :, None])[..., 0]

    def join_tokens(self, x: Float[Array, "chunks shards passes tokens"]) -> Float[Array, "batch length"]:
        """`join` for one number a token and pass, averaged over the passes."""
        return self.join(x[..., None])[..., 0].mean(1)

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: PyTree, inputs: PyTree) -> tuple[Any, Any]:
        """`lax.scan` over the chunks. One that is skipped leaves the carry as it is, and its outputs are zeros."""
        if self.is_needed is None:
            return lax.scan(step, carry, inputs)

        def skip(carry: PyTree, chunk: PyTree) -> tuple[Any, Any]:
            _, outputs = jax.eval_shape(step, carry, chunk)
            return carry, jax.tree.map(jnp.zeros_like, outputs)

        # A loop that ended early could not be differentiated, as an optimizer's line search needs.
        def step_or_skip(carry: PyTree, chunk_inputs: tuple[Array, PyTree]) -> tuple[Any, Any]:
            is_needed, chunk = chunk_inputs
            return lax.cond(is_needed, step, skip, carry, chunk)

        return lax.scan(step_or_skip, carry, (self.is_needed, inputs))


def _reordered(x: Float[Array, "shards passes tokens n"], order: Int[Array, "shards tokens"]) -> Array:
    return jax.vmap(lambda shard, shard_order: shard[:, shard_order])(x, order)


def on_one_cpu() -> bool:
    """Whether to size chunks for a CPU's cache. A mesh of CPU devices stands in for accelerators."""
    return jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def _chunk_count(tokens: int, vocab: int, skips: bool) -> int:
    """For one device's tokens."""
    is_cpu = on_one_cpu()
    chunk_logits = CPU_CHUNK_LOGITS if is_cpu else ACCELERATOR_CHUNK_LOGITS
    wanted = -(-tokens * vocab // chunk_logits)
    if skips:
        wanted = max(wanted, FEWEST_CHUNKS_TO_SKIP)
    count = max(2, min(tokens // FEWEST_CHUNK_TOKENS, wanted))
    if is_cpu:
        return count
    # Chunks that divide the tokens need no padded copy of the features, and fill a matrix unit's tiles.
    return next((n for n in range(count, 2 * count) if tokens % (TILE_TOKENS * n) == 0), count)
