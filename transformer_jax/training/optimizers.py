"""The optimizers that a config can name: Adam, AdamW and Muon."""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PyTree

from transformer_jax.config.schema import OptimizerConfig
from transformer_jax.weights.roles import Use, roles

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic
NEWTON_SCHULZ_STEPS = 5
ADAM_RMS = 0.2  # the usual size of an Adam update, which Muon's is scaled to so that both share one rate


def make_optimizer(
    config: OptimizerConfig, learning_rate: Callable[[ArrayLike], Array], matmul_dtype: DTypeLike
) -> optax.GradientTransformation:
    """The config's optimizer. `learning_rate` takes the step, counted from 1."""
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.name == "muon":
        muon = optax.chain(
            optax.trace(MUON_MOMENTUM, nesterov=True),
            optax.stateless(lambda updates, _: _orthogonalize_all(updates, matmul_dtype)),
        )
        direction = optax.partition({"muon": muon, "adam": direction}, _muon_or_adam)
    if config.embedding_rate != 1:  # a chain gives the state other paths, which would not fit older checkpoints
        direction = optax.chain(direction, optax.masked(optax.scale(config.embedding_rate), _is_token_table))
    # A part that is switched off keeps its place in the chain, which a checkpoint's optimizer state follows.
    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        direction,
        optax.add_decayed_weights(config.weight_decay, _decays) if config.weight_decay else optax.identity(),
        optax.scale_by_learning_rate(lambda count: learning_rate(count + 1)),
    )


def updates_made(state: PyTree) -> Array:
    """The number of updates in a state of `make_optimizer`'s, which its schedule follows. Skipped ones do not count."""
    return state[-1].count


def may_overflow(config: OptimizerConfig) -> bool:
    """Whether `make_optimizer`'s update might not be finite, although the gradient's norm is.

    That norm is finite only if the squares are, so no gradient exceeds 2^64 and the moments, which are means, are
    finite. Adam's direction is then at most 2^64 / epsilon, and Muon's is normalised. Adding less than 2^103 to a
    finite float32 cannot overflow, and weight decay only shrinks it. Any usual settings are far inside these bounds.
    """
    peak_rate = config.learning_rate or 1.0  # the default is no higher
    largest_direction = 2.0**64 / config.epsilon * max(1.0, config.embedding_rate)
    is_small = largest_direction < 2.0**127 and peak_rate * largest_direction < 2.0**102
    decay_shrinks = max(1.0, peak_rate) * config.weight_decay <= 1
    corrects_bias = max(config.beta1, config.beta2) < 1 - 2.0**-23  # or else float32 divides by 1 - 1
    return not (is_small and decay_shrinks and corrects_bias)


def _muon_or_adam(params: PyTree) -> PyTree[str]:
    return jax.tree.map(lambda role: "muon" if role.is_layer_matrix else "adam", roles(params))


def _is_token_table(params: PyTree) -> PyTree[bool]:
    return jax.tree.map(lambda role: role.use is Use.TOKEN_TABLE, roles(params))


def _decays(params: PyTree) -> PyTree[bool]:
    return jax.tree.map(lambda role: role.decays, roles(params))


def orthogonalize(x: Float[Array, "*n rows columns"], dtype: DTypeLike) -> Float[Array, "*n rows columns"]:
    """Newton-Schulz iteration, which moves every singular value close to 1. It is cheapest with rows <= columns."""
    a, b, c = NEWTON_SCHULZ
    identity = jnp.eye(x.shape[-2], dtype=dtype)

    def iterate(_: Array, x: Array) -> Array:
        gram = jnp.einsum("...ik,...jk->...ij", x, x)
        return (a * identity + b * gram + c * gram @ gram) @ x

    x = x * lax.rsqrt(jnp.square(x).sum((-2, -1), keepdims=True) + 1e-20)
    return lax.fori_loop(0, NEWTON_SCHULZ_STEPS, iterate, x.astype(dtype)).astype(jnp.float32)


def _orthogonalize_all(updates: PyTree, dtype: DTypeLike) -> PyTree:
    """Muon's step for each matrix in arrays `[layers, ..., rows, columns]`. Layers of one shape go in one batch."""
    leaves, structure = jax.tree.flatten(updates)
    is_tall = [x.shape[-2] > x.shape[-1] for x in leaves]
    wide = [x.mT if tall else x for x, tall in zip(leaves, is_tall, strict=True)]
    indices_by_shape = collections.defaultdict(list)
    for index, x in enumerate(wide):
        indices_by_shape[x.shape[1:]].append(index)

    for (*_, columns), indices in indices_by_shape.items():
        batch = jnp.concatenate([wide[index] for index in indices])
        batch = orthogonalize(batch, dtype) * ADAM_RMS * columns**0.5
        start = 0
        for index in indices:
            end = start + len(wide[index])
            leaves[index] = batch[start:end].mT if is_tall[index] else batch[start:end]
            start = end
    return jax.tree.unflatten(structure, leaves)
