"""The check that a user's decoder cannot see the tokens that it is to predict. One that can has a fine loss."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.models import initial_params
from transformer_jax.parallel import sharding
from transformer_jax.training.job import Job
from transformer_jax.weights.partitioning import state_shardings

log = logging.getLogger(__name__)

TEXT_LENGTH = 4  # a row of the check holds two texts
NOISE = 0.05  # on the initial weights, since one that starts at zero would hide a path
TOLERANCE = 1e-3  # as a share of how far the logits of the changed token itself move


def check_causal(job: Job) -> None:
    """Refuses a module whose logits depend on a later token, and warns if they depend on another text of the row."""
    if job.description.module is None or "decoder" not in job.config.model.stacks:
        return
    name = job.description.module.name
    by_first_text, by_second_text = _logit_changes(job)
    if by_second_text[:-1].max() > TOLERANCE * by_second_text[-1]:
        raise InputError(
            f"{name} is not causal: its logits change with a later token, so it would learn to copy its labels. "
            "Let each position see only itself and those before it"
        )
    if by_first_text[TEXT_LENGTH:].max() > TOLERANCE * by_first_text[TEXT_LENGTH - 1]:
        log.warning(f"{name} lets a text see the one before it in its row. Use the segment ids to keep them apart.")


def _logit_changes(job: Job) -> Float[np.ndarray, "2 length"]:
    """How far each position's logits move when the last token of a row's first text is changed, or of its second."""
    config = dataclasses.replace(job.config.model, attention="xla", dtype="float32", row_kernels=False)
    module = job.parts.module(config)
    rows = sharding.row_shards(job.mesh)
    segment_ids = np.tile(np.repeat(np.array([1, 2], np.int32), TEXT_LENGTH), (rows, 1))
    tokens = np.tile(np.arange(2 * TEXT_LENGTH, dtype=np.int32) % (config.vocab_size - 1), (rows, 1))
    sources = [tokens] if job.task.translates else []

    def changes() -> Array:
        key = jax.random.key(0)
        params = initial_params(config, key, job.parts.module)
        params = optax.tree.add_scale(params, NOISE, optax.tree.random_like(key, params))
        params = lax.with_sharding_constraint(params, state_shardings(params, job.mesh))

        def logits_of(target: Any) -> Array:
            sequences = [*sources, target]
            inputs: dict[str, Any] = job.task.inputs(sequences, [segment_ids] * len(sequences))
            return jnp.asarray(module.apply({"params": params}, **inputs, dropout_seeds=None))[0]

        other_token = config.vocab_size - 1
        targets = jnp.stack([tokens] * 3).at[1, 0, TEXT_LENGTH - 1].set(other_token).at[2, 0, -1].set(other_token)
        logits = lax.map(logits_of, targets)
        return jnp.abs(logits[1:] - logits[0]).max(axis=-1)

    with jax.set_mesh(job.mesh):
        return np.asarray(jax.jit(changes, out_shardings=NamedSharding(job.mesh, PartitionSpec()))())
