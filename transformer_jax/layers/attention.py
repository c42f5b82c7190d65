"""Multi-head attention."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.kernels.attention import Ranges, attention_weights, dot_product_attention, key_ranges
from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.dense import dense
from transformer_jax.layers.positions import Rotation
from transformer_jax.parallel import sharding


class KeyValues(NamedTuple):
    """Projected keys and values. Heads come first, so that a decoding step reads a cache without transposing it."""

    keys: Float[Array, "batch kv_heads length dim"]
    values: Float[Array, "batch kv_heads length dim"]

    def write(self, new: "KeyValues", slot: Array | int) -> "KeyValues":
        parts = (lax.dynamic_update_slice_in_dim(a, b.astype(a.dtype), slot, 2) for a, b in zip(self, new, strict=True))
        # XLA may otherwise repeat the write for each reader, each time in a copy of the whole cache.
        return KeyValues(*map(lax.optimization_barrier, parts))


def head_size(width: int, heads: int, kv_heads: int | None, head_dim: int | None) -> int:
    if head_dim is None and width % heads:
        raise ValueError(f"{heads} heads do not divide a width of {width}: change one, or give head_dim")
    if heads % (kv_heads or heads):
        raise ValueError(f"{kv_heads} kv_heads do not divide {heads} heads")
    return head_dim or width // heads


def _weights(
    q: Array,
    k: Array,
    scale: float | None,
    ranges: Ranges | None = None,
    mask: Any = None,
    bias: Any = None,
    soft_cap: float | None = None,
    **options: Any,
) -> Array:
    ranges = ranges or key_ranges(len(q), q.shape[1], k.shape[1], **options)
    return attention_weights(q, k, ranges, scale=scale, soft_cap=soft_cap, mask=mask, bias=bias)


class MultiHeadAttention(nn.Module):
    """Section 3.2.2: `[batch, length, width]` -> the same shape.

    It attends to `memory`, `[batch, keys, any width]`, or else to `x` itself. Further keywords (`causal`, `window`,
    `segment_ids`, `ranges`, `mask`, `bias`, ...) go to `dot_product_attention`. Fewer `kv_heads` than `heads` gives
    grouped queries. With `mutable="intermediates"` it also returns its weights, `[batch, heads, queries, keys]`.
    """

    width: int = 512
    heads: int = 8
    kv_heads: int | None = None
    head_dim: int | None = None
    scale: float | None = None
    use_bias: bool = True
    zero_output: bool = False
    dropout_rate: float = 0.0
    dtype: DTypeLike = jnp.float32
    implementation: str = "auto"

    def setup(self) -> None:
        self.dim = head_size(self.width, self.heads, self.kv_heads, self.head_dim)
        self.query = dense(self.heads * self.dim, self.use_bias, self.dtype)
        self.key = dense((self.kv_heads or self.heads) * self.dim, self.use_bias, self.dtype)
        self.value = dense((self.kv_heads or self.heads) * self.dim, self.use_bias, self.dtype)
        self.out = dense(self.width, self.use_bias, self.dtype, self.zero_output)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        memory: Float[Array, "batch keys _"] | KeyValues | None = None,
        *,
        rotation: Rotation | None = None,
        dropout_seeds: Seeds | None = None,
        **visibility: Any,
    ) -> Float[Array, "batch length width"]:
        if not isinstance(memory, KeyValues):
            memory = self.keys_values(x, rotation) if memory is None else self.keys_values(memory)
        q = self._heads(self.query(x), rotation)
        k, v = (part.swapaxes(1, 2) for part in memory)
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "weights", _weights(q, k, self.scale, **visibility))
        y = dot_product_attention(
            q,
            k,
            v,
            scale=self.scale,
            dropout_rate=0.0 if dropout_seeds is None else self.dropout_rate,
            dropout_seeds=dropout_seeds,
            implementation=self.implementation,
            **visibility,
        )
        return self.out(sharding.constrain(y, sharding.QUERIES).reshape(*x.shape[:2], -1))

    def keys_values(self, x: Float[Array, "batch length _"], rotation: Rotation | None = None) -> KeyValues:
        """The projections of `x` that can be kept from one decoding step to the next."""
        return KeyValues(self._heads(self.key(x), rotation).swapaxes(1, 2), self._heads(self.value(x)).swapaxes(1, 2))

    def _heads(self, x: Array, rotation: Rotation | None = None) -> Array:
        x = sharding.constrain(x.reshape(*x.shape[:2], -1, self.dim), sharding.QUERIES)
        return x if rotation is None else rotation(x)
