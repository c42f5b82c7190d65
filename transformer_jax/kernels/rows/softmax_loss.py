"""Each token's cross-entropy and its gradient. A program reads one token's logits once, into shared memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from transformer_jax.kernels.mosaic import LOG2E, divide
from transformer_jax.kernels.rows import VOCABULARY_MULTIPLE as TILE_SIZE
from transformer_jax.kernels.rows import VOCABULARY_TILE as TILE
from transformer_jax.kernels.rows.vectors import Ref, filled, indices, launch, read

LOWEST = -1e30

HidePadding = Callable[[Array, float], Array]  # puts a value in the columns that pad the vocabulary


@functools.partial(jax.jit, static_argnames=("vocab", "smoothing"))
def losses_and_gradient(
    logits: Float[Array, "*tokens padded"],
    labels: Int[Array, " *tokens"],
    weights: Float[Array, " *tokens"],
    *,
    vocab: int,
    smoothing: float,
) -> tuple[Float[Array, " *tokens"], Float[Array, " *tokens"], Float[Array, "*tokens padded"]]:
    """The smoothed and the plain loss, and the weighted gradient of the first. The last tile ends in padding."""
    tiles = logits.shape[-1] // TILE_SIZE
    whole_tiles = vocab // TILE_SIZE

    def softmax_loss(token: Array, inputs: tuple[Ref, ...], outputs: tuple[Ref, ...], row: Ref, arrived: Ref) -> None:
        logits_ref, labels_ref, weights_ref = inputs
        loss_ref, log_loss_ref, gradient_ref = outputs
        for tile in range(tiles):
            plgpu.copy_gmem_to_smem(logits_ref.at[token, tile], row.at[tile], arrived)
        label = labels_ref[token]
        weight = weights_ref[token]
        column = indices(TILE, 0) * TILE[1] + indices(TILE, 1)
        plgpu.barrier_wait(arrived)

        def hide_padding(x: Array, value: float) -> Array:
            return jnp.where(column < vocab % TILE_SIZE, x, value)

        def no_padding(x: Array, _: float) -> Array:
            return x

        def for_each_tile(step: Callable[[Any, Array, Any, HidePadding], Any], carry: Any) -> Any:
            """Runs `carry = step(carry, logits, tile, hide)` for each tile. Only the last one can hold padding."""
            if whole_tiles:
                carry = lax.fori_loop(0, whole_tiles, lambda i, c: step(c, read(row.at[i]), i, no_padding), carry)
            if whole_tiles < tiles:
                carry = step(carry, read(row.at[whole_tiles]), whole_tiles, hide_padding)
            return carry

        def add_max_and_sum(carry: tuple, tile_logits: Array, _: Any, hide: HidePadding) -> tuple[Array, Array]:
            maxima, sums = carry
            return jnp.maximum(maxima, hide(tile_logits, LOWEST)), sums + hide(tile_logits, 0.0)

        def add_exponentials(exps: Array, tile_logits: Array, _: Any, hide: HidePadding) -> Array:
            return exps + hide(jnp.exp2(tile_logits * LOG2E - row_max), 0.0)

        maxima, sums = for_each_tile(add_max_and_sum, (filled(TILE, LOWEST), filled(TILE, 0)))
        row_max = maxima.max() * LOG2E
        exps = for_each_tile(add_exponentials, filled(TILE, 0))
        log2_sum = row_max + jnp.log(exps.sum()) * LOG2E

        label_tile, within_tile = divide(label, TILE_SIZE)
        label_index = label_tile, *divide(within_tile, TILE[1])
        logsumexp = log2_sum / LOG2E
        log_loss = logsumexp - row[label_index].astype(jnp.float32)
        log_loss_ref[token] = log_loss
        loss_ref[token] = (1 - smoothing) * log_loss + smoothing * (logsumexp - sums.sum() / vocab)

        def write_gradient(_: None, tile_logits: Array, tile: Any, hide: HidePadding) -> None:
            gradient = hide(jnp.exp2(tile_logits * LOG2E - log2_sum) - smoothing / vocab, 0.0)
            gradient = jnp.where(column == label - tile * TILE_SIZE, gradient - (1 - smoothing), gradient)
            gradient_ref[token, tile] = (gradient * weight).astype(logits.dtype)

        for_each_tile(write_gradient, None)

    tiled = logits.reshape(-1, tiles, *TILE)
    per_token = weights.ravel().astype(jnp.float32)
    # A token without weight may have any label, and the kernel uses it as an address.
    inputs = tiled, jnp.clip(labels.ravel().astype(jnp.int32), 0, vocab - 1), per_token
    scratch = plgpu.SMEM((tiles, *TILE), logits.dtype), plgpu.Barrier(num_arrivals=tiles)
    loss, log_loss, gradient = launch(softmax_loss, len(tiled), inputs, (per_token, per_token, tiled), scratch)
    return loss.reshape(labels.shape), log_loss.reshape(labels.shape), gradient.reshape(logits.shape)
