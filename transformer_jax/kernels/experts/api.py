"""`mix_experts`, and its choice between the two ways to compute it."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.kernels.devices import target
from transformer_jax.kernels.experts.assignments import sort_by_expert
from transformer_jax.kernels.experts.blocks import block_size, on_blocks
from transformer_jax.kernels.experts.meshes import on_shards
from transformer_jax.kernels.experts.network import ExpertWeights
from transformer_jax.kernels.experts.ragged import on_ragged_dot
from transformer_jax.kernels.int8 import is_int8


def mix_experts(
    x: Float[Array, "batch length width"],
    choices: Int[Array, "batch length k"],
    gates: Float[Array, "batch length k"],
    weights: ExpertWeights,
    activation: str,
) -> Float[Array, "batch length width"]:
    """The sum of each token's chosen experts, each times its gate. The matmuls have x's precision.

    A token's choices must all differ, except that -1 chooses nothing.
    """
    weights = jax.tree.map(lambda w: w if is_int8(w) else jnp.asarray(w, x.dtype), weights, is_leaf=is_int8)
    share = choices.shape[-1] / len(weights.down)
    return on_shards(functools.partial(_on_one_device, activation=activation, share=share), x, choices, gates, weights)


def has_ragged_dot() -> bool:
    """Whether the target runs `ragged_dot` natively. On CPUs and GPUs, XLA multiplies every row by every matrix."""
    return target().device_kind.startswith("TPU")


def _on_one_device(
    x: Array, choices: Array, gates: Array, weights: ExpertWeights, *, activation: str, share: float
) -> Array:
    """`share` is the part of the tokens that an expert gets on average."""
    tokens = x.reshape(-1, x.shape[-1])
    k = choices.shape[-1]
    assignments = sort_by_expert(choices.reshape(-1, k), gates.reshape(-1, k), len(weights.down))
    tokens_per_expert = share * len(tokens)
    # In decoding a few tokens, many experts have none, and the loop never reads those.
    # For `ragged_dot`, integers would first have to be widened, all the experts' at once.
    if has_ragged_dot() and tokens_per_expert > 1 and not is_int8(weights.down):
        y = on_ragged_dot(tokens, weights, assignments, activation)
    else:
        y = on_blocks(tokens, weights, assignments, activation, block_size(len(tokens), tokens_per_expert))
    return y.astype(x.dtype).reshape(x.shape)
