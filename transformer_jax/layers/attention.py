"""Multi-head attention, section 3.2.2 of the paper:

MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O,  where head_i = Attention(Q W_Qi, K W_Ki, V W_Vi)

Attention itself, equation 1, is in kernels/attention/dense.py.
"""

from typing import Unpack

import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.kernels import xla_hints
from transformer_jax.kernels.attention import dot_product_attention
from transformer_jax.kernels.attention.int8 import attend_to_int8
from transformer_jax.kernels.dropout import Seeds
from transformer_jax.layers.dense import dense
from transformer_jax.layers.dropout import seeds_for_call
from transformer_jax.layers.kv_cache import KV_COLLECTION, KeyValues, LayerCache
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.rotary import Rotation
from transformer_jax.layers.visibility import Visibility, attention_weights
from transformer_jax.parallel import sharding

Hidden = Float[Array, "batch length width"]
Heads = Float[Array, "batch length heads head_dim"]


class MultiHeadAttention(nn.Module):
    """Multi-head attention: `[batch, length, width]` -> the same shape.

    A subclass can change a step by overriding `project_queries`, `project_keys`, `project_values` or `attend`.
    With `mutable="intermediates"`, `apply` also returns the attention `weights`, `[batch, heads, queries, keys]`.

    Attributes:
        width: The output's size: the paper's d_model.
        heads: The number of query heads.
        kv_heads: The number of key and value heads. Fewer than `heads` gives grouped-query attention.
        head_dim: The size of a head. The default is `width / heads`.
        scale: The factor on the scores. The default is 1 / sqrt(head_dim).
        use_bias: Whether the projections have biases.
        zero_output: Starts the output projection at zero.
        dropout_rate: The share of the attention weights that dropout zeroes.
        dtype: The matmuls' precision. The parameters are float32.
        implementation: As in `dot_product_attention`.
        qkv_bias: Gives the query, key and value projections biases even without `use_bias`.
        qk_norm: Applies RMSNorm, with `norm_epsilon`, to each head's queries and keys.
        soft_cap: Bounds the scores, as in `dot_product_attention`.
        deterministic: True turns dropout off and False on, unless the call says otherwise.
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
    qkv_bias: bool = False
    qk_norm: bool = False
    norm_epsilon: float = 1e-6
    soft_cap: float | None = None
    deterministic: bool | None = None

    def setup(self) -> None:
        self.head_size = head_size(self.width, self.heads, self.kv_heads, self.head_dim)
        kv_heads = self.kv_heads or self.heads
        has_bias = self.use_bias or self.qkv_bias
        self.query = dense(self.heads * self.head_size, has_bias, self.dtype)
        self.key = dense(kv_heads * self.head_size, has_bias, self.dtype)
        self.value = dense(kv_heads * self.head_size, has_bias, self.dtype)
        self.out = dense(self.width, self.use_bias, self.dtype, self.zero_output)
        if self.qk_norm:
            self.query_norm = Norm("rms", self.norm_epsilon)
            self.key_norm = Norm("rms", self.norm_epsilon)

    def __call__(
        self,
        x: Hidden,
        memory: Float[Array, "batch keys _"] | KeyValues | None = None,
        *,
        rotation: Rotation | None = None,
        cache: LayerCache | None = None,
        dropout_seeds: Seeds | None = None,
        deterministic: bool | None = None,
        **visibility: Unpack[Visibility],
    ) -> Hidden:
        """Attends from `x` to `memory`, or else to `x` itself.

        Args:
            x: `[batch, length, width]`, from which the queries are made.
            memory: `[batch, keys, any width]`, or its `keys_values`.
            rotation: Rotary positions for the queries, and for the keys if they come from `x`.
            cache: While a model decodes, the keys and values of the earlier tokens.
            dropout_seeds: One for each row, which switch dropout on.
            deterministic: False switches dropout on, from Flax's "dropout" stream. True switches it off.
            **visibility: `causal`, `window`, `segment_ids`, `ranges`, `mask`, `bias` and the other keywords of
                `dot_product_attention` that say which keys a query sees.
        """
        if memory is None:
            keys_values = self.keys_values(xla_hints.with_own_gradient(x), rotation)  # the same x
        elif isinstance(memory, KeyValues):
            keys_values = memory
        else:
            keys_values = self.keys_values(memory)
        if cache is not None:
            keys_values = cache.extended(keys_values)
            self.sow(KV_COLLECTION, "keys_values", keys_values)

        queries = self.project_queries(x)
        if rotation is not None:
            queries = rotation(queries)
        seeds = seeds_for_call(self, len(x), dropout_seeds, deterministic) if self.dropout_rate else None
        if self.soft_cap:
            visibility.setdefault("soft_cap", self.soft_cap)
        if keys_values.is_int8:
            heads = self._attend_to_int8(queries, keys_values, visibility)
        else:  # `KeyValues` has the heads first, for the cache
            keys = keys_values.keys.swapaxes(1, 2)
            values = keys_values.values.swapaxes(1, 2)
            heads = self.attend(queries, keys, values, seeds, **visibility)

        # Concat(head_1, ..., head_h) W_O
        concatenated = sharding.constrain(heads, sharding.QUERIES).reshape(*x.shape[:2], -1)
        return self.out(concatenated)

    def project_queries(self, x: Hidden) -> Heads:
        """`[batch, length, heads, head_dim]`, before any rotation."""
        queries = self._split_heads(self.query(x))
        return self.query_norm(queries) if self.qk_norm else queries

    def project_keys(self, x: Hidden) -> Heads:
        """`[batch, length, kv_heads, head_dim]`, before any rotation."""
        keys = self._split_heads(self.key(x))
        return self.key_norm(keys) if self.qk_norm else keys

    def project_values(self, x: Hidden) -> Heads:
        """`[batch, length, kv_heads, head_dim]`."""
        return self._split_heads(self.value(x))

    def keys_values(self, x: Hidden, rotation: Rotation | None = None) -> KeyValues:
        """The projections of `x` that can be kept from one decoding step to the next."""
        keys = self.project_keys(x)
        if rotation is not None:
            keys = rotation(keys)
        return KeyValues(keys.swapaxes(1, 2), self.project_values(x).swapaxes(1, 2))

    def attend(
        self, queries: Heads, keys: Heads, values: Heads, dropout_seeds: Seeds | None, **visibility: Unpack[Visibility]
    ) -> Heads:
        """Scaled dot-product attention, for all heads at once."""
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "weights", attention_weights(queries, keys, scale=self.scale, **visibility))
        return dot_product_attention(
            queries,
            keys,
            values,
            scale=self.scale,
            dropout_rate=0.0 if dropout_seeds is None else self.dropout_rate,
            dropout_seeds=dropout_seeds,
            implementation=self.implementation,
            **visibility,
        )

    @nn.nowrap
    def _attend_to_int8(self, queries: Heads, cached: KeyValues, visibility: Visibility) -> Heads:
        """`attend` over an int8 cache. Only a decoding step has one, so its visibility is a mask and a bias."""
        assert cached.key_scales is not None and cached.value_scales is not None
        return attend_to_int8(
            queries,
            cached.keys,
            cached.values,
            cached.key_scales,
            cached.value_scales,
            mask=visibility.get("mask"),
            bias=visibility.get("bias"),
            scale=self.scale,
            soft_cap=self.soft_cap,
        )

    @nn.nowrap
    def _split_heads(self, x: Hidden) -> Heads:
        return sharding.constrain(x.reshape(*x.shape[:2], -1, self.head_size), sharding.QUERIES)


def head_size(width: int, heads: int, kv_heads: int | None, head_dim: int | None) -> int:
    """The size of a head. Raises a ValueError if the numbers do not fit together."""
    if head_dim is None and width % heads:
        raise ValueError(f"{heads} heads do not divide a width of {width}: change one, or give head_dim")
    if heads % (kv_heads or heads):
        raise ValueError(f"{kv_heads} kv_heads do not divide {heads} heads")
    return head_dim or width // heads
