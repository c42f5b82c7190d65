"""Learning-rate schedules, Adam, AdamW and Muon."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PyTree

from transformer_jax.config.schema import OptimizerConfig
from transformer_jax.models import ModelConfig

TRAPEZOID_DECAY = 0.7  # the share of the run over which the rate falls to zero
COSINE_FLOOR = 0.1
MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic
NEWTON_SCHULZ_STEPS = 5
ADAM_RMS = 0.2  # the usual size of an Adam update, which Muon's is scaled to so that both share one rate


def schedule(config: OptimizerConfig, width: int, steps: int) -> Callable[[ArrayLike], Array]:
    """The learning rate of update `step`, counted from 1. "paper" with no rate given is equation 3."""
    warmup = max(1.0, config.warmup * steps if config.warmup < 1 else config.warmup)
    peak = config.learning_rate or (width * warmup) ** -0.5

    def rate(step: ArrayLike) -> Array:
        step = jnp.asarray(step, jnp.float32)
        progress = jnp.clip((step - warmup) / max(steps - warmup, 1), 0, 1)
        decay = {
            "paper": jnp.sqrt(warmup / step),
            "trapezoid": (steps + 1 - step) / (TRAPEZOID_DECAY * steps),
            "cosine": COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + jnp.cos(jnp.pi * progress)) / 2,
            "constant": jnp.ones(()),
        }[config.schedule]
        return peak * jnp.minimum(step / warmup, jnp.minimum(decay, 1))

    return rate


def orthogonalize(x: Float[Array, "n rows columns"], dtype: DTypeLike) -> Float[Array, "n rows columns"]:
    """Moves every singular value close to 1. Cheapest with rows <= columns."""
    a, b, c = NEWTON_SCHULZ
    identity = jnp.eye(x.shape[1], dtype=dtype)

    def iterate(_: Array, x: Array) -> Array:
        gram = jnp.einsum("nik,njk->nij", x, x)
        return (a * identity + b * gram + c * gram @ gram) @ x

    x = x * lax.rsqrt(jnp.square(x).sum((1, 2), keepdims=True) + 1e-20)
    return lax.fori_loop(0, NEWTON_SCHULZ_STEPS, iterate, x.astype(dtype)).astype(jnp.float32)


def _orthogonalize_all(updates: PyTree, dtype: DTypeLike) -> PyTree:
    """Matrices of one shape go through together, whatever their layer or role."""
    leaves, structure = jax.tree.flatten(updates)
    wide = [x.mT if x.shape[1] > x.shape[2] else x for x in leaves]
    groups = collections.defaultdict(list)
    for i, x in enumerate(wide):
        groups[x.shape[1:]].append(i)
    for shape, members in groups.items():
        done, start = orthogonalize(jnp.concatenate([wide[i] for i in members]), dtype) * ADAM_RMS * shape[1] ** 0.5, 0
        for i in members:
            part, start = done[start : start + len(wide[i])], start + len(wide[i])
            leaves[i] = part if part.shape == leaves[i].shape else part.mT
    return jax.tree.unflatten(structure, leaves)


def _by_path(rule: Callable[[list[str]], Any]) -> Callable[[PyTree], PyTree]:
    """Parameters are told apart by name: stacking gives a bias the rank of a matrix."""
    return lambda params: jax.tree.map_with_path(lambda path, _: rule([part.key for part in path]), params)


def make_optimizer(config: OptimizerConfig, model: ModelConfig, steps: int) -> optax.GradientTransformation:
    rate = schedule(config, model.width, steps)
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.name == "muon":
        muon = optax.chain(
            optax.trace(MUON_MOMENTUM, nesterov=True),
            optax.stateless(lambda updates, _: _orthogonalize_all(updates, model.compute_dtype)),
        )
        role = _by_path(lambda path: "muon" if "layers" in path and path[-1] == "kernel" else "adam")
        direction = optax.partition({"muon": muon, "adam": direction}, role)
    decays = _by_path(lambda path: path[-1] not in ("scale", "bias", "relative_bias"))
    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        direction,
        optax.add_decayed_weights(config.weight_decay, decays) if config.weight_decay else optax.identity(),
        optax.scale_by_learning_rate(lambda count: rate(count + 1)),
    )
