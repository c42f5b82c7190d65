"""Which keys each query sees: the keywords that say so, and their plain forms for attention of a user's own."""

from typing import Any, TypedDict, Unpack

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer_jax.kernels import attention
from transformer_jax.kernels.attention import Ranges, key_ranges

Queries = Float[Array, "batch queries heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]


class Visibility(TypedDict, total=False):
    """The keywords of `dot_product_attention` that mask or change the scores. It describes each of them.

    Our models give a layer `ranges`, or while decoding a `mask`, and with relative positions also a `bias`.
    """

    causal: bool
    window: int | None
    segment_ids: Int[ArrayLike, "batch queries"] | None
    kv_segment_ids: Int[ArrayLike, "batch keys"] | None
    prefix_lengths: Int[ArrayLike, "..."] | None
    ranges: Ranges | None
    mask: Bool[Array, "#batch #heads #queries #keys"] | None
    bias: Float[Array, "#batch #heads #queries #keys"] | None
    soft_cap: float | None


def attention_weights(
    queries: Queries, keys: Keys, *, scale: float | None = None, **visibility: Unpack[Visibility]
) -> Float[Array, "batch heads queries keys"]:
    """The float32 weights that `dot_product_attention` gives the values, `[batch, heads, queries, keys]`.

    It takes the same arguments. A query that sees no key, such as padding, has only zeros.
    """
    keywords: dict[str, Any] = dict(visibility)
    on_scores = {name: keywords.pop(name, None) for name in ("mask", "bias", "soft_cap")}
    return attention.attention_weights(queries, keys, _ranges(queries, keys, **keywords), scale=scale, **on_scores)


def attention_mask(
    queries: Queries, keys: Keys, *, mask: Bool[Array, "#batch #heads #queries #keys"] | None = None, **keywords: Any
) -> Bool[Array, "#batch #heads queries keys"]:
    """The mask that `dot_product_attention`'s keywords describe, `[batch, 1, queries, keys]`. True is visible.

    It reads only the batch and the length of `queries` and `keys`. A row of padding is all false. A `bias` is no part
    of a mask, so it is refused: add it to your scores.
    """
    visible = _ranges(queries, keys, **keywords).keys.covers(jnp.arange(keys.shape[1]))[:, None]
    return visible if mask is None else visible & mask


def _ranges(queries: Queries, keys: Keys, ranges: Ranges | None = None, **keywords: Any) -> Ranges:
    if ranges is None:
        return key_ranges(len(queries), queries.shape[1], keys.shape[1], **keywords)
    if given := [name for name, value in keywords.items() if value is not None and value is not False]:
        raise ValueError(f"`ranges` is a whole mask, so it cannot go with `{given[0]}`")
    return ranges
